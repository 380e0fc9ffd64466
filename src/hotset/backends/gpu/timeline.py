"""Times the GPU by stage: a CUDA graph with kernels that note the GPU's clock, and a prefill batch with events."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from time import perf_counter

import numpy as np

from hotset.backends.gpu.device import Device
from hotset.backends.gpu.guesses import NO_GUESS, guesses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offloaded, Transfer
from hotset.host.spans import Span
from hotset.plan.ops import Experts, Op
from hotset.plan.stages import stages

SUM = "sum"  # the stage in which the GPU waits for the pool

_CLOCK_TRIPS = 16  # to the GPU and back, of which the quickest matches the clocks


@dataclass(frozen=True)
class Stamps:
    """One step's launches with their stamps: one at the start, and one after each stage."""

    parts: list[list[Launch]]
    address: int
    stages: list[str]


@dataclass(frozen=True)
class Reading:
    """The times of one decode step, in the GPU's nanoseconds."""

    stamps: Stamps
    times: list[int]
    transfers: list[Transfer]


class PrefillMarks:
    """The times of one prefill batch, from a moment when the GPU was idle. A stage includes any wait for work."""

    def __init__(self, device: Device, ops: Sequence[Op]) -> None:
        self._device = device
        self._stages = stages(type(op).__name__ for op in ops)
        self._start = device.event()
        self._marks = [("", self._start)]  # a stage, and the event at its end
        self._waves: list[Span] = []
        device.record(self._start)
        device.finish()
        self._began = perf_counter()

    def op_queued(self) -> None:
        event = self._device.event()
        self._marks.append((next(self._stages), event))
        self._device.record(event)

    def wave_arrived(self, sending: object, arrived: object) -> None:
        self._waves.append(Span("link", "batch", self._time(sending), self._time(arrived)))

    def spans(self) -> list[Span]:
        marks = [(name, self._time(event)) for name, event in self._marks]
        return self._waves + [Span("GPU", name, begin, end) for (_, begin), (name, end) in pairwise(marks)]

    def _time(self, event: object) -> float:
        return self._began + self._device.seconds_between(self._start, event)


class Timeline:
    """Times the batches of any runner that has it. CUDA graphs are stamped by stage, or only at both ends."""

    def __init__(self, model: GpuModel, *, by_stage: bool = True) -> None:
        self.readings: list[Reading] = []
        self._model = model
        self._device = model.device
        self._stamp = model.kernels.stamp
        self._by_stage = by_stage
        self._prefills: list[PrefillMarks] = []
        self._device.load([self._stamp(0).kernel])
        self._clock = self._device.allocate(8)
        self._opened = self._match_clocks()

    def stamp(self, shape: Shape, parts: list[list[Launch]], *, drafts: bool, guessed: bool) -> Stamps:
        """Puts stamps among a decode step's launches. A chain of drafts is all one stage."""
        address = self._device.allocate(8 * (1 + sum(map(len, parts))))
        stage_of = {} if drafts else self._stage_of(shape, guessed=guessed)
        otherwise = "drafts" if drafts else "other ops"
        stamped: list[list[Launch]] = []
        names: list[str] = []
        for part in parts:
            stamped.append([] if stamped else [self._stamp(address)])
            for name, launches in groupby(part, lambda launch: stage_of.get(launch, otherwise)):
                stamped[-1] += launches
                if self._by_stage:
                    names.append(name)
                    stamped[-1].append(self._stamp(address + 8 * len(names)))
        if not self._by_stage:
            names.append("graph")
            stamped[-1].append(self._stamp(address + 8))
        return Stamps(stamped, address, names)

    def read(self, stamps: Stamps) -> None:
        """Takes a reading, after a step and before its mail is cleared."""
        times = np.empty(1 + len(stamps.stages), np.int64)
        self._device.download(times, stamps.address)
        mode = self._model.mode
        transfers = mode.transfers() if isinstance(mode, Offloaded) else []
        self.readings.append(Reading(stamps, times.tolist(), transfers))

    def begin_prefill(self, ops: Sequence[Op]) -> PrefillMarks:
        self._prefills.append(PrefillMarks(self._device, ops))
        return self._prefills[-1]

    def spans(self) -> list[Span]:
        """All that was timed, on the host's clock. The two clocks drift apart, so they are matched at both ends."""
        gpu_start, host_start = self._opened
        gpu_end, host_end = self._match_clocks()
        rate = (host_end - host_start) / (gpu_end - gpu_start)
        spans = [span for prefill in self._prefills for span in prefill.spans()]
        for reading in self.readings:
            times = [host_start + (time - gpu_start) * rate for time in reading.times]
            spans += [Span("GPU", *stage) for stage in zip(reading.stamps.stages, times, times[1:], strict=False)]
            for name, *ends in reading.transfers:
                spans.append(Span("link", name, *(host_start + (time - gpu_start) * rate for time in ends)))
        return spans

    def _match_clocks(self) -> tuple[int, float]:
        """One moment by the GPU's clock and by the host's."""
        gpu_time = np.empty(1, np.int64)
        trips = []
        for _ in range(_CLOCK_TRIPS):
            before = perf_counter()
            self._device.launch(self._stamp(self._clock))
            launched = perf_counter()
            self._device.finish()
            after = perf_counter()
            self._device.download(gpu_time, self._clock)
            trips.append((after - before, int(gpu_time[0]), (launched + after) / 2))
        return min(trips)[1:]

    def _stage_of(self, shape: Shape, *, guessed: bool) -> dict[Launch, str]:
        ops = self._model.plan.ops
        guessing = guesses(self._model, shape, guessed=guessed)
        found: dict[Launch, str] = {}
        for op, stage in zip(ops, stages(type(op).__name__ for op in ops), strict=True):
            guess = next(guessing) if isinstance(op, Experts) else NO_GUESS
            launches = list(self._model.decode_launches(op, shape, guess.turn))
            found |= dict.fromkeys(launches, stage) | dict.fromkeys(guess.launches, "guessing")
            if isinstance(op, Experts):
                found[launches[-1]] = SUM
                if isinstance(self._model.mode, Offloaded):  # it rings the doorbell
                    found[launches[0]] = "routing"
        return found
