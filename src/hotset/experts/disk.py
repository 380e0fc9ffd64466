"""The disk tier's slots in RAM, and the tables through which the hot-set policy steers them."""

import logging
import os
from operator import add
from time import perf_counter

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
    sizes = [sum(_native.Disk.room_for(matrix.nbytes) for matrix in op.experts[0]) for op in layers]
    return fit_slots(sizes, len(layers[0].experts), budget)


def wave_bytes(plan: Plan, rows: int) -> int:
    """The most scratch that the tier takes: an input and a result for each use of an expert."""
    return max((2 * 4 * rows * op.ids.width * op.source.width for op in plan.expert_layers), default=0)


class DiskTier:
    """`experts` has the plan's layers and none of their weights. It must not be run once this is gone."""

    def __init__(self, plan: Plan, experts: _native.Experts, budget: int, direct: bool = True) -> None:
        layers, classes = plan.expert_layers, ram_classes(plan, budget)
        self.hot_set = HotSet(classes, len(layers[0].experts), np.empty(classes[-1].slots.stop, np.int32))
        self._probs = np.full(len(self.hot_set.scores), LEAST_PROB, np.float32)
        self._uses = np.zeros(len(self._probs), np.int32)
        self._carried = _NOTHING
        starts = lay_out(len(each.slots) * each.slot_bytes for each in classes)
        self._arena = Arena(starts[-1] + LINE)

        paths = list(dict.fromkeys(matrix.path for op in layers for expert in op.experts for matrix in expert))
        files = {path: index for index, path in enumerate(paths)}
        tables = self._probs, self.hot_set.owner, self._uses
        self._native = _native.Disk(experts, [os.fsencode(path) for path in paths], direct, *tables, GAIN, HALF_LIFE)
        for op in layers:
            each, start = next(pair for pair in zip(classes, starts, strict=False) if op.layer in pair[0].layers)
            extents = np.array([(files[matrix.path], matrix.offset) for expert in op.experts for matrix in expert])
            slots = each.slots.start, len(each.slots), self._arena.address + start, each.slot_bytes
            self._native.add_layer(*slots, extents)
        if not self._native.direct:
            log.info("%s cannot be read directly, so experts pass through the page cache.", paths[0])

    def warm(self, probs: NDArray[np.float32]) -> None:
        """Read in the likeliest experts, as many as fit."""
        self.hot_set.restore(probs)
        self.publish(probs)
        for each in self.hot_set.classes:
            keys = self.hot_set.best(each)
            layers, experts = np.divmod(keys[probs[keys] > 0], self.hot_set.experts)
            for layer in each.layers:
                self._native.load(layer, experts[layers == layer].tolist())
        self._native.take_counters()

    def publish(self, probs: NDArray[np.float32]) -> None:
        np.maximum(probs, LEAST_PROB, out=self._probs)
        self._uses[:] = 0

    def learn(self, rows: int) -> None:
        """From the routing of the batch just run. Beneath a GPU, which sees all of it, `publish` is used instead."""
        used = np.flatnonzero(self._uses)
        self.hot_set.observe(np.repeat(used, self._uses[used]), min(rows, HALF_LIFE))
        self.publish(self.hot_set.probs())

    def settle(self, outcome: Outcome, rows: int) -> None:
        """After a batch on the CPU alone, where this is the only cache of experts."""
        began = perf_counter()
        self.learn(rows)
        self.account(outcome)
        counters = outcome.counters
        counters |= {"expert_uses": counters["ram_uses"], "expert_hits": counters["ram_hits"]}
        outcome.seconds["commit"] = perf_counter() - began

    def carry_over(self) -> None:
        """After a draft, which is timed as a whole. Its reads are counted with the next batch's, and its waits not."""
        self._carried = tuple(map(add, self._carried, self._native.take_counters()))

    def account(self, outcome: Outcome, copying_term: str = "commit") -> None:
        """Adds the counters, and moves the waits to a term of their own from those in which they fell."""
        *counts, awaited, waiting, copying = self._native.take_counters()
        uses, misses, nbytes, reading = map(add, self._carried, counts)
        self._carried = _NOTHING
        outcome.counters |= {"ram_uses": uses, "ram_hits": uses - misses, "disk_bytes": nbytes, "disk_seconds": reading}
        outcome.counters["disk_awaited"], outcome.seconds["disk_wait"] = awaited, waiting
        for term, seconds in (("expert_pool", waiting - copying), (copying_term, copying)):
            if term in outcome.seconds:
                outcome.seconds[term] = max(outcome.seconds[term] - seconds, 0.0)
