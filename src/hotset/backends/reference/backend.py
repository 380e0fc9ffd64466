"""The plan interpreted in NumPy, with sums in float64: slow, plain, and the definition of every op."""

from collections.abc import Iterator
from functools import cache, singledispatchmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import Backend, Capacity, Drafts
from hotset.backends.reference.sampling import draw_token
from hotset.plan import ops
from hotset.plan.batch import Batch
from hotset.plan.ops import PAGE_TOKENS, Buffer, CacheKind, Gating, Plan
from hotset.plan.outcome import Outcome
from hotset.weights.tensor import Tensor

Floats = NDArray[np.float64]
F16_MAX = 65504.0
LARGEST_CODED = 65000.0  # codes times their scale are read as f16, and must stay within its range


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def swiglu(gate: Floats, up: Floats, op: ops.Experts | None = None) -> Floats:
    if op is None or op.activation is ops.Activation.SWIGLU:
        return silu(gate) * up
    gate = np.minimum(gate, op.limit)
    result: Floats = (up.clip(-op.limit, op.limit) + 1) * gate * sigmoid(op.slope * gate)
    return result


def encode(x: Floats, quantised: bool = False) -> NDArray[np.uint8]:
    """[..., width] as the bytes that a page holds: f16, or Q8_0 blocks."""
    if not quantised:
        return np.ascontiguousarray(x.clip(-F16_MAX, F16_MAX), np.float16).view(np.uint8)
    blocks = x.clip(-LARGEST_CODED, LARGEST_CODED).reshape(*x.shape[:-1], -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    codes = np.rint(blocks / np.where(scales > 0, scales, 1)).astype(np.int8)
    return np.concatenate([encode(scales), codes.view(np.uint8)], axis=-1).reshape(*x.shape[:-1], -1)


def decode(data: NDArray[np.uint8], quantised: bool = False) -> Floats:
    if not quantised:
        return np.ascontiguousarray(data).view(np.float16).astype(np.float64)
    blocks = data.reshape(*data.shape[:-1], -1, 34)
    return decode(encode(decode(blocks[..., :2]) * blocks[..., 2:].view(np.int8))).reshape(*data.shape[:-1], -1)


def locate(batch: Batch, cache: ops.KvCacheSpec, first_page: Any, positions: Any) -> tuple[Any, Any]:
    """The pages that hold some positions, and their places in those."""
    pages = (batch.sliding_pages if cache.sliding_window else batch.pages)[first_page + positions // PAGE_TOKENS]
    if (pages < 0).any():
        raise ValueError("a position has no page")
    return pages, positions % PAGE_TOKENS


def rotate(x: Floats, positions: NDArray[np.int32], rope: ops.Rope) -> Floats:
    """x is [rows, heads, width]."""
    angles = (positions.astype(np.float32)[:, None, None] * rope.frequencies).astype(np.float64)
    cos, sin = rope.magnitude * np.cos(angles), rope.magnitude * np.sin(angles)
    pairs = np.arange(len(rope.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out


class ReferenceBackend(Backend):
    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        self.capacity = capacity
        self._plan = plan
        self._floats = cache(Tensor.floats)
        self._buffers: dict[Buffer, NDArray[Any]] = {
            buffer: np.zeros(
                (capacity.outputs if buffer.outputs_only else capacity.rows, buffer.width),
                np.int32 if buffer.integer else np.float32,
            )
            for buffer in plan.buffers
        }
        self._pools = {pool: np.zeros((capacity.pages_of(pool), plan.bytes_of(pool)), np.uint8) for pool in CacheKind}
        self._parts = {  # [page, byte]
            keeper: self._pools[pool][:, start : start + keeper.page_bytes]
            for pool in CacheKind
            for keeper, start in plan.places(pool).items()
        }

    def run(self, batch: Batch) -> Outcome:
        for op in self._plan.ops:
            self._apply(op, batch)
        sample = self._plan.sample
        return Outcome(self._view(sample.tokens, batch)[:, 0].copy() if sample else np.empty(0, np.int32))

    def _best(self, scores: Floats, count: int) -> NDArray[np.intp]:
        """The places of the `count` highest scores on the last axis, the earlier on a tie."""
        return np.argsort(-scores, axis=-1, kind="stable")[..., :count]

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        return self._buffers[buffer][:rows].copy()

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._buffers[buffer][: len(values)] = values

    def read_page(self, page: int, pool: CacheKind = CacheKind.FULL) -> NDArray[np.uint8]:
        return np.array(self._pools[pool][page])

    def write_page(self, page: int, data: NDArray[np.uint8], pool: CacheKind = CacheKind.FULL) -> None:
        self._pools[pool][page] = data

    def draft_once(self, batch: Batch) -> Drafts:
        sample = self._plan.draft_sample
        if sample is None or sample.probs is None:
            return super().draft_once(batch)
        for op in self._plan.draft:
            self._apply(op, batch)
        return Drafts(self._view(sample.tokens, batch).copy(), self._view(sample.probs, batch).copy())

    def _view(self, buffer: Buffer, batch: Batch) -> NDArray[Any]:
        return self._buffers[buffer][: len(batch.outputs) if buffer.outputs_only else len(batch)]

    def _wide(self, buffer: Buffer, batch: Batch, streams: int | None = None) -> Floats:
        """[rows, width], or [rows, streams, their width]."""
        x = self._view(buffer, batch).astype(np.float64)
        return x if streams is None else x.reshape(len(x), streams, buffer.width // streams)

    def _put(self, buffer: Buffer, batch: Batch, values: Floats, accumulate: bool = False) -> None:
        target = self._view(buffer, batch)
        target[:] = values.reshape(target.shape) + (target if accumulate else 0)

    def _norm(self, x: Floats, norm: ops.RmsNorm | None) -> Floats:
        """Over the last axis. A longer weight covers the axis before it too."""
        if norm is None:
            return x
        weight = self._floats(norm.weight).reshape(-1, x.shape[-1])
        normed: Floats = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * weight
        return normed

    def _product(self, x: Floats, weight: Tensor) -> Floats:
        return x @ self._floats(weight).T.astype(np.float64)

    def _kv(self, cache: ops.KvCacheSpec) -> NDArray[np.uint8]:
        """[page, token, key or value, head, byte]"""
        part = self._parts[cache][:, : cache.kv_bytes]
        return part.reshape(len(part), PAGE_TOKENS, 2, cache.n_kv_heads, -1)

    def _runs(self, op: ops.CacheSpec, batch: Batch) -> Iterator[tuple[slice, Floats, int, NDArray[np.float32], int]]:
        """Each run's rows, a copy of its source slot, its replay, its target slot and its tentative rows."""
        if batch.runs["rows"].sum() != len(batch):
            raise ValueError("the runs do not cover the batch")
        slots, first = self._parts[op].view(np.float32), 0
        for rows, source, replay, target, tentative in batch.runs.tolist():
            past = slots[source].astype(np.float64) if source >= 0 else np.zeros(slots.shape[1])
            yield slice(first, first + rows), past, replay, slots[target], tentative
            first += rows

    @singledispatchmethod
    def _apply(self, op: object, batch: Batch) -> None:
        raise NotImplementedError(type(op).__name__)

    @_apply.register
    def _embed(self, op: ops.Embed, batch: Batch) -> None:
        for row, token in zip(self._view(op.target, batch), batch.tokens.tolist(), strict=True):
            row[:] = op.table.rows(token, token + 1).floats()[0] * op.scale

    @_apply.register
    def _project(self, op: ops.Linear, batch: Batch) -> None:
        x = self._wide(op.source, batch).reshape(-1, op.source.width // op.hc_copies)
        if op.activation is ops.Activation.SWIGLU:
            gate, up = np.split(x, 2, axis=1)
            x = swiglu(gate, up)
        elif op.activation is ops.Activation.SILU:
            x = silu(x[:, : op.weights[0].shape[1]])
        else:
            x = self._norm(x, op.norm)
        result = np.concatenate([self._product(x, weight) for weight in op.weights], axis=1)
        if op.biases:
            result += np.concatenate([self._floats(bias) for bias in op.biases])
        if op.row_scales:
            result *= self._wide(op.row_scales, batch)
        self._put(op.target, batch, op.scale * result, op.accumulate)

    def _queries(self, qkv: Buffer, heads: ops.AttentionSpec, batch: Batch) -> NDArray[np.float32]:
        """A view, as [row, head, q and then any gate]."""
        return self._view(qkv, batch)[:, : heads.n_heads * heads.query_stride].reshape(len(batch), heads.n_heads, -1)

    @_apply.register
    def _rope_store(self, op: ops.RopeStore, batch: Batch) -> None:
        heads = op.attention
        q = self._queries(op.qkv, heads, batch)[..., : heads.cache.head_dim]
        q[:] = rotate(self._norm(q.astype(np.float64), op.query_norm), batch.positions, op.rope)
        kv = self._wide(op.qkv, batch)[:, heads.n_heads * heads.query_stride :].reshape(
            -1, 2, heads.cache.n_kv_heads, heads.cache.head_dim
        )
        kv[:, 0] = rotate(self._norm(kv[:, 0], op.key_norm), batch.positions, op.rope)
        self._kv(heads.cache)[locate(batch, heads.cache, batch.first_page, batch.positions)] = encode(
            kv, heads.cache.quantised
        )

    @_apply.register
    def _attend(self, op: ops.Attend, batch: Batch) -> None:
        heads, target = op.attention, self._view(op.target, batch)
        queries = self._queries(op.qkv, heads, batch).astype(np.float64)
        sinks = self._floats(op.sinks).astype(np.float64) if op.sinks else np.full(heads.n_heads, -np.inf)
        for row, (first, position) in enumerate(zip(batch.first_page, batch.positions, strict=True)):
            seen = np.arange(position + 1)[-heads.cache.sliding_window :]
            if op.blocks:
                whole = (position + 1) // heads.cache.index_block
                seen = seen[
                    np.isin(seen // heads.cache.index_block, [*self._view(op.blocks, batch)[row, :whole], whole])
                ]
            stored = decode(self._kv(heads.cache)[locate(batch, heads.cache, first, seen)], heads.cache.quantised)
            keys, values = stored.transpose(1, 2, 0, 3)  # each [head, position, width]
            q = queries[row, :, : heads.cache.head_dim].reshape(heads.cache.n_kv_heads, -1, heads.cache.head_dim)
            scores = np.concatenate(
                [op.scale * q @ keys.transpose(0, 2, 1), sinks.reshape(heads.cache.n_kv_heads, -1, 1)], axis=2
            )
            result = (softmax(scores)[..., :-1] @ values).ravel()
            target[row] = result * sigmoid(queries[row, :, heads.cache.head_dim :].ravel()) if heads.gated else result

    @_apply.register
    def _index(self, op: ops.SparseIndexer, batch: Batch) -> None:
        cache, block = op.cache, op.cache.index_block
        part = self._parts[cache][:, cache.kv_bytes :]
        raw, pooled = np.split(part.reshape(len(part), -1, 2 * cache.index_dim), [PAGE_TOKENS], axis=1)
        source = self._wide(op.source, batch, op.source.width // cache.index_dim)
        raw[locate(batch, cache, batch.first_page, batch.positions)] = encode(source[:, -1])
        queries = rotate(self._norm(source[:, :-1], op.query_norm), batch.positions, op.rope)
        for row, (first, position) in enumerate(zip(batch.first_page, batch.positions, strict=True)):
            starts = np.arange(0, position + 2 - block, block, dtype=np.int32)
            pages, places = locate(batch, cache, first, starts)
            if (position + 1) % block == 0:
                mean = decode(raw[pages[-1], places[-1] : places[-1] + block]).mean(0)[None, None]
                key = rotate(self._norm(mean, op.key_norm), starts[-1:], op.rope)
                pooled[pages[-1], places[-1] // block] = encode(key[0, 0])
            scores = np.maximum(queries[row] @ decode(pooled[pages, places // block]).T, 0).sum(0)
            best = np.sort(self._best(scores, op.blocks.width))
            self._view(op.blocks, batch)[row, : len(best)] = best

    @_apply.register
    def _route(self, op: ops.Route, batch: Batch) -> None:
        normed = self._norm(self._wide(op.source, batch), op.norm)
        logits, bias = self._product(normed, op.router), self._floats(op.bias) if op.bias else 0
        scores = (sigmoid(logits) if op.gating is Gating.SIGMOID else logits) + bias
        ids = self._best(scores, op.ids.width)
        weights = np.take_along_axis(softmax(scores) if op.gating is Gating.SOFTMAX else sigmoid(logits), ids, axis=1)
        if op.renormalise:
            weights /= weights.sum(1, keepdims=True) + 1e-20
        for buffer, values in ((op.normed, normed), (op.ids, ids), (op.weights, weights)):
            self._view(buffer, batch)[:] = values
        if op.shared_gate and op.shared_weight:
            self._put(op.shared_weight, batch, sigmoid(normed @ self._floats(op.shared_gate)))

    @_apply.register
    def _experts(self, op: ops.Experts, batch: Batch) -> None:
        x, ids, weights = self._wide(op.source, batch), self._view(op.ids, batch), self._wide(op.weights, batch)
        total = np.zeros((len(batch), op.target.width))
        for index in np.unique(ids[ids >= 0]):
            rows, ranks = np.nonzero(ids == index)
            gate, up, down = op.experts[index]
            biases: list[Any] = [self._floats(b).reshape(len(op.experts), -1)[index] for b in op.biases] or [0, 0, 0]
            inner = swiglu(self._product(x[rows], gate) + biases[0], self._product(x[rows], up) + biases[1], op)
            np.add.at(total, rows, weights[rows, ranks, None] * (self._product(inner, down) + biases[2]))
        self._view(op.target, batch)[:] += op.scale * total

    @_apply.register
    def _select(self, op: ops.GatherOutputs, batch: Batch) -> None:
        self._view(op.target, batch)[:] = self._view(op.source, batch)[batch.outputs]

    @_apply.register
    def _sample(self, op: ops.Sample, batch: Batch) -> None:
        for output, logits in enumerate(self._view(op.logits, batch)):
            self._buffers[op.tokens][output] = token = draw_token(logits, batch.params[output], batch)
            if op.probs:
                self._buffers[op.probs][output] = softmax(logits.astype(np.float64))[token]

    @_apply.register
    def _normalise(self, op: ops.Normalise, batch: Batch) -> None:
        self._put(op.target, batch, self._norm(self._wide(op.source, batch, op.hc_copies), op.norm))

    @_apply.register
    def _add(self, op: ops.Add, batch: Batch) -> None:
        streams, x = op.target.width // op.source.width, self._norm(self._wide(op.source, batch, 1), op.norm)
        gates = 2 * sigmoid(self._wide(op.gates, batch)[:, -streams:, None]) if op.gates else np.ones((streams, 1))
        self._put(op.target, batch, gates * x, op.accumulate)

    @_apply.register
    def _mix(self, op: ops.HyperMix, batch: Batch) -> None:
        source, gates = (self._wide(part, batch, part.width // op.target.width) for part in (op.source, op.gates))
        self._put(op.target, batch, (sigmoid(gates) * source).mean(1))

    @_apply.register
    def _lookup(self, op: ops.NgramEmbed, batch: Batch) -> None:
        self._view(op.target, batch)[:] = batch.ngrams

    @_apply.register
    def _recall(self, op: ops.PleGate, batch: Batch) -> None:
        width = op.memory.width - op.residual.width
        memory, streams = (self._wide(part, batch, part.width // width) for part in (op.memory, op.residual))
        products = self._norm(memory[:, :-1], op.key_norm) * self._norm(streams, op.query_norm)
        match = products.sum(-1, keepdims=True) / np.sqrt(width)
        added = sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), 1e-6))) * memory[:, -1:]
        self._put(op.residual, batch, added, accumulate=True)
        self._put(op.normed, batch, self._norm(added, op.out_norm))

    @_apply.register
    def _join(self, op: ops.MtpConcat, batch: Batch) -> None:
        hidden = self._buffers[op.hidden][batch.sources].astype(np.float64).reshape(len(batch), -1, op.embedded.width)
        token = np.broadcast_to(self._norm(self._wide(op.embedded, batch, 1), op.token_norm), hidden.shape)
        self._put(op.target, batch, np.concatenate([token, self._norm(hidden, op.hidden_norm)], axis=2))

    @_apply.register
    def _convolve(self, op: ops.Convolve, batch: Batch) -> None:
        source, taps = self._wide(op.source, batch), self._floats(op.weight).reshape(-1, op.taps).T
        result = np.zeros_like(source)
        for rows, past, replay, slot, tentative in self._runs(op, batch):
            line = np.concatenate([past.reshape(-1, op.source.width)[replay : replay + op.reach], source[rows]])
            for tap, weight in enumerate(taps):
                result[rows] += weight * line[tap * op.dilation :][: rows.stop - rows.start]
            kept = line[len(line) - op.reach - tentative :].ravel()
            slot[: len(kept)] = kept
        self._put(op.target, batch, silu(result), op.accumulate)

    @_apply.register
    def _delta_rule(self, op: ops.DeltaRule, batch: Batch) -> None:
        z, b_and_a = np.split(self._wide(op.gates, batch), [op.target.width], axis=1)
        inputs, size = np.hstack([self._wide(op.qkv, batch), b_and_a]), op.n_v_heads * op.head_dim**2
        result = np.empty((len(batch), op.n_v_heads, op.head_dim))
        for rows, past, replay, slot, tentative in self._runs(op, batch):
            state = past[:size].reshape(op.n_v_heads, op.head_dim, op.head_dim)
            for logged in past[size : size + replay * op.logged].reshape(replay, op.logged):
                self._delta_step(op, state, logged)
            settled = rows.stop - tentative
            for row in range(rows.start, settled):
                result[row] = self._delta_step(op, state, inputs[row])
            slot[: size + tentative * op.logged] = np.append(state, inputs[settled : rows.stop])
            for row in range(settled, rows.stop):
                result[row] = self._delta_step(op, state, inputs[row])
        gate = (sigmoid(z) if op.sigmoid else silu(z)).reshape(result.shape)
        self._put(op.target, batch, self._norm(result, op.norm) * gate)

    def _delta_step(self, op: ops.DeltaRule, state: Floats, row: Floats) -> Floats:
        """Moves `state` on by one row of [q | k | v | b | a], and returns q S."""
        qk, v = np.split(row[: op.qkv.width].reshape(-1, op.head_dim), [2 * op.n_k_heads])
        qk = qk / np.sqrt((qk * qk).sum(-1, keepdims=True) + 1e-6)
        q, k = qk.reshape(2, op.n_k_heads, 1, op.head_dim)[:, np.arange(op.n_v_heads) % op.n_k_heads]
        b, a = np.split(row[op.qkv.width :], 2)
        state *= np.exp(self._floats(op.ssm_a) * np.logaddexp(0, a + self._floats(op.dt_bias)))[:, None, None]
        state += k.transpose(0, 2, 1) * (sigmoid(b)[:, None, None] * (v[:, None] - k @ state))
        state[:] = state.astype(np.float32)  # as a slot would leave it, so that where runs are cut does not matter
        result: Floats = (q @ state)[:, 0] / np.sqrt(op.head_dim)
        return result
