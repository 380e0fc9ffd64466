"""A plan, translated for the native runner, with the memory that it runs in."""

from functools import singledispatchmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.backends.base import Capacity
from hotset.backends.cpu.experts import HostExperts
from hotset.backends.cpu.loading import LINE, fill, lay_out, load_codebooks
from hotset.host.arena import Arena
from hotset.plan import ops
from hotset.plan.ops import Buffer, Plan
from hotset.weights.tensor import Tensor


def buffer_shape(buffer: Buffer, capacity: Capacity) -> tuple[int, int]:
    return capacity.outputs if buffer.outputs_only else capacity.rows, buffer.width


class Program:
    """`runner` holds addresses in this object's arenas, so it must not outlive it."""

    def __init__(self, plan: Plan, capacity: Capacity, pool: _native.Pool, isa: str, expert_ram: int | None) -> None:
        self.runner = _native.Runner(pool, isa, capacity.rows, capacity.outputs, capacity.pages)
        self.arrays: dict[Buffer, NDArray[Any]] = {}
        self._capacity = capacity
        self._angles: dict[ops.Rope, _native.Buffer] = {}

        # The attention kernel reads whole vectors, and so a little past the last page.
        pool_bytes = capacity.pages * plan.page_bytes
        kv = Arena(pool_bytes + LINE)
        self.pages = kv.array[:pool_bytes].reshape(capacity.pages, plan.page_bytes)
        self._heads = {}
        address = kv.address
        for heads in plan.stores:
            self._heads[heads] = _native.Heads(address, plan.page_bytes, heads.queries, heads.kv, heads.width)
            address += heads.page_bytes

        # The runner keeps its own float32 copy of each vector. A router's activations stay in float, so it must too.
        routers = {op.router for op in plan.ops if isinstance(op, ops.Route) and op.router.format.quantised}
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
        self._experts = HostExperts(plan, pool, isa, expert_ram)
        self.disk = self._experts.disk
        self._experts.interleave()

        for op in plan.ops:
            self._add(op)

    def _buffer(self, buffer: Buffer) -> _native.Buffer:
        if buffer not in self.arrays:
            rows, width = buffer_shape(buffer, self._capacity)
            memory = Arena(4 * rows * width, huge=False).array
            self.arrays[buffer] = memory.view(np.int32 if buffer.integer else np.float32).reshape(rows, width)
        return _native.Buffer(self.arrays[buffer].ctypes.data, buffer.width, buffer.outputs_only)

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
    def _project(self, op: ops.Project) -> None:
        weights = [self._matrix(weight) for weight in op.weights]
        norm = _norm(op.before) if isinstance(op.before, ops.Norm) else None
        swiglu = isinstance(op.before, ops.SwiGlu)
        source, target = self._buffer(op.source), self._buffer(op.target)
        self.runner.project(source, target, weights, norm, swiglu, op.scale, op.accumulate)

    @_add.register
    def _rope_store(self, op: ops.RopeStore) -> None:
        rope = op.rope
        if rope not in self._angles:
            self._angles[rope] = self._buffer(Buffer(f"cpu angles {len(self._angles)}", 2 * len(rope.frequencies)))
            self.runner.angles(rope.frequencies.tolist(), rope.magnitude, self._angles[rope])
        query_norm, key_norm = (_norm(norm) if norm else None for norm in (op.query_norm, op.key_norm))
        heads = self._heads[op.heads]
        self.runner.rope_store(self._buffer(op.qkv), self._angles[rope], heads, rope.adjacent, query_norm, key_norm)

    @_add.register
    def _attend(self, op: ops.Attend) -> None:
        self.runner.attend(self._buffer(op.qkv), self._buffer(op.target), self._heads[op.heads], op.scale)

    @_add.register
    def _route(self, op: ops.Route) -> None:
        if op.norm is None or op.bias:
            raise NotImplementedError("this router")
        source, normed, ids, weights = map(self._buffer, (op.source, op.normed, op.ids, op.weights))
        self.runner.route(source, _norm(op.norm), self._matrix(op.router), normed, ids, weights, op.renormalise)

    @_add.register
    def _run_experts(self, op: ops.Experts) -> None:
        source, ids, weights, target = map(self._buffer, (op.source, op.ids, op.weights, op.target))
        self.runner.experts(self._experts.native, op.layer, source, ids, weights, target, op.scale)

    @_add.register
    def _select(self, op: ops.Select) -> None:
        self.runner.select(self._buffer(op.source), self._buffer(op.target))

    @_add.register
    def _sample(self, op: ops.Sample) -> None:
        self.runner.sample(self._buffer(op.logits), self._buffer(op.tokens))


def _norm(norm: ops.Norm) -> _native.Norm:
    return _native.Norm(norm.weight.floats(), norm.eps)
