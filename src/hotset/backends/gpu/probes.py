"""Measures what a GPU could do: the rate of its PCIe link, and the time of a step in which no expert is missing."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu.decode import DecodeRunner
from hotset.backends.gpu.device import Device, Stream
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offloaded
from hotset.backends.gpu.prefill import PrefillRunner
from hotset.backends.gpu.timeline import Reading, Timeline
from hotset.experts.hot_set import EMPTY
from hotset.host.spans import Span
from hotset.plan.batch import Batch
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.ops import Plan
from hotset.plan.outcome import Outcome, add_into

_REPEATS = 9  # of a batch, after one that captures its CUDA graph
_CPU_TERMS = ("cpu_dense", "expert_pool", "disk_wait")  # with no misses, these are of layers on the CPU


class PcieLink:
    """Times copies from pinned RAM to the GPU, in pieces so large that starting each costs nothing."""

    PIECE = 32 << 20

    def __init__(self, device: Device, pieces: int = 16) -> None:
        """By default the source is larger than most processors' caches."""
        self._device = device
        self._sources = device.allocate_mapped(pieces * self.PIECE).array.reshape(pieces, -1)
        self._sources[:] = 1
        self._target = device.allocate(self.PIECE)

    def alone(self) -> float:
        """The rate in bytes a second: the best of three."""
        count = len(self._sources)
        return count * self.PIECE / min(self._arrivals(self._send(count))[-1] for _ in range(3))

    def beside(self, rival: Callable[[float], float], alone: float, seconds: float = 0.1) -> tuple[float, float]:
        """PCIe's rate and the rival's while both run. `rival(seconds)` reads RAM for at least that long."""
        events = self._send(2 + int(2 * seconds * alone / self.PIECE))  # enough to outlast it
        began = perf_counter()
        rival_rate = rival(seconds)
        lasted = perf_counter() - began
        arrivals = self._arrivals(events)
        shared = [time for time in arrivals if time <= lasted] or arrivals[:1]
        return len(shared) * self.PIECE / shared[-1], rival_rate

    def _send(self, count: int) -> list[object]:
        events = [self._device.event() for _ in range(count + 1)]
        self._device.record(events[0], Stream.COPY)
        for index, event in enumerate(events[1:]):
            self._device.upload(self._target, self._sources[index % len(self._sources)], Stream.COPY)
            self._device.record(event, Stream.COPY)
        return events

    def _arrivals(self, events: list[object]) -> list[float]:
        self._device.finish()
        return [self._device.seconds_between(events[0], event) for event in events[1:]]


@dataclass(frozen=True)
class Floor:
    """The seconds that a batch with no misses takes."""

    rows: int
    graph: float  # on the GPUs, one after another
    stages: dict[str, float]  # they add up to `graph`
    whole: float  # with sampling, the launch and the upkeep of the hot set
    misses: int  # that there were after all


class Runners(NamedTuple):
    """What a probe reaches into, of one GPU's backend."""

    model: GpuModel
    decode: DecodeRunner
    prefill: PrefillRunner


class Probe:
    """Traces and times the GPUs' part of what `run` does. For the thread that owns their backends."""

    def __init__(self, gpus: Sequence[Runners], run: Callable[[Batch], Outcome]) -> None:
        self._gpus = gpus
        self._run = run

    def start_trace(self) -> None:
        for gpu in self._gpus:
            gpu.decode.timeline = gpu.prefill.timeline = Timeline(gpu.model)

    def stop_trace(self) -> list[Span]:
        """With several GPUs, their tracks are numbered in the order of their layers."""
        spans: list[Span] = []
        for number, gpu in enumerate(self._gpus, 1):
            timeline = gpu.decode.timeline
            gpu.decode.timeline = gpu.prefill.timeline = None
            suffix = f" {number}" if len(self._gpus) > 1 else ""
            spans += [span._replace(track=span.track + suffix) for span in (timeline.spans() if timeline else [])]
        return spans

    def floor(self, batch: Batch) -> Floor | None:
        """Times a batch with every expert made to hit; None if that cannot be done.

        It writes nonsense to the batch's pages, so no cached prefix may be used afterwards.
        """
        if len(batch) > MAX_DECODE_ROWS:
            return None
        with ExitStack() as stack:
            for model, _, _ in self._gpus:
                if isinstance(model.mode, Offloaded):
                    table = _all_hits(model.plan, model.mode.cache.slot_table())
                    if table is None:
                        return None
                    stack.enter_context(_looking_up(model.mode, table))
            return self._time(batch)

    def _time(self, batch: Batch) -> Floor:
        outcomes = [self._run(batch) for _ in range(1 + _REPEATS)][1:]
        stages: dict[str, float] = {}
        graphs = 0.0
        for at_ends, by_stage in zip(self._read(batch, by_stage=False), self._read(batch, by_stage=True), strict=True):
            # The best of each, since anything else on the machine can only slow one.
            graph = 1e-9 * min(reading.times[-1] - reading.times[0] for reading in at_ends)
            graphs += graph
            add_into(stages, _stage_seconds(by_stage, graph))
        whole = min(sum(own for term, own in each.seconds.items() if term not in _CPU_TERMS) for each in outcomes)
        uses = sum(outcome.counters.get("expert_uses", 0) for outcome in outcomes)
        hits = sum(outcome.counters.get("expert_hits", 0) for outcome in outcomes)
        return Floor(len(batch), graphs, stages, whole, int(uses - hits))

    def _read(self, batch: Batch, *, by_stage: bool) -> list[list[Reading]]:
        """Each GPU's readings."""
        timelines = [Timeline(gpu.model, by_stage=by_stage) for gpu in self._gpus]
        try:
            for gpu, timeline in zip(self._gpus, timelines, strict=True):
                gpu.decode.timeline = timeline
            for _ in range(1 + _REPEATS):
                self._run(batch)
        finally:
            for gpu in self._gpus:
                gpu.decode.timeline = None
        return [timeline.readings[1:] for timeline in timelines]


@contextmanager
def _looking_up(mode: Offloaded, table: NDArray[np.int32]) -> Iterator[None]:
    """Has the GPU find its experts by this slot table, and guess none."""
    mode.slots.send_table(table)
    probs = mode.cache.probs()
    allowed, mode.guessing.allowed = mode.guessing.allowed, False
    try:
        yield
    finally:
        mode.guessing.allowed = allowed
        mode.cache.restore(probs)  # or the nonsense routing would be saved
        mode.slots.publish()
        mode.slots.send_owners()


def _stage_seconds(readings: list[Reading], graph: float) -> dict[str, float]:
    """Shares the `graph` seconds of an unstamped step among the stages."""
    lengths = 1e-9 * np.median(np.diff([reading.times for reading in readings]), axis=0)
    # Stamps take time themselves, and about the same each.
    lengths = np.maximum(lengths - (lengths.sum() - graph) / len(lengths), 0)
    stages: dict[str, float] = {}
    for name, length in zip(readings[0].stamps.stages, (lengths * graph / lengths.sum()).tolist(), strict=True):
        stages[name] = stages.get(name, 0.0) + length
    return stages


def _all_hits(plan: Plan, table: NDArray[np.int32]) -> NDArray[np.int32] | None:
    """Rewrites a slot table so that every expert has the slot of a resident with the same formats; None if one has not.

    A product takes as long on any. The same size is not enough: other formats unpack to NaN, on which every
    expert ties in the next router, and routing takes many times as long.
    """
    layers_by_kind = defaultdict(list)
    for op in plan.expert_layers:
        kind = tuple((matrix.format.name, matrix.shape) for matrix in op.experts[0])
        layers_by_kind[kind].append(op.layer)
    for layers in layers_by_kind.values():
        residents = table[layers][table[layers] != EMPTY]
        if not len(residents):
            return None
        table[layers] = np.resize(residents, table[layers].shape)
    return table
