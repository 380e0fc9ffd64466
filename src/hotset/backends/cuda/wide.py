"""Runs a prefill chunk on tensor cores, while absent experts stream in on a second stream."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from hotset.backends.cuda.dense_ops import Shape, dense_launches
from hotset.backends.cuda.device import Stream
from hotset.backends.cuda.expert_ops import wide_batch, wide_closing, wide_opening
from hotset.backends.cuda.launch import Launch
from hotset.backends.cuda.meter import Meter
from hotset.backends.cuda.offload import Offload
from hotset.backends.cuda.residence import Residence
from hotset.backends.cuda.slots import Slots
from hotset.experts.hot_set import HALF_LIFE
from hotset.experts.streaming import Batch, Schedule, schedule_streaming
from hotset.plan.ops import Experts
from hotset.plan.window import Window

# A launch; or a batch of a layer's experts, with the launches that use it.
Step = Launch | tuple[int, Batch, list[Launch]]


class WideRunner:
    def __init__(self, on: Residence) -> None:
        self._on, self._device = on, on.device
        self._used: dict[tuple[int, int], object] = defaultdict(self._device.event)  # by part of the borrowed slots
        self._arrived, self._link_opened, self._body_done = (self._device.event() for _ in range(3))

    def steps(self, shape: Shape, schedule: Schedule | None) -> Iterator[Step]:
        on = self._on
        for op in on.plan.ops:
            if not (isinstance(op, Experts) and on.slots):
                yield from dense_launches(op, on.storage, shape)
                continue
            yield from wide_opening(op, on.storage, shape.rows, on.offload)
            batches = schedule.batches[op.layer] if schedule else []
            for index, batch in enumerate(batches):
                yield op.layer, batch, wide_batch(op, on.storage, shape.rows, on.slots, index)
            if not batches:
                yield from wide_batch(op, on.storage, shape.rows, on.slots, 0)
            yield wide_closing(op, on.storage, shape.rows)

    def run(self, window: Window, meter: Meter) -> None:
        on, device = self._on, self._device
        shape = on.shape(len(window), len(window.outputs), _runs(window))
        on.inputs.send(window, 0)
        meter.lap("python")
        schedule = None
        if on.slots:
            schedule = schedule_streaming(on.slots.hot_set)
            device.upload(on.slots.placements, schedule.placements)
            on.slots.send_owners()
            meter.lap("commit")

        device.record(self._link_opened, Stream.COPY)
        for step in self.steps(shape, schedule):
            if isinstance(step, Launch):
                self._launch([step])
            elif on.slots and on.offload:
                self._stream(on.slots, on.offload, *step)
        device.record(self._body_done)
        self._launch(on.sampling(shape))
        meter.lap("python")
        device.await_event(self._body_done)
        meter.lap("gpu_wait")
        device.finish()
        meter.lap("sampling")
        if on.slots and on.offload and schedule:
            self._absorb(on.slots, on.offload, schedule, len(window), meter)
            meter.lap("commit")

    def _launch(self, launches: list[Launch]) -> None:
        self._device.load(launch.kernel for launch in launches)
        for launch in launches:
            self._device.launch(launch)

    def _stream(self, slots: Slots, offload: Offload, layer: int, batch: Batch, launches: list[Launch]) -> None:
        device, blobs = self._device, offload.experts.layers[layer]
        first, stride = slots.address(layer), slots.size_class(layer).slot_bytes
        device.order_after(self._used[batch.part], Stream.COPY)
        for expert, slot in zip(batch.experts, batch.slots, strict=True):
            blob = blobs[expert * stride : (expert + 1) * stride]
            if offload.staged(layer):
                self._on.ring.send_array(first + slot * stride, blob)
            else:
                device.upload(first + slot * stride, blob, Stream.COPY)
        device.record(self._arrived, Stream.COPY)
        device.order_after(self._arrived)
        self._launch(launches)
        device.record(self._used[batch.part])

    def _absorb(self, slots: Slots, offload: Offload, schedule: Schedule, rows: int, meter: Meter) -> None:
        recent = offload.uses[..., 1].ravel()
        slots.hot_set.observe(np.repeat(np.arange(len(recent)), recent), min(rows, HALF_LIFE))
        used = offload.uses[..., 0] > 0
        meter.count(expert_uses=int(used.sum()), expert_hits=int(used.sum()))
        for layer, batches in enumerate(schedule.batches):
            streamed = [expert for batch in batches for expert in batch.experts]
            meter.count(expert_hits=-int(used[layer, streamed].sum()))
            meter.count(link_bytes=len(streamed) * slots.size_class(layer).slot_bytes)
        meter.count(link_seconds=self._device.seconds_between(self._link_opened, self._arrived))


def _runs(window: Window) -> tuple[range, ...]:
    breaks = (np.diff(window.first_page) != 0) | (np.diff(window.positions) != 1)
    return tuple(range(*ends) for ends in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(window)]))
