"""Runs prefill batches, launch by launch, on tensor cores."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from hotset.backends.gpu.device import launch_all
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offloaded
from hotset.backends.gpu.streamer import ExpertStreamer
from hotset.backends.gpu.timeline import Timeline
from hotset.plan.batch import Batch
from hotset.plan.ops import Experts, Op, Sample


class PrefillRunner:
    def __init__(self, model: GpuModel) -> None:
        self.timeline: Timeline | None = None  # set while batches are being timed
        self._model = model
        self._device = model.device
        self._body_done = self._device.event()
        self._streamer = ExpertStreamer(model, model.mode) if isinstance(model.mode, Offloaded) else None

    def run(self, batch: Batch, meter: Meter, *, draft: bool = False) -> None:
        model = self._model
        device = self._device
        streamer = self._streamer
        shape = model.shape(len(batch), len(batch.outputs), _sequences(batch))
        ops: Sequence[Op] = model.draft_ops(shape) if draft else model.plan.ops
        model.send(batch, step=0)
        marks = self.timeline.begin_prefill(ops) if self.timeline else None
        if streamer:
            streamer.begin(shape.rows, meter, marks, draft=draft)
        work: Iterable[Callable[[], None]] = (self._lower(op, shape) for op in ops)
        if streamer and streamer.waits_for_routing:
            # The GPU waits for the host at each layer, and Python runs slowly once the pool has swept its caches.
            work = list(work)
        for queue in work:
            queue()
            if marks:
                marks.op_queued()
        device.record(self._body_done)
        if isinstance(ops[-1], Sample):
            launch_all(device, model.sampling_launches(ops[-1], shape))
        meter.lap("python")
        if streamer:
            streamer.end()
        device.await_event(self._body_done)
        meter.lap("gpu_wait")
        device.finish()
        meter.lap("sampling")

    def _lower(self, op: Op, shape: Shape) -> Callable[[], None]:
        """Builds an op's launches, and returns what queues them."""
        if self._streamer and isinstance(op, Experts):
            return partial(self._streamer.run, op, self._streamer.lower(op))
        return partial(launch_all, self._device, list(self._model.prefill_launches(op, shape)))


def _sequences(batch: Batch) -> tuple[range, ...]:
    """The rows of each sequence."""
    breaks = (np.diff(batch.first_page) != 0) | (np.diff(batch.positions) != 1)
    starts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
    return tuple(range(start, stop) for start, stop in pairwise([*starts, len(batch)]))
