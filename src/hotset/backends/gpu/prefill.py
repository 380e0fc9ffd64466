"""Runs a prefill chunk on tensor cores. Absent experts arrive in waves on a second stream, or go to the pool."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

import numpy as np
from numpy.typing import NDArray

from hotset.backends.cuda.lowering.dense import dense_launches
from hotset.backends.cuda.lowering.experts import (
    RECENT_ROWS,
    prefill_answer,
    prefill_closing,
    prefill_opening,
    prefill_wave,
)
from hotset.backends.gpu.device import Device, Stream
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offload
from hotset.backends.gpu.slots import Slots
from hotset.backends.gpu.timeline import Chunk, Timeline
from hotset.experts.hot_set import EMPTY
from hotset.experts.split import Rate, pool_cost, pooled_count, streams_ahead
from hotset.experts.streaming import admit, wave_size
from hotset.host.errors import ReadError
from hotset.plan.batch import Batch
from hotset.plan.ops import Experts, Op, Sample

Ids = NDArray[np.intp]


class PrefillRunner:
    def __init__(self, on: GpuModel, *, link_share: float | None) -> None:
        self._on, self._device = on, on.device
        self._body_done = self._device.event()
        self.timeline: Timeline | None = None  # an instrument's
        self._streamer = ExpertStreamer(on, on.slots, on.offload, link_share) if on.slots and on.offload else None

    def launches(self, op: Op, shape: Shape) -> Iterator[Launch]:
        """As they are when no expert is absent."""
        at, slots = self._on.storage, self._on.slots
        if isinstance(op, Experts) and slots:
            yield from prefill_opening(op, at, shape.rows, None)
            yield from prefill_wave(op, at, shape.rows, slots, slots.slot_of + 4 * op.layer * slots.experts)
            yield prefill_closing(op, at, shape.rows)
        else:
            yield from dense_launches(op, at, shape)

    def run(self, batch: Batch, meter: Meter, draft: bool = False) -> None:
        on, device, streamer = self._on, self._device, self._streamer
        shape = on.shape(len(batch), len(batch.outputs), _sequences(batch))
        ops: Sequence[Op] = on.draft_ops(shape) if draft else on.plan.ops
        on.send(batch, 0)
        chunk = self.timeline.open_chunk(ops) if self.timeline else None
        if streamer:
            streamer.begin(shape.rows, meter, draft, chunk)
        for op in ops:
            if streamer and isinstance(op, Experts):
                streamer.run(op)
            else:
                _launch(device, self.launches(op, shape))
            if chunk:
                chunk.op_queued()
        device.record(self._body_done)
        _launch(device, on.sampling(ops[-1] if isinstance(ops[-1], Sample) else None, shape))
        meter.lap("python")
        if streamer:
            streamer.end()
        device.await_event(self._body_done)
        meter.lap("gpu_wait")
        device.finish()
        meter.lap("sampling")


@dataclass
class Wave:
    """Experts of one layer that the GPU computes together."""

    table: NDArray[np.int32]  # pinned: each expert's slot, or EMPTY if it is not of this wave
    sending: object
    arrived: object
    used: object
    nbytes: int = 0  # that cross the link
    opens: tuple[int, NDArray[np.bool_]] | None = None  # a layer not yet learnt from, and its residents


class ExpertStreamer:
    """Two waves are under way at a time: the link brings one while the GPU computes the other.

    A long chunk uses nearly every expert, so all are sent ahead of the routing, and the link never waits for attention.
    A short one waits for each layer's routing, sends only what it needs, and leaves the least used to the pool.
    """

    def __init__(self, on: GpuModel, slots: Slots, offload: Offload, link_share: float | None) -> None:
        self._at, self._device, self._slots, self._offload = on.storage, on.device, slots, offload
        tables = on.device.allocate_mapped(4 * 3 * slots.experts).array.view(np.int32).reshape(3, -1)
        event = on.device.event
        self._waves = cycle([Wave(table, event(), event(), event()) for table in tables[:2]])
        self._pooled_table, self._table = tables[2], on.device.allocate(4 * slots.experts)
        self._flying: deque[Wave] = deque()
        self._routed = event()
        self._link, self._pool, self._fixed_share = Rate(), Rate(), link_share
        self._rows, self._meter, self._ahead = 0, Meter(), False
        self._chunk: Chunk | None = None

    def begin(self, rows: int, meter: Meter, draft: bool, chunk: Chunk | None) -> None:
        slots = self._slots
        self._rows, self._meter, self._chunk = rows, meter, chunk
        self._flying.clear()  # of a batch that was lost
        self._ahead = not draft and streams_ahead(rows, slots.top_k / slots.experts)
        slots.hot_set.age(0 if draft else min(rows, RECENT_ROWS))

    def run(self, op: Experts) -> None:
        device, at, rows = self._device, self._at, self._rows
        _launch(device, prefill_opening(op, at, rows, self._offload))
        table = self._slots.hot_set.slot_table()[op.layer]
        wanted, pooled = np.flatnonzero(table == EMPTY), np.empty(0, np.intp)
        if not self._ahead:
            device.record(self._routed)
            self._await(self._routed)
            self._retire(0)
            counts = self._learn(op.layer, table != EMPTY)
            table[counts == 0] = EMPTY
            wanted, pooled = self._split(op, counts, wanted[counts[wanted] > 0])
        compute = self._fetch_inputs(op, pooled) if len(pooled) else None

        for index, wave in enumerate(self._bring(op, table, wanted)):
            if index == 0 and self._ahead:
                wave.opens = op.layer, table != EMPTY
            if index == 1 and compute:  # the next wave would have to wait
                compute()
                compute = None
        if compute:
            compute()
        if len(pooled):
            self._pooled_table[:] = 0
            self._pooled_table[pooled] = EMPTY
            device.upload(self._table, self._pooled_table)
            device.upload(prefill_answer(op, at), self._offload.prefill_rows[1, :rows])
        _launch(device, [prefill_closing(op, at, rows, self._table if len(pooled) else 0)])

    def end(self) -> None:
        self._retire(0)
        self._slots.send_owners()
        self._slots.publish()
        self._meter.lap("commit")

    def _bring(self, op: Experts, residents: NDArray[np.int32], wanted: Ids) -> Iterator[Wave]:
        """Queues the layer's waves, of which the first includes its residents, and gives each once it is queued."""
        device, slots = self._device, self._slots
        size_class = slots.size_class(op.layer)
        size, table = wave_size(len(wanted), size_class), residents
        while True:
            self._retire(1)
            busy = np.concatenate([table, *(other.table for other in self._flying)])
            taken = admit(slots.hot_set, size_class, op.layer, wanted[:size], busy, self._ahead)
            if len(wanted) and not len(taken) and self._flying:
                self._retire(0)
                continue
            arriving, wanted = np.split(wanted, [len(taken)])
            self._meter.lap("commit")

            wave = next(self._waves)
            wave.table[:], wave.nbytes, wave.opens = table, len(taken) * size_class.slot_bytes, None
            wave.table[arriving] = taken
            device.record(wave.sending, Stream.COPY)
            targets = [slots.address(op.layer, slot) for slot in taken.tolist()]
            try:
                self._offload.send(op.layer, arriving.tolist(), targets)
            except ReadError:
                slots.hot_set.owner[taken] = EMPTY
                raise
            device.record(wave.arrived, Stream.COPY)
            device.upload(self._table, wave.table)
            device.order_after(wave.arrived)
            _launch(device, prefill_wave(op, self._at, self._rows, slots, self._table))
            device.record(wave.used)
            self._flying.append(wave)
            yield wave
            if not len(wanted):
                return
            table = np.full_like(table, EMPTY)

    def _retire(self, most: int) -> None:
        """Waits until no more than `most` waves are under way."""
        self._meter.lap("python")
        while len(self._flying) > most:
            wave = self._flying.popleft()
            self._await(wave.used)
            if wave.opens:
                self._learn(*wave.opens)
            seconds = self._device.seconds_between(wave.sending, wave.arrived)
            self._link.observe(wave.nbytes, seconds)
            self._meter.count(link_bytes=wave.nbytes, link_seconds=seconds)
            if self._chunk and wave.nbytes:
                self._chunk.wave_arrived(wave.sending, wave.arrived)

    def _await(self, event: object) -> None:
        self._meter.lap("python")
        self._device.await_event(event)
        self._meter.lap("gpu_wait")

    def _learn(self, layer: int, resident: NDArray[np.bool_]) -> NDArray[np.int32]:
        """Returns how many rows chose each expert."""
        counts, recent = self._offload.uses[layer].T
        self._slots.hot_set.observe(layer * len(recent) + np.repeat(np.arange(len(recent)), recent), 0)
        hits, stride = int((counts[resident] > 0).sum()), self._slots.size_class(layer).slot_bytes
        self._meter.count(expert_uses=int((counts > 0).sum()), expert_hits=hits, card_bytes=hits * stride)
        return np.asarray(counts)

    def _split(self, op: Experts, counts: NDArray[np.int32], absent: Ids) -> tuple[Ids, Ids]:
        """Those for the link, and those for the pool."""
        absent = absent[np.argsort(counts[absent], kind="stable")]
        if self._rows > self._offload.prefill_rows.shape[1]:
            count = 0
        elif self._fixed_share is None:
            count = pooled_count(counts[absent], self._link.value, self._pool.value)
        else:
            count = round((1 - self._fixed_share) * len(absent))
        return absent[count:], absent[:count]

    def _fetch_inputs(self, op: Experts, pooled: Ids) -> Callable[[], None]:
        """While the GPU is idle. Returns what computes the pool's share."""
        offload, rows = self._offload, self._rows
        x, answer = offload.prefill_rows[:, :rows]
        ids, weights = np.empty((rows, op.ids.width), np.int32), np.empty((rows, op.ids.width), np.float32)
        for array, buffer in ((x, op.source), (ids, op.ids), (weights, op.weights)):
            self._device.download(array, self._at[buffer])

        def compute() -> None:
            stride, counts = self._slots.size_class(op.layer).slot_bytes, offload.uses[op.layer, pooled, 0]
            kept = np.full(len(self._pooled_table) + 1, -1, np.int32)  # the last is for an id of -1
            kept[pooled], answer[:] = pooled, 0
            ids[:] = kept[ids]
            self._meter.lap("python")
            offload.experts.native.run(op.layer, x, ids, weights, 1.0, answer)
            self._pool.observe(stride * float(pool_cost(counts).sum()), self._meter.lap("expert_pool"))
            self._meter.count(pool_bytes=stride * len(pooled))

        return compute


def _launch(device: Device, launches: Iterable[Launch]) -> None:
    for launch in launches:
        device.load([launch.kernel])
        device.launch(launch)


def _sequences(batch: Batch) -> tuple[range, ...]:
    breaks = (np.diff(batch.first_page) != 0) | (np.diff(batch.positions) != 1)
    return tuple(range(*ends) for ends in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(batch)]))
