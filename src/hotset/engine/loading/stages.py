"""Cuts a model into stages: a run of layers for each GPU, after those for the CPU if the GPUs cannot hold them all.

Pure: it is told what is free.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np

from hotset.backends import registry
from hotset.backends.hardware import Gpu
from hotset.backends.memory import RESERVE, MemoryPlan, Options, too_big, too_much_expert_ram
from hotset.backends.pipeline import shared_capacity
from hotset.backends.provider import DeviceChoice, Stage
from hotset.engine.config import Config
from hotset.host.errors import DoesNotFitError
from hotset.models import Model
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.ops import PAGE_TOKENS, Embed, Plan
from hotset.plan.segments import Segment, part_of, possible_cuts, split

USUAL_CONTEXT = 8192  # the default with layers on the CPU, where more KV on a GPU would push more of them off it
GPU_OVERHEAD = 1 << 30  # about what a GPU needs for the driver and scratch, however few its layers
AMPLE_RAM = 1 << 60


def options_for(config: Config, place: int = 0, **changes: Any) -> Options:
    """Gives the settings as the GPU at that place in --device sees them, with one size of each kind."""
    sizes = {"vram": config.vram, "expert_cache": config.expert_cache}
    own: dict[str, Any] = {name: size[place] if isinstance(size, tuple) else size for name, size in sizes.items()}
    return cast(Options, replace(config, **own | changes))


@dataclass(frozen=True)
class Splitter:
    """Plans a model over `gpus`, which take its layers in their order. `name` stands for the model in messages."""

    name: str
    model: Model
    config: Config
    isa: str
    backend: str  # of the GPUs
    gpus: Sequence[Gpu]
    available: int  # RAM

    def plan(self) -> DeviceChoice:
        """Raises DoesNotFitError if the GPUs cannot take even a layer each."""
        n_layers = len(self.model.plan.layer_starts)
        if n_layers < len(self.gpus):
            raise DoesNotFitError(f"{self.name} has {n_layers} layers, too few for {len(self.gpus)} GPUs. Name fewer.")
        if len(self._edges) <= len(self.gpus):
            raise DoesNotFitError(
                f"{self.name} has looped layers, which stay on one device, so it can use at most "
                f"{len(self._edges) - 1} GPUs. Name fewer."
            )
        context = self.config.ctx or min(self.model.context, USUAL_CONTEXT)
        starts = self._even_starts(context)
        try:
            spans = zip(starts, [*starts[1:], n_layers], strict=True)
            plans = [self._try(place, range(*span), self.config.ctx) for place, span in enumerate(spans)]
            context = min(memory.limits.context for memory in plans)
        except DoesNotFitError:
            starts = self._greedy_starts(context)
        return self._join(starts, context)

    @cached_property
    def _edges(self) -> list[int]:
        """The layers at which a stage may start, and lastly where they end."""
        return [0, *possible_cuts(self.model.plan), len(self.model.plan.layer_starts)]

    def _even_starts(self, context: int) -> list[int]:
        """Gives each GPU's first layer, so that each holds about the same share of its layers' bytes."""
        parts = (part_of(self.model.plan, range(*span)) for span in pairwise(self._edges))
        sizes = np.array([_bytes_on_gpu(part, context) for part in parts], float)
        middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        rooms = []
        for place, gpu in enumerate(self.gpus):
            room = min(gpu.free, options_for(self.config, place).vram or gpu.free)
            rooms.append(max(room - GPU_OVERHEAD, room / 16))
        starts = [0]
        for place in range(1, len(rooms)):
            start = int(np.searchsorted(middles, sum(rooms[:place]) / sum(rooms)))
            starts.append(min(max(start, starts[-1] + 1), len(sizes) - len(rooms) + place))
        return [self._edges[start] for start in starts]

    def _greedy_starts(self, context: int) -> list[int]:
        """Gives each GPU's first layer when each, from the last on, takes as many as it can."""
        starts = [len(self.model.plan.layer_starts)]
        for place in reversed(range(len(self.gpus))):
            starts.insert(0, self._first_that_fits(place, starts[0], context))
        return starts[:-1]

    def _first_that_fits(self, place: int, stop: int, context: int) -> int:
        starts = self._edges[: self._edges.index(stop)]

        def fits(start: int) -> bool:
            try:
                self._try(place, range(start, stop), context, expert_cache=0)
            except DoesNotFitError:
                if start == starts[-1]:
                    raise
                return False
            return True

        return starts[bisect_left(starts, True, lo=place, key=fits)]  # the GPUs before it need a layer each

    def _try(self, place: int, layers: range, context: int | None, **changes: Any) -> MemoryPlan:
        plan = part_of(self.model.plan, layers)
        return self._plan_stage(place, plan, AMPLE_RAM, ctx=context, expert_ram=None, **changes)

    def _plan_stage(self, place: int, plan: Plan, ram: int, **changes: Any) -> MemoryPlan:
        """Plans the stage of the GPU at that place, or the CPU's at -1."""
        if place < 0:
            options = options_for(self.config, parallel=min(self.config.parallel, MAX_DECODE_ROWS), **changes)
            return registry.provider("cpu").plan(self.name, plan, self.model.context, None, options, ram)
        options = options_for(self.config, place, **changes)
        return registry.provider(self.backend).plan(self.name, plan, self.model.context, self.gpus[place], options, ram)

    def _ram_needs(self, place: int, segment: Segment, context: int) -> tuple[int, int]:
        """Returns the RAM that a stage's experts would take, and the least for all the rest of it."""
        memory = self._try(place, segment.layers, context)
        if memory.gpu:
            return memory.gpu.host_expert_bytes, memory.gpu.host_bytes - memory.gpu.host_expert_bytes
        dense = sum(tensor.nbytes for tensor in segment.plan.dense_tensors)  # as in the file, since RAM may be short
        return segment.plan.expert_bytes, sum((memory.ram | {"dense": dense, "experts": 0}).values())

    def _join(self, starts: list[int], context: int) -> DeviceChoice:
        """Plans every stage. The RAM that their other parts leave is shared out as their experts need it."""
        segments = split(self.model.plan, [start for start in starts if start])
        places = range(len(self.gpus) - len(segments), len(self.gpus))
        needs = [self._ram_needs(place, segment, context) for place, segment in zip(places, segments, strict=True)]
        experts = [size for size, _ in needs]
        others = [size for _, size in needs]
        spare = self.available - RESERVE - sum(others)
        if spare < 0:
            raise too_big(self.name, RESERVE + sum(others), self.available)
        if self.config.expert_ram and spare < min(self.config.expert_ram, sum(experts)):  # a stage knows only its share
            raise too_much_expert_ram(self.name, self.config.expert_ram, spare)

        stages = []
        asked = {"expert_ram": self.config.expert_ram, "prefix_cache": self.config.prefix_cache}
        weights = experts if any(experts) else [1] * len(experts)
        for place, segment, other, weight in zip(places, segments, others, weights, strict=True):
            shares = {name: size * weight // sum(weights) for name, size in asked.items() if size is not None}
            ram = RESERVE + other + spare * weight // sum(weights)
            memory = self._plan_stage(place, segment.plan, ram, ctx=context, **shares)
            backend, gpu = ("cpu", None) if place < 0 else (self.backend, self.gpus[place])
            stages.append(Stage(segment, DeviceChoice(backend, self.isa, memory, gpu)))
        memory = _joined([stage.device.memory for stage in stages], self.available)
        return DeviceChoice(self.backend, self.isa, memory, self.gpus[-1], tuple(stages))


def _bytes_on_gpu(plan: Plan, context: int) -> int:
    """About what a GPU takes to hold all of a segment. An embedding stays in RAM."""
    tensors = {tensor for op in plan.all_ops if not isinstance(op, Embed) for tensor in op.operands().tensors}
    return sum(tensor.nbytes for tensor in tensors) + plan.expert_bytes + context // PAGE_TOKENS * plan.page_bytes


def _joined(plans: Sequence[MemoryPlan], available: int) -> MemoryPlan:
    """Adds up the stages' RAM, under limits that all of them can keep to. The last stage is a GPU's."""
    limits = [memory.limits for memory in plans]
    capacity = shared_capacity([own.capacity for own in limits])
    # Layers on the CPU take most of a chunk's time, so they say how short it may get.
    fewest_rows = max(own.fewest_rows for own in limits) if plans[0].gpu else limits[0].fewest_rows
    joined = replace(
        limits[-1],
        capacity=capacity,
        shared_rows=min(own.shared_rows for own in limits),
        fewest_rows=min(capacity.rows, fewest_rows),
        long_rows=min(own.long_rows for own in limits),
    )
    ram: Counter[str] = Counter()
    for memory in plans:
        ram.update(memory.ram)
    on_disk = [memory.expert_ram for memory in plans if memory.expert_ram is not None]
    return MemoryPlan(joined, available, dict(ram), plans[-1].gpu, sum(on_disk) if on_disk else None)
