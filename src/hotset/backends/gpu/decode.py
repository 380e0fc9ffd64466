"""Runs batches of up to eight rows, as captured graphs, with the pool and the link sharing the misses."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from hotset.backends.cuda.lowering.dense import dense_launches
from hotset.backends.cuda.lowering.experts import decode_launches
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.mailbox import LAST_STEP, MAX_PAIRS
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offload
from hotset.backends.gpu.slots import Slots
from hotset.backends.gpu.timeline import Stamps, Timeline
from hotset.experts.split import Rate, balanced_pulls, fixed_pulls
from hotset.plan.batch import Batch
from hotset.plan.ops import Experts, Op, Route

log = logging.getLogger(__name__)

_VOIDS_BEFORE_GIVING_UP = 2


@dataclass(frozen=True)
class Captured:
    """The doorbell has one graph. The plain transport has one up to each layer's hand-over, and one for the rest."""

    graphs: list[object]
    sampling: object | None  # a graph of its own, so that it can be timed
    requests: list[tuple[int, int, int]]  # what the host is to serve, in order: rows, and a range of mail records
    runs: list[tuple[int, int, int]]  # the same, with neighbours joined
    stamps: Stamps | None


class DecodeRunner:
    """`steps` is 0 for a pass of the model, or else the length of a chain of drafts."""

    def __init__(self, on: GpuModel, *, link_share: float | None, transport: str) -> None:
        self._on, self._device = on, on.device
        self._captured: dict[tuple[int, int, int, bool, Timeline | None], Captured] = {}
        self.timeline: Timeline | None = None  # an instrument's
        self._body_done = self._device.event()
        self._round, self._voids = 0, 0
        self._pairs = sum(op.ids.width for op in on.plan.ops if isinstance(op, Experts))  # a row
        self._may_give_up = transport == "auto"
        # A launch that blocks would wait for a graph that is waiting for its caller.
        blocking = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0")
        self.plain = transport == "plain" or (transport == "auto" and blocking)
        self._link, self._pool = Rate(), Rate()
        self._pool_seconds, self._link_bytes = 0.0, 0  # in this step
        self._fixed_share, self._published_share = link_share, -1.0
        if on.slots and on.offload:
            self._publish(on.slots)

    @property
    def link_share(self) -> float:
        """Of the misses."""
        if self._fixed_share is not None:
            return self._fixed_share
        return self._link.value / (self._link.value + self._pool.value)

    def segments(self, shape: Shape, steps: int = 0) -> list[list[Launch]]:
        """The launches, cut after each one that rings the doorbell."""
        on, segments = self._on, [list[Launch]()]
        if not steps:
            self._extend(segments, on.plan.ops, shape)
        for step in range(steps):
            if step:
                launch, shape = on.next_draft(shape)
                segments[-1].append(launch)
            self._extend(segments, on.draft_ops(shape), shape)
            segments[-1] += on.sampling(on.plan.draft_sample, shape)
        return segments

    def _extend(self, segments: list[list[Launch]], ops: Sequence[Op], shape: Shape) -> None:
        on, routed = self._on, len(segments[-1])
        for op in ops:
            if isinstance(op, Experts) and on.slots:
                # The bell rings as soon as the routing is known, so that the pool works beside a shared expert.
                dispatch, *rest = decode_launches(op, on.storage, shape, on.slots, on.offload)
                segments[-1:] = [*segments[-1][:routed], dispatch], segments[-1][routed:] + rest
                routed = len(segments[-1])
            else:
                segments[-1] += dense_launches(op, on.storage, shape)
                if isinstance(op, Route):
                    routed = len(segments[-1])

    def run(self, batch: Batch, meter: Meter, chore: Callable[[], None] | None = None, steps: int = 0) -> None:
        """`chore` is called after the last launch, since every call to the driver lets other threads take the GIL."""
        if self._attempt(batch, steps, meter, self.plain, chore):
            self._voids = 0
            return
        # A void step wrote only what running it again rewrites, but a slot may lack the bytes that were to be staged.
        self._on.drop_staged_pulls()
        log.warning(
            "The GPU and the host lost each other for over a second, and %s. Is the machine or its disk busy?",
            "a draft was spoilt" if steps else "the step is run again",
        )
        self._voids += 1
        if self._may_give_up and self._voids >= _VOIDS_BEFORE_GIVING_UP:
            log.warning("The GPU's doorbell keeps timing out, as it does under a profiler. Using the plain transport.")
            self.plain = True
        if not steps:  # a draft has overwritten its input, and may be as wrong as it likes
            self._attempt(batch, steps, meter, plain=True)

    def _attempt(
        self, batch: Batch, steps: int, meter: Meter, plain: bool, chore: Callable[[], None] | None = None
    ) -> bool:
        """False if the step was void, which it never is on the plain transport."""
        on, device = self._on, self._device
        captured = self._capture(len(batch), len(batch.outputs), steps, plain and on.offload is not None)
        self._round, self._pool_seconds = self._round % LAST_STEP + 1, 0.0
        on.send(batch, self._round)

        *early, last = captured.graphs
        for graph, request in zip(early, captured.requests, strict=False):
            device.replay(graph)
            meter.lap("python")
            device.finish()
            meter.lap("gpu_wait")
            self._serve(*request, meter)
        device.replay(last)
        device.record(self._body_done)
        if captured.sampling is not None:
            device.replay(captured.sampling)
        if chore:
            chore()
        meter.lap("python")
        served = plain or all([self._serve(*request, meter) for request in captured.requests])  # noqa: C419
        if served and on.slots and on.offload:  # while the GPU runs the head
            self._learn(on.slots, on.offload, captured, 0 if steps else len(batch), meter)
            meter.lap("commit")
        device.await_event(self._body_done)
        meter.lap("gpu_wait")
        device.finish()
        meter.lap("sampling")
        if self.timeline and captured.stamps:
            self.timeline.read(captured.stamps)

        if on.offload:
            if not served or on.offload.voided.view(np.uint32)[0] == self._round:
                return False
            self._time_link(on.offload, meter)
        elif on.slots:
            meter.count(expert_uses=len(batch) * self._pairs, expert_hits=len(batch) * self._pairs)
        return True

    def _capture(self, rows: int, outputs: int, steps: int, plain: bool) -> Captured:
        if (key := (rows, outputs, steps, plain, self.timeline)) not in self._captured:
            on, shape = self._on, self._on.shape(rows, outputs)
            segments, sampling = self.segments(shape, steps), [] if steps else on.sampling(on.plan.sample, shape)
            first = len(on.plan.expert_layers) - 1 if steps else 0
            if stamps := self.timeline.stamp(shape, segments, first, bool(steps)) if self.timeline else None:
                segments = stamps.segments
            whole = [launch for segment in segments for launch in segment]
            self._device.load(launch.kernel for launch in whole + sampling)
            graphs = [self._device.capture(part) for part in (segments if plain else [whole])]
            drawing = self._device.capture(sampling) if sampling else None
            rings = range(first, first + len(segments) - 1) if on.offload else ()
            requests = [(outputs if steps and record > first else rows, record, record + 1) for record in rings]
            runs = _joined(requests)
            self._captured[key] = Captured(graphs, drawing, requests if plain else runs, runs, stamps)
        return self._captured[key]

    def _serve(self, rows: int, first: int, stop: int, meter: Meter) -> bool:
        """No CUDA call is made until the GPU has had its last answer."""
        offload = self._on.offload
        assert offload is not None
        served, waiting, computing, staging = offload.doorbell.serve(
            self._round, rows, first, stop, 2 * offload.patience_ns
        )
        meter.timed_elsewhere(gpu_wait=waiting, expert_pool=computing, commit=staging)
        self._pool_seconds += computing
        return served

    def _learn(self, slots: Slots, offload: Offload, captured: Captured, tokens: int, meter: Meter) -> None:
        """The last layer's pulls may not show in `hot_set.owner` yet, which can only make for a worse victim."""
        scores, worth, self._link_bytes, pool_bytes = slots.hot_set.scores, slots.hot_set.age(tokens), 0, 0
        for run in captured.runs:
            experts, (on_gpu, pulled, pooled) = offload.doorbell.tally(*run, scores, worth)
            meter.count(expert_uses=sum(experts), expert_hits=experts[0], card_bytes=on_gpu, pool_bytes=pooled)
            self._link_bytes += pulled
            pool_bytes += pooled
        self._pool.observe(pool_bytes, self._pool_seconds)
        self._publish(slots)

    def _time_link(self, offload: Offload, meter: Meter) -> None:
        seconds = offload.doorbell.take_pcie_ns(len(offload.mail)) * 1e-9
        self._link.observe(self._link_bytes, seconds)
        meter.count(link_bytes=self._link_bytes, link_seconds=seconds)

    def _publish(self, slots: Slots) -> None:
        if abs((share := self.link_share) - self._published_share) > 0.01:
            slots.pull_counts[:] = (balanced_pulls if self._fixed_share is None else fixed_pulls)(share, MAX_PAIRS)
            self._published_share = share
        slots.publish()


def _joined(requests: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Neighbours with as many rows become one."""
    groups = (list(group) for _, group in groupby(requests, lambda request: request[0]))
    return [(*group[0][:2], group[-1][2]) for group in groups]
