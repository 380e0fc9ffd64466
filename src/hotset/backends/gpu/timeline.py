"""Times the GPU by stage: a graph with kernels that note the GPU's clock, and a prefill chunk with events."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from time import perf_counter

import numpy as np

from hotset.backends.cuda.lowering.dense import dense_launches
from hotset.backends.cuda.lowering.experts import decode_launches
from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.device import Device
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.model import GpuModel
from hotset.host.spans import Span
from hotset.plan.ops import Experts, Op
from hotset.plan.stages import stages

STAMP = kernel("stamp")
SUM = "sum"  # the stage in which the GPU waits for the pool


@dataclass(frozen=True)
class Stamps:
    """One graph's launches with their stamps: one at the start, and one after each stage."""

    segments: list[list[Launch]]
    address: int
    stages: list[str]
    rings: dict[int, int]  # by mail record, the stamp that follows its doorbell


@dataclass(frozen=True)
class Reading:
    """One round, in the GPU's nanoseconds."""

    stamps: Stamps
    times: list[int]
    link_ns: list[int]  # by mail record


class Chunk:
    """One prefill batch, from a moment when the GPU was idle. Its stages include any time spent waiting for work."""

    def __init__(self, device: Device, ops: Sequence[Op]) -> None:
        self._device, self._stages = device, stages(type(op).__name__ for op in ops)
        self._marks = [("", device.event())]
        self._sent: list[Span] = []
        device.record(self._marks[0][1])
        device.finish()
        self._began = perf_counter()

    def op_queued(self) -> None:
        self._marks.append((next(self._stages), self._device.event()))
        self._device.record(self._marks[-1][1])

    def wave_arrived(self, sending: object, arrived: object) -> None:
        self._sent.append(Span("link", "batch", self._time(sending), self._time(arrived)))

    def spans(self) -> list[Span]:
        marks = [(name, self._time(event)) for name, event in self._marks]
        return self._sent + [Span("GPU", name, begin, end) for (_, begin), (name, end) in pairwise(marks)]

    def _time(self, event: object) -> float:
        return self._began + self._device.seconds_between(self._marks[0][1], event)


class Timeline:
    """While a runner has one, its batches are timed. Graphs are stamped by stage, or only at both ends."""

    def __init__(self, on: GpuModel, by_stage: bool = True) -> None:
        self._on, self._by_stage = on, by_stage
        self.readings: list[Reading] = []
        self._chunks: list[Chunk] = []
        on.device.load([STAMP])
        self._clock = on.device.allocate(8)
        self._opened = self._match_clocks()

    def stamp(self, shape: Shape, segments: list[list[Launch]], first_record: int, drafts: bool) -> Stamps:
        """A chain of drafts is all one stage."""
        address = self._on.device.allocate(8 * (1 + sum(map(len, segments))))
        stage_of, otherwise = ({}, "drafts") if drafts else (self._stage_of(shape), "other ops")
        stamped: list[list[Launch]] = []
        names: list[str] = []
        rings: list[int] = []
        for segment in segments:
            stamped.append([] if stamped else [_stamp(address)])
            for name, launches in groupby(segment, lambda launch: stage_of.get(launch, otherwise)):
                stamped[-1] += launches
                if self._by_stage:
                    names.append(name)
                    stamped[-1].append(_stamp(address + 8 * len(names)))
            rings.append(len(names))
        if not self._by_stage:
            names.append("graph")
            stamped[-1].append(_stamp(address + 8))
        return Stamps(stamped, address, names, dict(enumerate(rings[:-1], first_record)))

    def read(self, stamps: Stamps) -> None:
        """After a step, and before its mail is cleared."""
        times, offload = np.empty(1 + len(stamps.stages), np.int64), self._on.offload
        self._on.device.download(times, stamps.address)
        link_ns = offload.mail["link_ns"].sum(axis=1).tolist() if offload else []
        self.readings.append(Reading(stamps, times.tolist(), link_ns))

    def open_chunk(self, ops: Sequence[Op]) -> Chunk:
        self._chunks.append(Chunk(self._on.device, ops))
        return self._chunks[-1]

    def spans(self) -> list[Span]:
        """On the host's clock. The two clocks run at slightly different rates, so they are matched at both ends."""
        (gpu_start, host_start), (gpu_end, host_end) = self._opened, self._match_clocks()
        rate = (host_end - host_start) / (gpu_end - gpu_start)
        spans = [span for chunk in self._chunks for span in chunk.spans()]
        for reading in self.readings:
            times = [host_start + (time - gpu_start) * rate for time in reading.times]
            spans += [Span("GPU", *stage) for stage in zip(reading.stamps.stages, times, times[1:], strict=False)]
            for record, busy in enumerate(reading.link_ns):
                if busy and (staging_buffer := reading.stamps.rings.get(record)) is not None:
                    spans.append(Span("link", "pull", times[staging_buffer], times[staging_buffer] + busy * rate))
        return spans

    def _match_clocks(self) -> tuple[int, float]:
        """One moment by the GPU's clock and by the host's, from the quickest of a few round trips."""
        device, time, trips = self._on.device, np.empty(1, np.int64), []
        for _ in range(16):
            before = perf_counter()
            device.launch(_stamp(self._clock))
            launched = perf_counter()
            device.finish()
            after = perf_counter()
            device.download(time, self._clock)
            trips.append((after - before, int(time[0]), (launched + after) / 2))
        return min(trips)[1:]

    def _stage_of(self, shape: Shape) -> dict[Launch, str]:
        on, found = self._on, dict[Launch, str]()
        for op, stage in zip(on.plan.ops, stages(type(op).__name__ for op in on.plan.ops), strict=True):
            if isinstance(op, Experts) and on.slots:
                staging_buffer, *products, total = decode_launches(op, on.storage, shape, on.slots, on.offload)
                found |= {staging_buffer: "routing", total: SUM} | dict.fromkeys(products, stage)
            else:
                found |= dict.fromkeys(dense_launches(op, on.storage, shape), stage)
        return found


def _stamp(address: int) -> Launch:
    return Launch(STAMP, (1,), 32, (address,))
