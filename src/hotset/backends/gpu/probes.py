"""Measures what a GPU could do: the rate of its link, and the time of a step in which no expert is missing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from hotset.backends.gpu.decode import DecodeRunner
from hotset.backends.gpu.device import Device, Stream
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.prefill import PrefillRunner
from hotset.backends.gpu.timeline import Reading, Timeline
from hotset.experts.hot_set import EMPTY
from hotset.host.spans import Span
from hotset.plan.batch import Batch
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.outcome import Outcome

_REPEATS = 9  # of a batch, after one that captures its graph


class Link:
    """Copies from pinned RAM to the GPU, in pieces so large that starting each costs nothing."""

    PIECE = 32 << 20

    def __init__(self, device: Device, pieces: int = 16) -> None:
        """The source is larger than most processors' caches."""
        self._device = device
        self._sources = device.allocate_mapped(pieces * self.PIECE).array.reshape(pieces, -1)
        self._sources[:] = 1
        self._target = device.allocate(self.PIECE)

    def alone(self) -> float:
        """Bytes a second: the best of three."""
        count = len(self._sources)
        return count * self.PIECE / min(self._arrivals(self._send(count))[-1] for _ in range(3))

    def beside(self, rival: Callable[[float], float], alone: float, seconds: float = 0.1) -> tuple[float, float]:
        """The link's rate and the rival's while both run. `rival(seconds)` reads RAM for at least that long."""
        events = self._send(2 + int(2 * seconds * alone / self.PIECE))  # enough to outlast it
        began = perf_counter()
        other = rival(seconds)
        lasted = perf_counter() - began
        arrivals = self._arrivals(events)
        shared = [time for time in arrivals if time <= lasted] or arrivals[:1]
        return len(shared) * self.PIECE / shared[-1], other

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
    """A batch with no misses, in seconds."""

    rows: int
    graph: float  # on the GPU
    stages: dict[str, float]  # they add up to `graph`
    whole: float  # with sampling, the launch and the upkeep of the hot set
    misses: int  # that there were after all


class Probe:
    """For the thread that owns the backend."""

    def __init__(
        self, on: GpuModel, narrow: DecodeRunner, wide: PrefillRunner, run: Callable[[Batch], Outcome]
    ) -> None:
        self._on, self._narrow, self._wide, self._run = on, narrow, wide, run

    def start_trace(self) -> None:
        self._narrow.timeline = self._wide.timeline = Timeline(self._on)

    def stop_trace(self) -> list[Span]:
        timeline, self._narrow.timeline, self._wide.timeline = self._narrow.timeline, None, None
        return timeline.spans() if timeline else []

    def floor(self, batch: Batch) -> Floor | None:
        """Time a batch with every expert made to hit; None if that cannot be done.

        It writes nonsense to the batch's pages, so no cached prefix may be used afterwards.
        """
        if len(batch) > MAX_DECODE_ROWS:
            return None
        with self._everything_hits() as possible:
            if not possible:
                return None
            outcomes = [self._run(batch) for _ in range(1 + _REPEATS)][1:]
            ends, staged = (self._read(batch, by_stage) for by_stage in (False, True))
        # The best of each, since anything else on the machine can only slow one.
        graph = 1e-9 * min(reading.times[-1] - reading.times[0] for reading in ends)
        lengths = 1e-9 * np.median(np.diff([reading.times for reading in staged]), axis=0)
        # Stamps take time themselves, and about the same each.
        lengths = np.maximum(lengths - (lengths.sum() - graph) / len(lengths), 0)
        stages: dict[str, float] = {}
        for name, length in zip(staged[0].stamps.stages, (lengths * graph / lengths.sum()).tolist(), strict=True):
            stages[name] = stages.get(name, 0.0) + length
        counters = Counter[str]()
        for outcome in outcomes:
            counters.update(outcome.counters)
        whole = min(sum(outcome.seconds.values()) for outcome in outcomes)
        return Floor(len(batch), graph, stages, whole, int(counters["expert_uses"] - counters["expert_hits"]))

    def _read(self, batch: Batch, by_stage: bool) -> list[Reading]:
        timeline = self._narrow.timeline = Timeline(self._on, by_stage)
        try:
            for _ in range(1 + _REPEATS):
                self._run(batch)
        finally:
            self._narrow.timeline = None
        return timeline.readings[1:]

    @contextmanager
    def _everything_hits(self) -> Iterator[bool]:
        """Tell the GPU that every expert lies in the slot of some resident with the same formats, if each has one.

        A product takes as long on any. The same size is not enough: other formats unpack to NaN, on which every
        expert ties in the next router, and routing takes many times as long.
        """
        slots = self._on.slots
        if slots is None or slots.complete:
            yield True
            return
        table = slots.hot_set.slot_table()
        layers_by_kind = defaultdict(list)
        for op in self._on.plan.expert_layers:
            layers_by_kind[tuple((part.format.name, part.shape) for part in op.experts[0])].append(op.layer)
        for layers in layers_by_kind.values():
            residents = table[layers][table[layers] != EMPTY]
            if not len(residents):
                yield False
                return
            table[layers] = np.resize(residents, table[layers].shape)
        self._on.device.upload(slots.slot_of, table)
        probs = slots.hot_set.probs()
        try:
            yield True
        finally:
            slots.hot_set.restore(probs)  # or the nonsense routing would be saved
            slots.publish()
            slots.send_owners()
