"""Everything on the GPU but the experts: dense weights, buffers, temporaries and the KV cache."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import overload

import numpy as np

from hotset.backends.gpu import sizes
from hotset.backends.gpu.device import CudaError, Device
from hotset.backends.gpu.launch import Argument
from hotset.backends.gpu.layout import GpuLayout
from hotset.backends.gpu.staging import StagingBuffer
from hotset.plan import ops
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.ops import Buffer, CacheKind, CacheSpec, Op, Plan, RmsNorm, Rope, RopeStore, SparseIndexer
from hotset.weights.tensor import Tensor

Placed = Buffer | Tensor | CacheSpec | Rope | None  # None is at address 0


class Addresses:
    """Allocates and loads a plan's memory, and says where each thing is: `addresses[buffer]`, `addresses[tensor]`."""

    def __init__(self, device: Device, plan: Plan, layout: GpuLayout, staging_buffer: StagingBuffer) -> None:
        self.capacity = layout.capacity
        self.own_capacity = layout.own_capacity  # of the scratch that is allocated here
        self.deterministic = layout.deterministic
        self.gpu = layout.gpu
        self.offloaded = layout.host_expert_bytes > 0  # whether some experts are planned to be absent
        self._device = device
        self._addresses: dict[Placed, int] = {None: 0}

        # `inputs` holds the packed batch, and `chain` that of a draft's later depths.
        self.inputs, self.chain, *buffers = self._allocate(sizes.fixed_pieces(plan, self.capacity))
        self._addresses.update(zip(sizes.output_buffers(plan), buffers, strict=True))
        self._row_buffers = sizes.row_buffers(plan)
        self._own_pieces = self._allocate(sizes.row_pieces(plan, self.own_capacity))
        # By identity, since hashing an op takes longer than launching it. Their types are all that matters as yet.
        self._temporaries = {id(op): sizes.temporaries(op, self.own_capacity) for op in plan.all_ops}
        self._decode_temporaries: dict[int, tuple[int, ...]] = {}  # these never move
        self._own_lowered: dict[Hashable, object] = {}
        self.place_rows(None)

        # A page holds all layers, one after another, so that it is saved and restored in one copy.
        self.page_bytes = {kind: plan.bytes_of(kind) for kind in CacheKind}
        starts = self._allocate([self.capacity.pages_of(kind) * self.page_bytes[kind] for kind in CacheKind])
        self._first_pages = dict(zip(CacheKind, starts, strict=True))
        for kind, start in self._first_pages.items():
            self._addresses.update((spec, start + offset) for spec, offset in plan.places(kind).items())

        self._load_ropes(plan)
        for table in layout.host_tables:
            self._map_table(table)
        self._load_tensors([tensor for tensor in plan.dense_tensors if tensor not in self._addresses], staging_buffer)

    def __getitem__(self, thing: Placed) -> int:
        return self._addresses[thing]

    def place_rows(self, pieces: list[int] | None) -> None:
        """Moves `sizes.row_pieces` to these addresses, or back to their own. CUDA graphs know only their own."""
        self.lowered = {} if pieces else self._own_lowered  # launches that hold only while the rows lie here
        pieces = pieces or self._own_pieces
        self._addresses.update(zip(self._row_buffers, pieces, strict=False))
        shared = pieces[len(self._row_buffers) :]
        for key, old in self._temporaries.items():
            record: Callable[..., tuple[int, ...]] = type(old)
            self._temporaries[key] = record(*shared[: len(old)])

    def place_decode_ops(self, extra: Sequence[Op]) -> None:
        """Makes room for ops that only decode batches run, and that use the plan's own weights."""
        written = (buffer for op in extra for buffer in op.operands().writes)
        buffers = [buffer for buffer in dict.fromkeys(written) if buffer not in self._addresses]
        starts = self._allocate([4 * MAX_DECODE_ROWS * buffer.width for buffer in buffers])
        self._addresses.update(zip(buffers, starts, strict=True))
        needs = {id(op): sizes.temporaries(op, replace(self.capacity, rows=MAX_DECODE_ROWS)) for op in extra}
        shared = self._allocate([max(pieces) for pieces in zip_longest(*needs.values(), fillvalue=0)])
        for key, need in needs.items():
            record: Callable[..., tuple[int, ...]] = type(need)
            self._decode_temporaries[key] = record(*shared[: len(need)])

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
    def temporaries(self, op: ops.Linear | ops.HeadLinear) -> sizes.LinearTemporaries: ...
    @overload
    def temporaries(self, op: ops.Attend | ops.AttendCompressed) -> sizes.AttendTemporaries: ...
    @overload
    def temporaries(self, op: ops.SparseIndexer | ops.ChooseBlocks) -> sizes.IndexerTemporaries: ...
    @overload
    def temporaries(self, op: ops.SinkhornMix) -> sizes.SinkhornTemporaries: ...
    @overload
    def temporaries(self, op: ops.Route) -> sizes.RouteTemporaries: ...
    @overload
    def temporaries(self, op: ops.Experts) -> sizes.ExpertsTemporaries: ...
    @overload
    def temporaries(self, op: ops.Sample) -> sizes.SampleTemporaries: ...
    def temporaries(self, op: Op) -> tuple[int, ...]:
        """Where each of the op's `sizes.temporaries` starts."""
        return self._decode_temporaries.get(id(op)) or self._temporaries[id(op)]

    def _allocate(self, pieces: list[int]) -> list[int]:
        """Make one allocation for pieces of these sizes, and return where each starts."""
        *starts, end = sizes.offsets(pieces)
        base = self._device.allocate(max(end, 1))
        return [base + start for start in starts]

    def _load_ropes(self, plan: Plan) -> None:
        rotating = RopeStore | ops.LatentStore | SparseIndexer | ops.Compress | ops.Rotate
        ropes = list(dict.fromkeys(op.rope for op in plan.all_ops if isinstance(op, rotating)))
        starts = self._allocate([rope.frequencies.nbytes for rope in ropes])
        for rope, address in zip(ropes, starts, strict=True):
            self._addresses[rope] = address
            if len(rope.frequencies):
                self._device.upload(address, np.ascontiguousarray(rope.frequencies))

    def _map_table(self, table: Tensor) -> None:
        """Keep an embedding table in mapped host memory. If that is refused, it goes on the GPU after all."""
        with contextlib.suppress(CudaError):
            mapped = self._device.allocate_mapped(sizes.padded(table.nbytes))
            table.read_into(mapped.array[: table.nbytes])
            self._addresses[table] = mapped.address

    def _load_tensors(self, tensors: list[Tensor], staging_buffer: StagingBuffer) -> None:
        starts = self._allocate([sizes.tensor_bytes(tensor) for tensor in tensors])
        for tensor, address in zip(tensors, starts, strict=True):
            self._addresses[tensor] = address
            if len(tensor.shape) == 1:
                self._device.upload(address, tensor.floats())
        staging_buffer.load((tensor, self[tensor]) for tensor in tensors if len(tensor.shape) > 1)
