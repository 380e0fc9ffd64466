"""Runs windows of up to eight rows, as captured graphs, with the pool and the link sharing the misses."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hotset.backends.cuda.dense_ops import Shape, dense_launches
from hotset.backends.cuda.expert_ops import narrow_launches
from hotset.backends.cuda.launch import Launch
from hotset.backends.cuda.mailbox import LAST_ROUND, MAX_NARROW, MAX_PAIRS
from hotset.backends.cuda.meter import Meter
from hotset.backends.cuda.offload import Offload
from hotset.backends.cuda.residence import Residence
from hotset.backends.cuda.slots import Slots
from hotset.backends.cuda.timeline import Stamps, Timeline
from hotset.experts.split import Rate, balanced_pulls, fixed_pulls
from hotset.plan.ops import Experts
from hotset.plan.window import Window

log = logging.getLogger(__name__)

_VOIDS_BEFORE_GIVING_UP = 2


@dataclass(frozen=True)
class Captured:
    """The doorbell has one graph. The plain transport has one up to each layer's hand-over, and one for the rest."""

    graphs: list[object]
    sampling: list[Launch]
    stamps: Stamps | None = None


class NarrowRunner:
    def __init__(self, on: Residence, *, pcie_frac: float | None, deterministic: bool, transport: str) -> None:
        self._on, self._device = on, on.device
        self._captured: dict[tuple[int, int, bool, Timeline | None], Captured] = {}
        self.timeline: Timeline | None = None  # an instrument's
        self._body_done = self._device.event()
        self._round, self._voids = 0, 0
        self._pairs = sum(op.ids.width for op in on.plan.expert_layers)  # a row
        self._may_give_up = transport == "auto"
        # A launch that blocks would wait for a graph that is waiting for its caller.
        blocking = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0")
        self.plain = transport == "plain" or (transport == "auto" and blocking)
        self.width = MAX_NARROW
        self._link, self._pool = Rate(), Rate()
        self._pool_seconds = 0.0  # in this round
        self._fixed_share = 1.0 if deterministic else pcie_frac
        self._published_share = -1.0
        if on.slots and on.offload:
            layers = range(on.slots.hot_set.layers)
            self._strides = np.array([on.slots.size_class(layer).slot_bytes for layer in layers])
            self._first_keys = np.array(layers)[:, None] * on.slots.experts
            if deterministic:  # every expert of a window must find a slot, and a place in the ring if it needs one
                room = min(
                    min(len(on.slots.size_class(layer).slots), on.offload.most_pulls(layer, self._strides[layer]))
                    for layer in layers
                )
                self.width = MAX_NARROW if room >= on.slots.experts else min(MAX_NARROW, int(room) // on.slots.top_k)

    @property
    def link_share(self) -> float:
        """Of the misses."""
        if self._fixed_share is not None:
            return self._fixed_share
        return self._link.value / (self._link.value + self._pool.value)

    def segments(self, shape: Shape) -> list[list[Launch]]:
        """The launches, cut after each one that rings the doorbell."""
        on, segments = self._on, [list[Launch]()]
        for op in on.plan.ops:
            if isinstance(op, Experts) and on.slots:
                ring, *rest = narrow_launches(op, on.storage, shape, on.slots, on.offload)
                segments[-1].append(ring)
                segments.append(rest)
            else:
                segments[-1] += dense_launches(op, on.storage, shape)
        return segments

    def run(self, window: Window, meter: Meter, chore: Callable[[], None] | None = None) -> None:
        """`chore` is called after the last launch, since every call to the driver lets other threads take the GIL."""
        if self._attempt(window, meter, self.plain, chore):
            self._voids = 0
            return
        # A void round wrote only what running it again rewrites, but a slot may lack the bytes that were to be staged.
        on = self._on
        if on.slots and on.offload and on.offload.staged(len(on.offload.mail) - 1):
            on.slots.clear()
        self._voids += 1
        if self._may_give_up and self._voids >= _VOIDS_BEFORE_GIVING_UP:
            log.warning("The card's doorbell keeps timing out, as it does under a profiler. Using the plain transport.")
            self.plain = True
        self._attempt(window, meter, plain=True)

    def _attempt(self, window: Window, meter: Meter, plain: bool, chore: Callable[[], None] | None = None) -> bool:
        """False if the round was void, which it never is on the plain transport."""
        on, device, rows = self._on, self._device, len(window)
        captured = self._capture(rows, len(window.outputs), plain and on.offload is not None)
        self._round = self._round % LAST_ROUND + 1
        on.inputs.send(window, self._round)
        meter.lap("python")
        if on.slots and on.offload:
            self._publish(on.slots, rows)
            meter.lap("commit")

        *early, last = captured.graphs
        for layer, graph in enumerate(early):
            device.replay(graph)
            meter.lap("python")
            device.finish()
            meter.lap("gpu_wait")
            self._serve(rows, layer, layer + 1, meter)
        device.replay(last)
        device.record(self._body_done)
        for launch in captured.sampling:
            device.launch(launch)
        if chore:
            chore()
        meter.lap("python")
        served = plain or on.offload is None or self._serve(rows, 0, len(on.offload.mail), meter)
        device.await_event(self._body_done)
        meter.lap("gpu_wait")
        device.finish()
        meter.lap("sampling")
        if self.timeline and captured.stamps:
            self.timeline.read(captured.stamps)

        if on.slots and on.offload:
            if not served or on.offload.voided.view(np.uint32)[0] == self._round:
                return False
            self._absorb(on.slots, on.offload, rows, meter)
            meter.lap("commit")
        elif on.slots:
            meter.count(expert_uses=rows * self._pairs, expert_hits=rows * self._pairs)
        return True

    def _capture(self, rows: int, outputs: int, plain: bool) -> Captured:
        if (key := (rows, outputs, plain, self.timeline)) not in self._captured:
            shape = self._on.shape(rows, outputs)
            segments, sampling = self.segments(shape), self._on.sampling(shape)
            if stamps := self.timeline.stamp(shape, segments) if self.timeline else None:
                segments = stamps.segments
            whole = [launch for segment in segments for launch in segment]
            self._device.load(launch.kernel for launch in whole + sampling)
            self._captured[key] = Captured(
                [self._device.capture(part) for part in (segments if plain else [whole])], sampling, stamps
            )
        return self._captured[key]

    def _serve(self, rows: int, first: int, stop: int, meter: Meter) -> bool:
        """No CUDA call is made until the card has had its last answer."""
        offload = self._on.offload
        assert offload is not None
        served, waiting, computing, staging = offload.doorbell.serve(
            self._round, rows, first, stop, 2 * offload.patience_ns
        )
        meter.timed_elsewhere(gpu_wait=waiting, expert_pool=computing, commit=staging)
        self._pool_seconds = computing + (self._pool_seconds if first else 0.0)
        return served

    def _publish(self, slots: Slots, rows: int) -> None:
        if abs((share := self.link_share) - self._published_share) > 0.01:
            slots.pull_counts[:] = (balanced_pulls if self._fixed_share is None else fixed_pulls)(share, MAX_PAIRS)
            self._published_share = share
        slots.publish(rows)

    def _absorb(self, slots: Slots, offload: Offload, rows: int, meter: Meter) -> None:
        kinds, routed = offload.mail["kinds"], offload.mail["routed"][:, : rows * slots.top_k]
        slots.hot_set.observe((routed + self._first_keys)[routed >= 0], rows)
        hits, pulls, pooled = kinds.sum(axis=0).tolist()
        _, link_bytes, pool_bytes = (self._strides @ kinds).tolist()
        link_seconds = int(offload.mail["link_ns"].sum()) * 1e-9
        offload.mail["link_ns"] = 0
        self._link.observe(link_bytes, link_seconds)
        self._pool.observe(pool_bytes, self._pool_seconds)
        meter.count(expert_uses=hits + pulls + pooled, expert_hits=hits)
        meter.count(pool_bytes=pool_bytes, link_bytes=link_bytes, link_seconds=link_seconds)
