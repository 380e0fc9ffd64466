"""The disk tier: a cache of experts in RAM, and the tables through which the hot-set policy steers it."""

import logging
import os
from dataclasses import dataclass, replace
from operator import add

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.experts.hot_set import GAIN, HALF_LIFE, LEAST_PROB, HotSet, SizeClass, fit_slots
from hotset.host.arena import Arena
from hotset.plan.ops import Plan
from hotset.plan.outcome import Outcome
from hotset.weights.loading import LINE, lay_out

log = logging.getLogger(__name__)

_NOTHING: tuple[float, ...] = (0, 0, 0, 0)  # uses, misses, bytes and seconds of reading


def ram_classes(plan: Plan, budget: int) -> list[SizeClass]:
    """The slots that `budget` bytes give. With none to spare there is one for each size of expert, which is enough."""
    layers = plan.expert_layers
    sizes = [sum(_native.Disk.padded_bytes(matrix.nbytes) for matrix in op.experts[0]) for op in layers]
    return fit_slots(sizes, len(layers[0].experts), budget)


def wave_bytes(plan: Plan, rows: int) -> int:
    """The most scratch that the tier takes: an input and a result for each use of an expert."""
    return max((2 * 4 * rows * op.ids.width * op.source.width for op in plan.expert_layers), default=0)


@dataclass(frozen=True)
class DiskCost:
    """What the disk tier did for one batch."""

    counters: dict[str, float]
    wait_seconds: float  # that the host waited for reads, in all
    copy_wait_seconds: float  # the part of that which fell while it copied experts for a GPU

    def added_to(self, outcome: Outcome, copying_term: str = "commit") -> Outcome:
        """A copy of `outcome` with these counters, and with the waits moved out of the terms in which they fell."""
        seconds = {**outcome.seconds, "disk_wait": self.wait_seconds}
        pool_wait_seconds = self.wait_seconds - self.copy_wait_seconds
        for term, waited in (("expert_pool", pool_wait_seconds), (copying_term, self.copy_wait_seconds)):
            if term in seconds:
                seconds[term] = max(seconds[term] - waited, 0.0)
        return replace(outcome, seconds=seconds, counters=outcome.counters | self.counters)


class DiskTier:
    """Keeps `budget` bytes of experts in RAM, and reads the others from the model's files when they are needed.

    `experts` has the plan's layers and none of their weights. It must not be run once this is gone.
    """

    def __init__(self, plan: Plan, experts: _native.Experts, budget: int, direct: bool = True) -> None:
        layers = plan.expert_layers
        classes = ram_classes(plan, budget)
        self.hot_set = HotSet(classes, len(layers[0].experts), np.empty(classes[-1].slots.stop, np.int32))
        self._probs = np.full(len(self.hot_set.scores), LEAST_PROB, np.float32)  # by key; native code reads it
        self._uses = np.zeros(len(self._probs), np.int32)  # by key; native code counts in it
        self._carried = _NOTHING
        starts = lay_out(len(size_class.slots) * size_class.slot_bytes for size_class in classes)
        self._arena = Arena(starts[-1] + LINE)

        paths = list(dict.fromkeys(matrix.path for op in layers for expert in op.experts for matrix in expert))
        file_of = {path: index for index, path in enumerate(paths)}
        tables = self._probs, self.hot_set.owner, self._uses
        self._native = _native.Disk(experts, [os.fsencode(path) for path in paths], direct, *tables, GAIN, HALF_LIFE)
        class_of = {layer: index for index, size_class in enumerate(classes) for layer in size_class.layers}
        for op in layers:
            size_class = classes[class_of[op.layer]]
            address = self._arena.address + starts[class_of[op.layer]]
            extents = np.array([(file_of[matrix.path], matrix.offset) for expert in op.experts for matrix in expert])
            slots = size_class.slots
            self._native.add_layer(slots.start, len(slots), address, size_class.slot_bytes, extents)
        if not self._native.direct:
            log.info("%s cannot be read directly, so experts pass through the page cache.", paths[0])

    def warm(self, probs: NDArray[np.float32]) -> None:
        """Reads in the likeliest experts, as many as fit."""
        self.hot_set.restore(probs)
        self.publish(probs)
        for size_class in self.hot_set.classes:
            keys = self.hot_set.best(size_class)
            layers, experts = np.divmod(keys[probs[keys] > 0], self.hot_set.n_experts)
            for layer in size_class.layers:
                self._native.load(layer, experts[layers == layer].tolist())
        self._native.take_counters()

    def publish(self, probs: NDArray[np.float32]) -> None:
        """Gives the native eviction rule each expert's probability of use."""
        np.maximum(probs, LEAST_PROB, out=self._probs)
        self._uses[:] = 0

    def learn(self, rows: int) -> None:
        """Scores the routing of the batch just run. Beneath a GPU, which sees all of it, `publish` is used instead."""
        used = np.flatnonzero(self._uses)
        self.hot_set.observe(np.repeat(used, self._uses[used]), min(rows, HALF_LIFE))
        self.publish(self.hot_set.probs())

    def carry_over(self) -> None:
        """Counts the reads so far with the next batch's, and forgets the waits. For a draft, which is timed whole."""
        self._carried = tuple(map(add, self._carried, self._native.take_counters()))

    def take_cost(self) -> DiskCost:
        """What the tier has done since it was last asked."""
        *counts, awaited_bytes, wait_seconds, copy_wait_seconds = self._native.take_counters()
        uses, misses, read_bytes, read_seconds = map(add, self._carried, counts)
        self._carried = _NOTHING
        counters = {
            "ram_uses": uses,
            "ram_hits": uses - misses,
            "disk_bytes": read_bytes,
            "disk_seconds": read_seconds,
            "disk_awaited": awaited_bytes,
        }
        return DiskCost(counters, wait_seconds, copy_wait_seconds)
