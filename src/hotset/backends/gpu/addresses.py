"""Everything on the GPU but the experts: dense weights, buffers, temporaries and the KV cache."""

import contextlib
from collections.abc import Callable
from typing import overload

import numpy as np

from hotset.backends.base import Capacity
from hotset.backends.gpu import sizes
from hotset.backends.gpu.device import CudaError, Device
from hotset.backends.gpu.launch import Argument
from hotset.backends.gpu.layout import GpuLayout
from hotset.backends.gpu.staging import StagingBuffer
from hotset.plan import ops
from hotset.plan.ops import Buffer, CacheKind, CacheSpec, Op, Plan, RmsNorm, Rope, RopeStore, SparseIndexer
from hotset.weights.tensor import Tensor

Placed = Buffer | Tensor | CacheSpec | Rope | None  # None is at address 0


class Addresses:
    """Allocates and loads a plan's memory, and says where each thing is: `addresses[buffer]`, `addresses[tensor]`."""

    def __init__(self, device: Device, plan: Plan, layout: GpuLayout, staging_buffer: StagingBuffer) -> None:
        self.capacity = layout.capacity
        self.deterministic = layout.deterministic
        self._addresses: dict[Placed, int] = {None: 0}

        def place(pieces: list[int]) -> list[int]:
            *starts, end = sizes.offsets(pieces)
            base = device.allocate(max(end, 1))
            return [base + start for start in starts]

        temporary, self.inputs, self.chain, *buffers = place(sizes.scratch_pieces(plan, self.capacity))
        self._addresses.update(zip(plan.buffers, buffers, strict=True))
        # By identity, since hashing an op takes longer than launching it.
        self._temporaries = {id(op): _place_temporaries(op, self.capacity, temporary) for op in plan.all_ops}

        # A page holds all layers, one after another, so that it is saved and restored in one copy.
        self.page_bytes = {kind: plan.bytes_of(kind) for kind in CacheKind}
        starts = place([self.capacity.pages_of(kind) * self.page_bytes[kind] for kind in CacheKind])
        self._first_pages = dict(zip(CacheKind, starts, strict=True))
        for kind, start in self._first_pages.items():
            self._addresses.update((spec, start + offset) for spec, offset in plan.places(kind).items())

        ropes = list({op.rope: None for op in plan.all_ops if isinstance(op, RopeStore | SparseIndexer)})
        for rope, address in zip(ropes, place([rope.frequencies.nbytes for rope in ropes]), strict=True):
            self._addresses[rope] = address
            device.upload(address, np.ascontiguousarray(rope.frequencies))

        for table in layout.host_tables:
            with contextlib.suppress(CudaError):  # then it goes on the GPU after all
                mapped = device.allocate_mapped(sizes.padded(table.nbytes))
                table.read_into(mapped.array[: table.nbytes])
                self._addresses[table] = mapped.address
        tensors = [tensor for tensor in plan.dense_tensors if tensor not in self._addresses]
        for tensor, address in zip(tensors, place(list(map(sizes.tensor_bytes, tensors))), strict=True):
            self._addresses[tensor] = address
            if len(tensor.shape) == 1:
                device.upload(address, tensor.floats())
        staging_buffer.load((tensor, self[tensor]) for tensor in tensors if len(tensor.shape) > 1)

    def __getitem__(self, thing: Placed) -> int:
        return self._addresses[thing]

    def row(self, buffer: Buffer, row: int) -> int:
        return self[buffer] + 4 * row * buffer.width

    def page(self, page: int, kind: CacheKind) -> int:
        return self._first_pages[kind] + page * self.page_bytes[kind]

    def three(self, biases: tuple[Tensor, ...]) -> list[int]:
        """The addresses of up to three biases, filled up with nulls."""
        return [self[bias] for bias in biases] + [0] * (3 - len(biases))

    def rope(self, rope: Rope) -> dict[str, Argument]:
        """A kernel's arguments for RoPE."""
        return {
            "frequencies": self[rope],
            "pairs": len(rope.frequencies),
            "adjacent": rope.adjacent,
            "magnitude": float(rope.magnitude),
        }

    def norm(self, norm: RmsNorm | None, *, prefix: str = "") -> dict[str, Argument]:
        """A kernel's arguments `<prefix>norm` and `<prefix>eps`. With no RMSNorm, the weight is null."""
        weight, eps = (self[norm.weight], float(norm.eps)) if norm else (0, 0.0)
        return {prefix + "norm": weight, prefix + "eps": eps}

    @overload
    def temporaries(self, op: ops.Linear) -> sizes.LinearTemporaries: ...
    @overload
    def temporaries(self, op: ops.Attend) -> sizes.AttendTemporaries: ...
    @overload
    def temporaries(self, op: ops.SparseIndexer) -> sizes.IndexerTemporaries: ...
    @overload
    def temporaries(self, op: ops.Route) -> sizes.RouteTemporaries: ...
    @overload
    def temporaries(self, op: ops.Experts) -> sizes.ExpertsTemporaries: ...
    @overload
    def temporaries(self, op: ops.Sample) -> sizes.SampleTemporaries: ...
    def temporaries(self, op: Op) -> tuple[int, ...]:
        """Where each of the op's `sizes.temporaries` starts."""
        return self._temporaries[id(op)]


def _place_temporaries(op: Op, capacity: Capacity, base: int) -> tuple[int, ...]:
    pieces = sizes.temporaries(op, capacity)
    starts = [base + start for start in sizes.offsets(pieces)[:-1]]
    record: Callable[..., tuple[int, ...]] = type(pieces)
    return record(*starts)
