"""A plan, translated for the native runner, with the memory that it runs in."""

from functools import singledispatchmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.backends.base import Capacity
from hotset.experts.host import HostExperts
from hotset.host.arena import Arena
from hotset.plan import ops
from hotset.plan.ops import Buffer, CacheKind, Plan
from hotset.weights.loading import LINE, fill, lay_out, load_codebooks
from hotset.weights.tensor import Tensor


def buffer_shape(buffer: Buffer, capacity: Capacity) -> tuple[int, int]:
    return capacity.outputs if buffer.outputs_only else capacity.rows, buffer.width


class Program:
    """`runner` holds addresses in this object's arenas, so it must not outlive it."""

    def __init__(self, plan: Plan, capacity: Capacity, host: HostExperts, isa: str) -> None:
        pool = host.pool
        self.runner = _native.Runner(pool, isa, capacity.rows, capacity.outputs, *map(capacity.pages_of, CacheKind))
        self.arrays: dict[Buffer, NDArray[Any]] = {}
        self._capacity = capacity
        self._angles: dict[ops.Rope, _native.Buffer] = {}

        self.pools: dict[CacheKind, NDArray[np.uint8]] = {}
        self._places: dict[ops.CacheSpec, tuple[int, int]] = {}  # an address in the first page, and a page's bytes
        for kind in CacheKind:
            pages, page_bytes = capacity.pages_of(kind), plan.bytes_of(kind)
            arena = Arena(pages * page_bytes + LINE)  # the attention kernel reads whole vectors, and so a little more
            self.pools[kind] = arena.array[: pages * page_bytes].reshape(pages, page_bytes)
            self._places |= {keeper: (arena.address + at, page_bytes) for keeper, at in plan.places(kind).items()}

        # The runner keeps its own float32 copy of each vector. A router's activations stay in float, so it must too.
        routers = {op.router for op in plan.all_ops if isinstance(op, ops.Route) and op.router.format.quantised}
        self._routers = {router: router.floats() for router in routers}
        matrices = [tensor for tensor in plan.dense_tensors if len(tensor.shape) == 2 and tensor not in routers]
        *offsets, size = lay_out(tensor.nbytes for tensor in matrices)
        places = list(zip(matrices, offsets, strict=True))
        self._weights = Arena(size)
        fill(self._weights, places, pool.threads)
        load_codebooks(tensor.format.name for tensor in matrices)
        self._matrices: dict[Tensor, _native.Matrix] = {}
        for tensor, offset in places:
            matrix = _native.Matrix(self.runner, tensor.format.name, self._weights.address + offset, *tensor.shape)
            matrix.interleave(pool)
            self._matrices[tensor] = matrix
        self._experts = host
        self._experts.interleave()

        for op in plan.ops:
            self._add(op)
        if plan.draft:
            self.runner.begin_draft()
            self._angles.clear()
        for op in plan.draft:
            self._add(op)

    def _buffer(self, buffer: Buffer, streams: int = 1) -> _native.Buffer:
        if buffer not in self.arrays:
            rows, width = buffer_shape(buffer, self._capacity)
            memory = Arena(4 * rows * width, huge=False).array
            self.arrays[buffer] = memory.view(np.int32 if buffer.integer else np.float32).reshape(rows, width)
        return _native.Buffer(self.arrays[buffer].ctypes.data, buffer.width // streams, buffer.outputs_only, streams)

    def _optional(self, buffer: Buffer | None) -> _native.Buffer | None:
        return self._buffer(buffer) if buffer else None

    def _heads(self, cache: ops.KvCacheSpec, n_heads: int = 0, *, gated: bool = False) -> _native.AttentionSpec:
        address, page_bytes = self._places[cache]
        shape = n_heads, cache.n_kv_heads, cache.head_dim, cache.sliding_window, gated, cache.quantised
        return _native.AttentionSpec(address, page_bytes, *shape, cache.index_dim, cache.index_block)

    def _matrix(self, tensor: Tensor) -> _native.Matrix:
        rows, columns = tensor.shape
        if tensor in self._routers:
            return _native.Matrix(self.runner, "F32", self._routers[tensor].ctypes.data, rows, columns)
        return self._matrices[tensor]

    @singledispatchmethod
    def _add(self, op: object) -> None:
        raise NotImplementedError(type(op).__name__)

    @_add.register
    def _embed(self, op: ops.Embed) -> None:
        self.runner.embed(self._matrix(op.table), self._buffer(op.target), op.scale)

    @_add.register
    def _project(self, op: ops.Linear) -> None:
        weights = [self._matrix(weight) for weight in op.weights]
        norm = _norm(op.norm) if op.norm else None
        swiglu, silu = op.activation is ops.Activation.SWIGLU, op.activation is ops.Activation.SILU
        source, target = self._buffer(op.source, op.hc_copies), self._buffer(op.target, op.hc_copies)
        bias, row_scales = _floats(*op.biases), self._optional(op.row_scales)
        self.runner.project(source, target, weights, norm, swiglu, silu, op.scale, op.accumulate, bias, row_scales)

    @_add.register
    def _rope_store(self, op: ops.RopeStore) -> None:
        rope = op.rope
        if rope not in self._angles:
            self._angles[rope] = self._buffer(Buffer(f"cpu angles {len(self._angles)}", 2 * len(rope.frequencies)))
            self.runner.angles(_rope(rope), self._angles[rope])
        query_norm, key_norm = (_norm(norm) if norm else None for norm in (op.query_norm, op.key_norm))
        heads = self._heads(op.attention.cache, op.attention.n_heads, gated=op.attention.gated)
        self.runner.rope_store(self._buffer(op.qkv), self._angles[rope], heads, rope.adjacent, query_norm, key_norm)

    @_add.register
    def _attend(self, op: ops.Attend) -> None:
        qkv, target, blocks = self._buffer(op.qkv), self._buffer(op.target), self._optional(op.blocks)
        self.runner.attend(
            qkv,
            target,
            self._heads(op.attention.cache, op.attention.n_heads, gated=op.attention.gated),
            op.scale,
            _floats(op.sinks),
            blocks,
        )

    @_add.register
    def _route(self, op: ops.Route) -> None:
        source, normed, ids, weights = map(self._buffer, (op.source, op.normed, op.ids, op.weights))
        norm, router = _norm(op.norm) if op.norm else None, self._matrix(op.router)
        gating = op.renormalise, op.gating.value, _floats(op.bias)
        shared = _floats(op.shared_gate), self._optional(op.shared_weight)
        self.runner.route(source, norm, router, normed, ids, weights, *gating, *shared)

    @_add.register
    def _run_experts(self, op: ops.Experts) -> None:
        source, ids, weights, target = map(self._buffer, (op.source, op.ids, op.weights, op.target))
        self.runner.experts(self._experts.native, op.layer, source, ids, weights, target, op.scale)

    @_add.register
    def _select(self, op: ops.GatherOutputs) -> None:
        self.runner.select(self._buffer(op.source), self._buffer(op.target))

    @_add.register
    def _sample(self, op: ops.Sample) -> None:
        self.runner.sample(self._buffer(op.logits), self._buffer(op.tokens), self._optional(op.probs))

    @_add.register
    def _normalise(self, op: ops.Normalise) -> None:
        self.runner.normalise(self._buffer(op.source), self._buffer(op.target), _norm(op.norm), op.hc_copies)

    @_add.register
    def _add_streams(self, op: ops.Add) -> None:
        norm, gates = _norm(op.norm) if op.norm else None, self._optional(op.gates)
        self.runner.add(self._buffer(op.source), self._buffer(op.target), norm, gates, op.accumulate)

    @_add.register
    def _mix(self, op: ops.HyperMix) -> None:
        self.runner.mix(self._buffer(op.source), self._buffer(op.gates), self._buffer(op.target))

    @_add.register
    def _lookup(self, op: ops.NgramEmbed) -> None:
        self.runner.lookup(self._buffer(op.target))

    @_add.register
    def _recall(self, op: ops.PleGate) -> None:
        memory, streams, normed = map(self._buffer, (op.memory, op.residual, op.normed))
        self.runner.recall(memory, streams, normed, _norm(op.key_norm), _norm(op.query_norm), _norm(op.out_norm))

    @_add.register
    def _join(self, op: ops.MtpConcat) -> None:
        embedded, hidden, target = map(self._buffer, (op.embedded, op.hidden, op.target))
        self.runner.join(embedded, hidden, target, _norm(op.token_norm), _norm(op.hidden_norm))

    @_add.register
    def _convolve(self, op: ops.Convolve) -> None:
        source, target, slots = self._buffer(op.source), self._buffer(op.target), _native.Slots(*self._places[op])
        by_tap = op.weight.floats().reshape(-1, op.taps).T.ravel().tolist()
        self.runner.convolve(source, target, slots, by_tap, op.dilation, op.accumulate)

    @_add.register
    def _delta_rule(self, op: ops.DeltaRule) -> None:
        qkv, gates, target = map(self._buffer, (op.qkv, op.gates, op.target))
        slots, decay = _native.Slots(*self._places[op]), (_floats(op.ssm_a), _floats(op.dt_bias))
        heads = op.n_k_heads, op.n_v_heads, op.head_dim
        self.runner.delta_rule(qkv, gates, target, slots, *heads, *decay, _norm(op.norm), op.sigmoid)

    @_add.register
    def _index(self, op: ops.SparseIndexer) -> None:
        source, blocks, heads = self._buffer(op.source), self._buffer(op.blocks), self._heads(op.cache)
        norms = _norm(op.query_norm), _norm(op.key_norm)
        self.runner.index(source, blocks, heads, _rope(op.rope), op.rope.adjacent, *norms)


def _floats(*vectors: Tensor | None) -> list[float]:
    """End to end."""
    return [value for vector in vectors if vector for value in vector.floats().tolist()]


def _rope(rope: ops.Rope) -> _native.Rope:
    return _native.Rope(rope.frequencies.tolist(), rope.magnitude)


def _norm(norm: ops.RmsNorm) -> _native.RmsNorm:
    return _native.RmsNorm(norm.weight.floats(), norm.eps)
