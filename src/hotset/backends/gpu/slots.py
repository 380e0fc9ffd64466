"""The GPU's expert slots, and the tables through which the hot-set policy steers the dispatch kernel."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from hotset import _native
from hotset.backends.gpu import sizes
from hotset.backends.gpu.device import Device, OutOfMemoryError
from hotset.backends.gpu.layout import CODE_BYTES, MIB, GpuLayout, size_classes, slots_bytes
from hotset.backends.gpu.mailbox import JOBS_BYTES, MAX_PAIRS
from hotset.backends.gpu.staging import StagingBuffer
from hotset.experts.host import blob_layout
from hotset.experts.hot_set import EMPTY, HotSet, SizeClass
from hotset.plan.ops import Experts, Plan
from hotset.weights.tensor import Tensor

log = logging.getLogger(__name__)


class Slots:
    """Between rounds `hot_set.owner` and the GPU's own tables agree: the dispatch kernel writes both."""

    def __init__(self, device: Device, plan: Plan, layout: GpuLayout) -> None:
        self._device, self._layers = device, plan.expert_layers
        self.experts, self.top_k = len(self._layers[0].experts), self._layers[0].ids.width
        classes, base = _allocate(device, plan, layout)
        keys, slots = len(self._layers) * self.experts, classes[-1].slots.stop
        self.complete = slots == keys
        self._class_of = {layer: index for index, each in enumerate(classes) for layer in each.layers}
        self._origins = []  # by class, where slot 0 would be
        for each in classes:
            self._origins.append(base - each.slots.start * each.slot_bytes)
            base += len(each.slots) * each.slot_bytes

        mirror = device.allocate_mapped(4 * slots)
        self.hot_set = HotSet(classes, self.experts, mirror.array.view(np.int32))
        self.jobs = device.allocate(JOBS_BYTES)
        self.slot_of, self.owner, self.owner_mirror = (
            device.allocate(4 * keys),
            device.allocate(4 * slots),
            mirror.address,
        )

        # What the policy publishes each step, in one block: scores, pull counts, and by class a cursor and victims.
        starts = np.cumsum([0, keys, MAX_PAIRS + 1, len(classes), slots]).tolist()
        self._tables = device.allocate_mapped(4 * starts[-1]).array.view(np.int32)
        scores, pulls, _, victims = np.split(self._tables, starts[1:-1])
        self._victims = [(each, victims[each.slots.start :][: _victim_count(each)]) for each in classes]
        self._scores, self.pull_counts = scores.view(np.float32), pulls.view(np.float32)
        self._tables_address = device.allocate(4 * starts[-1])
        self._table_addresses = [self._tables_address + 4 * start for start in starts]

    def size_class(self, layer: int) -> SizeClass:
        return self.hot_set.classes[self._class_of[layer]]

    def address(self, layer: int, slot: int = 0) -> int:
        return self._origins[self._class_of[layer]] + slot * self.size_class(layer).slot_bytes

    def policy_arguments(self, layer: int) -> tuple[int, ...]:
        """For dispatch: scores, pull counts, victims, their count, and the cursor into them."""
        scores, pulls, cursors, victims, _ = self._table_addresses
        each = self.size_class(layer)
        return (
            scores,
            pulls,
            victims + 4 * each.slots.start,
            _victim_count(each),
            cursors + 4 * self._class_of[layer],
        )

    def publish(self) -> None:
        """For the next step. The GPU reads the tables when it has finished all that is queued."""
        self._scores[:] = self.hot_set.scores
        for each, victims in self._victims:
            victims[:] = self.hot_set.victims(each, len(victims))
        self._device.upload(self._tables_address, self._tables)

    def send_owners(self) -> None:
        """After Python has changed `hot_set.owner`."""
        self._device.upload(self.slot_of, self.hot_set.slot_table())
        self._device.upload(self.owner, self.hot_set.owner.copy())

    def drop(self, keys: list[int]) -> None:
        """Empty the slots of these experts, whose bytes may never have arrived."""
        owner = self.hot_set.owner
        owner[np.isin(owner, keys)] = EMPTY
        self.send_owners()
        self.publish()

    def fill(self, staging_buffer: StagingBuffer, host: _native.Experts | None) -> None:
        """Bring in the best experts, from the host's tiers or else from the file."""
        self.hot_set.spread()
        self.send_owners()
        if host is None:
            staging_buffer.load(self._places())
            return
        for op, experts, targets in self._residents():
            staging_buffer.scatter(experts, targets, self.size_class(op.layer).slot_bytes, partial(host.copy, op.layer))

    def _residents(self) -> Iterator[tuple[Experts, list[int], list[int]]]:
        """For each layer, the experts that have slots, and those slots' addresses."""
        for op, slots in zip(self._layers, self.hot_set.slot_table(), strict=True):
            experts = np.flatnonzero(slots != EMPTY).tolist()
            yield op, experts, [self.address(op.layer, slot) for slot in slots[experts].tolist()]

    def _places(self) -> Iterator[tuple[Tensor, int]]:
        """Their matrices, as a file has them: a layer's gates, its ups, its downs."""
        for op, experts, targets in self._residents():
            for part, offset in enumerate(blob_layout(op)[:3]):
                for expert, target in zip(experts, targets, strict=True):
                    yield op.experts[expert][part], target + offset


def _victim_count(size_class: SizeClass) -> int:
    """Enough for any one layer, and for most rounds. The kernel goes round the list again if need be."""
    return min(len(size_class.slots), max(MAX_PAIRS, len(size_class.slots) // 4))


def _allocate(device: Device, plan: Plan, layout: GpuLayout) -> tuple[list[SizeClass], int]:
    """As much of the budget as the GPU gives, less the room that kernels and graphs will need."""
    budget = layout.cache_budget
    planned, least = (slots_bytes(size_classes(plan, size, layout.deterministic)) for size in (budget, 0))
    reserved = device.allocate(CODE_BYTES)
    while True:
        classes = size_classes(plan, budget, layout.deterministic)
        size = slots_bytes(classes)
        try:
            base = device.allocate(sizes.padded(size))
            break
        except OutOfMemoryError:
            if size == least:
                raise
            budget = min(budget, size) * 7 // 8
    device.free(reserved)
    if size < planned:
        log.warning(
            "The GPU had less room than it reported: the hot set is %d MiB, not %d.", size // MIB, planned // MIB
        )
    return classes, base
