"""The plan interpreted in NumPy, with sums in float64: slow, plain, and the definition of every op."""

from functools import cache, singledispatchmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import Backend, Capacity, Outcome
from hotset.backends.reference_sampling import draw_token
from hotset.plan import ops
from hotset.plan.ops import PAGE_TOKENS, Buffer, Plan
from hotset.plan.window import Window
from hotset.weights.tensor import Tensor

Floats = NDArray[np.float64]
F16_MAX = 65504.0


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def swiglu(gate: Floats, up: Floats) -> Floats:
    return gate * np.exp(-np.logaddexp(0, -gate)) * up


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
        # [page, token, key or value, head, width]
        self._stores = {
            heads: np.zeros((capacity.pages, PAGE_TOKENS, 2, heads.kv, heads.width), np.float16)
            for heads in plan.stores
        }

    def run(self, window: Window) -> Outcome:
        for op in self._plan.ops:
            self._apply(op, window)
        sample = self._plan.sample
        return Outcome(self._view(sample.tokens, window)[:, 0].copy() if sample else np.empty(0, np.int32))

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        return self._buffers[buffer][:rows].copy()

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._buffers[buffer][: len(values)] = values

    def read_page(self, page: int) -> NDArray[np.uint8]:
        return np.concatenate([store[page].ravel() for store in self._stores.values()]).view(np.uint8)

    def write_page(self, page: int, data: NDArray[np.uint8]) -> None:
        for heads, store in self._stores.items():
            store[page] = data[: heads.page_bytes].view(np.float16).reshape(store.shape[1:])
            data = data[heads.page_bytes :]

    def _view(self, buffer: Buffer, window: Window) -> NDArray[Any]:
        return self._buffers[buffer][: len(window.outputs) if buffer.outputs_only else len(window)]

    def _wide(self, buffer: Buffer, window: Window) -> Floats:
        return self._view(buffer, window).astype(np.float64)

    def _norm(self, x: Floats, norm: ops.Norm | None) -> Floats:
        if norm is None:
            return x
        normed: Floats = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * self._floats(norm.weight)
        return normed

    def _product(self, x: Floats, weight: Tensor) -> Floats:
        return x @ self._floats(weight).T.astype(np.float64)

    @singledispatchmethod
    def _apply(self, op: object, window: Window) -> None:
        raise NotImplementedError(type(op).__name__)

    @_apply.register
    def _embed(self, op: ops.Embed, window: Window) -> None:
        for row, token in zip(self._view(op.target, window), window.tokens.tolist(), strict=True):
            row[:] = op.table.rows(token, token + 1).floats()[0] * op.scale

    @_apply.register
    def _project(self, op: ops.Project, window: Window) -> None:
        x = self._wide(op.source, window)
        x = swiglu(*np.split(x, 2, axis=1)) if isinstance(op.before, ops.SwiGlu) else self._norm(x, op.before)
        result = op.scale * np.concatenate([self._product(x, weight) for weight in op.weights], axis=1)
        target = self._view(op.target, window)
        target[:] = target + result if op.accumulate else result

    @_apply.register
    def _rope_store(self, op: ops.RopeStore, window: Window) -> None:
        heads = op.heads
        qkv = self._wide(op.qkv, window).reshape(len(window), -1, heads.width)
        q, k, v = np.split(qkv, [heads.queries, heads.queries + heads.kv], axis=1)
        q = rotate(self._norm(q, op.query_norm), window.positions, op.rope)
        k = rotate(self._norm(k, op.key_norm), window.positions, op.rope)
        self._view(op.qkv, window)[:, : heads.queries * heads.width] = q.reshape(len(window), -1)
        pages = window.pages[window.first_page + window.positions // PAGE_TOKENS]
        self._stores[heads][pages, window.positions % PAGE_TOKENS] = np.stack([k, v], axis=1).clip(-F16_MAX, F16_MAX)

    @_apply.register
    def _attend(self, op: ops.Attend, window: Window) -> None:
        heads, target = op.heads, self._view(op.target, window)
        queries = self._wide(op.qkv, window)[:, : heads.queries * heads.width]
        for row, (first, position) in enumerate(zip(window.first_page, window.positions, strict=True)):
            pages = self._stores[heads][window.pages[first : first + position // PAGE_TOKENS + 1]]
            stored = pages.reshape(-1, 2, heads.kv, heads.width)[: position + 1].astype(np.float64)
            keys, values = stored.transpose(1, 2, 0, 3)  # each [head, position, width]
            q = queries[row].reshape(heads.kv, -1, heads.width)
            target[row] = (softmax(op.scale * q @ keys.transpose(0, 2, 1)) @ values).ravel()

    @_apply.register
    def _route(self, op: ops.Route, window: Window) -> None:
        normed = self._norm(self._wide(op.source, window), op.norm)
        scores = self._product(normed, op.router)
        ids = np.argsort(-scores, axis=1, kind="stable")[:, : op.ids.width]
        weights = np.take_along_axis(softmax(scores), ids, axis=1)
        if op.renormalise:
            weights /= weights.sum(1, keepdims=True)
        for buffer, values in ((op.normed, normed), (op.ids, ids), (op.weights, weights)):
            self._view(buffer, window)[:] = values

    @_apply.register
    def _experts(self, op: ops.Experts, window: Window) -> None:
        x, ids, weights = self._wide(op.source, window), self._view(op.ids, window), self._wide(op.weights, window)
        total = np.zeros((len(window), op.target.width))
        for index in np.unique(ids[ids >= 0]):
            rows, ranks = np.nonzero(ids == index)
            gate, up, down = op.experts[index]
            inner = swiglu(self._product(x[rows], gate), self._product(x[rows], up))
            np.add.at(total, rows, weights[rows, ranks, None] * self._product(inner, down))
        self._view(op.target, window)[:] += op.scale * total

    @_apply.register
    def _select(self, op: ops.Select, window: Window) -> None:
        self._view(op.target, window)[:] = self._view(op.source, window)[window.outputs]

    @_apply.register
    def _sample(self, op: ops.Sample, window: Window) -> None:
        for output, logits in enumerate(self._view(op.logits, window)):
            self._buffers[op.tokens][output] = draw_token(logits, window.draws[output], window)
