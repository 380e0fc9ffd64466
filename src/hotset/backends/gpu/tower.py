"""A vision tower on a GPU. Its weights stay in RAM and cross PCIe an op ahead, and its scratch is only borrowed.

So between two turns of an encoding the tower holds no VRAM: the residual waits in RAM.
"""

import mmap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu import sizes
from hotset.backends.gpu.device import Device, Stream, launch_all
from hotset.backends.gpu.kernels import Kernels
from hotset.backends.gpu.launch import blocks
from hotset.backends.gpu.pinning import pin_while_allowed
from hotset.backends.gpu.tower_sizes import TowerAddresses, padded_width, scratch_pieces, weight_offsets
from hotset.backends.tower import Encoding, TowerRunner
from hotset.host.arena import Arena
from hotset.plan.tower import Floats, Inputs, TowerBuffer, TowerLinear, TowerOp, TowerPlan

# Finds room for pieces of these sizes, and gives their addresses. The GPU must be idle when the context ends.
Lender = Callable[[list[int]], AbstractContextManager[list[int]]]


class GpuTower(TowerRunner):
    """Pins its weights if the system allows it. `may_pin` is false where experts already lack pinned RAM."""

    def __init__(self, plan: TowerPlan, device: Device, kernels: Kernels, lend: Lender, *, may_pin: bool) -> None:
        self._plan = plan
        self._device = device
        self._kernels = kernels
        self._lend = lend
        *starts, end = sizes.offsets(weight_offsets(op)[-1] for op in plan.linears)
        weights = Arena(blocks(end, mmap.PAGESIZE) * mmap.PAGESIZE).array
        self._weights = {id(op): _read_weights(op, weights[at:]) for op, at in zip(plan.linears, starts, strict=True)}
        self._arrived = device.event()
        self._used = [device.event(), device.event()]  # by place for weights
        self._products = count()
        nowhere = TowerAddresses(dict.fromkeys(plan.allocations(0), 0), 0, 0, dict.fromkeys(plan.tensors, 0))
        device.prepare({launch.kernel for op in plan.ops for launch in kernels.tower(op, nowhere, plan.merge**2)})
        if may_pin:
            pin_while_allowed(device, [weights])  # unpinned, they cross at about a sixth of the rate

    def start(self, inputs: Inputs) -> Encoding:
        return _Encoding(self, inputs)

    def run(self, first: int, inputs: Inputs, deadline: float) -> tuple[int, Inputs | Floats]:
        """Runs blocks from `first` on. Returns the next one's number and its inputs, or lastly the result."""
        plan = self._plan
        patches = len(inputs[plan.residual])
        with self._lend(scratch_pieces(plan, patches)) as places:
            one, other, halves, factors, *buffers = places
            addresses = TowerAddresses(dict(zip(plan.allocations(patches), buffers, strict=True)), halves, factors, {})
            try:
                for buffer, values in inputs.items():
                    self._device.upload(addresses.of(buffer), np.ascontiguousarray(values))
                for done, block in enumerate(plan.blocks[first:], first + 1):
                    for op in block:
                        self._queue(op, addresses, [one, other], patches)
                    if done < len(plan.blocks) and perf_counter() >= deadline:
                        carried = {buffer: values for buffer, values in inputs.items() if buffer == plan.angles}
                        return done, carried | {plan.residual: self._download(plan.residual, addresses, patches)}
                return len(plan.blocks), self._download(plan.result, addresses, patches)
            finally:
                self._device.finish()

    def _queue(self, op: TowerOp, addresses: TowerAddresses, places: list[int], patches: int) -> None:
        """Queues an op. Its weights cross while the product before it runs, and the host gets no further ahead."""
        device = self._device
        if not isinstance(op, TowerLinear):
            launch_all(device, self._kernels.tower(op, addresses, patches))
            return
        turn = next(self._products) % 2
        device.await_event(self._used[turn])
        device.upload(places[turn], self._weights[id(op)], Stream.COPY)
        device.record(self._arrived, Stream.COPY)
        device.order_after(self._arrived)
        starts = (places[turn] + offset for offset in weight_offsets(op))
        addresses = addresses._replace(tensors=dict(zip((*op.weights, *op.vectors), starts, strict=False)))
        launch_all(device, self._kernels.tower(op, addresses, patches))
        device.record(self._used[turn])
        device.flush()

    def _download(self, buffer: TowerBuffer, addresses: TowerAddresses, patches: int) -> Floats:
        values = np.empty((patches // buffer.patches, buffer.width), np.float32)
        self._device.download(values, addresses.of(buffer))
        return values


class _Encoding(Encoding):
    def __init__(self, tower: GpuTower, inputs: Inputs) -> None:
        self._tower = tower
        self._block = 0
        self._inputs = inputs

    def advance(self, deadline: float) -> Floats | None:
        self._block, left = self._tower.run(self._block, self._inputs, deadline)
        if not isinstance(left, dict):
            return left
        self._inputs = left
        return None


@contextmanager
def allocated(device: Device, pieces: list[int]) -> Iterator[list[int]]:
    """Lends VRAM that is free."""
    *starts, end = sizes.offsets(pieces)
    base = device.allocate(end)
    try:
        yield [base + start for start in starts]
    finally:
        device.free(base)


def _read_weights(op: TowerLinear, zeros: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Reads all of an op's tensors into the start of `zeros`, as they will lie on the GPU. Returns that part."""
    *starts, end = weight_offsets(op)
    block = zeros[:end]
    for weight, start in zip(op.weights, starts, strict=False):
        row_bytes = weight.format.nbytes(padded_width(op))
        rows = block[start : start + weight.shape[0] * row_bytes].reshape(-1, row_bytes)
        if row_bytes == weight.row_bytes:
            weight.read_into(rows)
        else:
            rows[:, : weight.row_bytes] = weight.read()
    for vector, start in zip(op.vectors, starts[len(op.weights) :], strict=True):
        block[start : start + sizes.tensor_bytes(vector)] = vector.floats().view(np.uint8)
    return block
