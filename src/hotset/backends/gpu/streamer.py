"""Computes a prefill batch's experts when some are absent: they arrive in waves over PCIe, or go to the pool."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu.device import Stream, launch_all
from hotset.backends.gpu.kernels import RECENT_ROWS
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offloaded
from hotset.backends.gpu.sizes import POOL_ROWS
from hotset.backends.gpu.timeline import PrefillMarks
from hotset.experts.hot_set import EMPTY
from hotset.experts.split import pool_cost, streams_ahead
from hotset.experts.streaming import wave_size
from hotset.plan.ops import Experts

Ids = NDArray[np.intp]


@dataclass
class Wave:
    """Experts of one layer that the GPU computes together."""

    table: NDArray[np.int32]  # pinned: each expert's slot, or EMPTY if it is not of this wave
    sending: object  # events
    arrived: object
    computed: object
    pcie_bytes: int = 0
    unlearnt: tuple[int, NDArray[np.bool_]] | None = None  # a layer whose routing is yet to be scored; its residents


class PoolShare(NamedTuple):
    """The experts of one layer that the pool computes, and the batch's routing."""

    experts: Ids
    ids: NDArray[np.int32]  # [row, choice]
    weights: NDArray[np.float32]


class ExpertLaunches(NamedTuple):
    """One layer's launches. None depends on the routing, so they can be built before it is known."""

    opening: list[Launch]
    wave: list[Launch]  # the same for each of its waves
    closing: Launch
    closing_with_pool: Launch


class ExpertStreamer:
    """Keeps two waves under way: PCIe brings one while the GPU computes the other.

    A long batch uses nearly every expert, so all are sent ahead of the routing, and PCIe never waits for attention.
    A short one waits for each layer's routing, sends only what it needs, and leaves the least used to the pool.
    """

    def __init__(self, model: GpuModel, offloaded: Offloaded) -> None:
        self._device = device = model.device
        self._kernels = model.kernels
        self._addresses = model.addresses
        self._offloaded = offloaded
        self._slots = offloaded.slots
        self._cache = offloaded.cache
        self._rates = offloaded.cache.prefill_rates
        self._host = offloaded.host
        n_experts = self._cache.n_experts
        self._used_share = model.plan.expert_layers[0].ids.width / n_experts  # of a layer's experts, by one row

        tables = device.allocate_mapped(4 * 3 * n_experts).array.view(np.int32).reshape(3, -1)
        self._waves = cycle([Wave(table, device.event(), device.event(), device.event()) for table in tables[:2]])
        self._pooled_table = tables[2]
        self._table_address = device.allocate(4 * n_experts)  # the GPU's copy of whichever table is in use
        self._routed = device.event()

        # Of the batch under way.
        self._in_flight: deque[Wave] = deque()
        self._rows = 0
        self._ahead = False
        self._meter = Meter()
        self._marks: PrefillMarks | None = None

    def begin(self, rows: int, meter: Meter, marks: PrefillMarks | None, *, draft: bool) -> None:
        self._rows = rows
        self._meter = meter
        self._marks = marks
        self._in_flight.clear()  # of a batch that was lost
        self._ahead = not draft and streams_ahead(rows, self._used_share)
        self._cache.age(0 if draft else min(rows, RECENT_ROWS))

    @property
    def waits_for_routing(self) -> bool:
        """Whether the batch under way stops at each layer until the host has seen its routing."""
        return not self._ahead

    def lower(self, op: Experts) -> ExpertLaunches:
        """Builds a layer's launches for the batch under way."""
        kernels, addresses, rows = self._kernels, self._addresses, self._rows
        base = self._slots.addresses(op.layer).base
        return ExpertLaunches(
            opening=kernels.prefill_opening(op, addresses, rows, uses=self._offloaded.uses_address(op.layer)),
            wave=kernels.prefill_wave(op, addresses, rows, base=base, table=self._table_address),
            closing=kernels.prefill_closing(op, addresses, rows, pooled=0),
            closing_with_pool=kernels.prefill_closing(op, addresses, rows, pooled=self._table_address),
        )

    def run(self, op: Experts, launches: ExpertLaunches) -> None:
        """Queues one layer."""
        launch_all(self._device, launches.opening)
        table = self._cache.slot_table()[op.layer]
        wanted = np.flatnonzero(table == EMPTY)
        pooled = np.empty(0, np.intp)
        if not self._ahead:
            self._device.record(self._routed)
            self._await(self._routed)
            self._retire(keep=0)
            counts = self._learn(op.layer, table != EMPTY)
            table[counts == 0] = EMPTY
            wanted, pooled = self._split(counts, wanted[counts[wanted] > 0])
        share = self._fetch_inputs(op, pooled) if len(pooled) else None

        for index, wave in enumerate(self._bring(op, launches, table, wanted)):
            if index == 0 and self._ahead:
                wave.unlearnt = op.layer, table != EMPTY
            if index == 1 and share:  # the next wave would have to wait
                self._run_pool(op, share)
                share = None
        if share:
            self._run_pool(op, share)
        self._sum(op, launches, pooled)

    def end(self) -> None:
        self._retire(keep=0)
        self._slots.send_owners()
        self._slots.publish()
        self._meter.lap("commit")

    def _bring(
        self, op: Experts, launches: ExpertLaunches, residents: NDArray[np.int32], wanted: Ids
    ) -> Iterator[Wave]:
        """Queues the layer's waves, of which the first includes its residents, and yields each once it is queued."""
        size_class = self._slots.size_class(op.layer)
        size = wave_size(len(wanted), size_class)
        table = residents
        while True:
            self._retire(keep=1)
            busy = np.concatenate([table, *(other.table for other in self._in_flight)])
            taken = self._cache.admit(size_class, op.layer, wanted[:size], busy, ahead=self._ahead)
            if len(wanted) and not len(taken) and self._in_flight:
                self._retire(keep=0)
                continue
            arriving, wanted = np.split(wanted, [len(taken)])
            self._meter.lap("commit")

            wave = next(self._waves)
            wave.table[:] = table
            wave.table[arriving] = taken
            wave.pcie_bytes = len(taken) * size_class.slot_bytes
            wave.unlearnt = None
            self._queue(op, launches, wave, arriving, taken)
            yield wave
            if not len(wanted):
                return
            table = np.full_like(table, EMPTY)

    def _queue(self, op: Experts, launches: ExpertLaunches, wave: Wave, arriving: Ids, slots: Ids) -> None:
        """Queues the wave's copies, and behind them its products."""
        device = self._device
        device.record(wave.sending, Stream.COPY)
        self._offloaded.send(op.layer, arriving.tolist(), self._slots.targets(op.layer, slots))
        device.record(wave.arrived, Stream.COPY)
        device.upload(self._table_address, wave.table)
        device.order_after(wave.arrived)
        self._cache.mark_ready()
        launch_all(device, launches.wave)
        device.record(wave.computed)
        self._in_flight.append(wave)

    def _sum(self, op: Experts, launches: ExpertLaunches, pooled: Ids) -> None:
        if len(pooled):
            self._pooled_table[:] = 0
            self._pooled_table[pooled] = EMPTY
            self._device.upload(self._table_address, self._pooled_table)
            self._device.upload(self._addresses.temporaries(op).answer, self._offloaded.prefill_answer[: self._rows])
        launch_all(self._device, [launches.closing_with_pool if len(pooled) else launches.closing])

    def _retire(self, keep: int) -> None:
        """Waits until no more than `keep` waves are under way."""
        self._meter.lap("python")
        while len(self._in_flight) > keep:
            wave = self._in_flight.popleft()
            self._await(wave.computed)
            if wave.unlearnt:
                self._learn(*wave.unlearnt)
            seconds = self._device.seconds_between(wave.sending, wave.arrived)
            self._rates.pcie.observe(wave.pcie_bytes, seconds)
            self._meter.count(link_bytes=wave.pcie_bytes, link_seconds=seconds)
            if self._marks and wave.pcie_bytes:
                self._marks.wave_arrived(wave.sending, wave.arrived)

    def _await(self, event: object) -> None:
        self._meter.lap("python")
        self._device.await_event(event)
        self._meter.lap("gpu_wait")

    def _learn(self, layer: int, resident: NDArray[np.bool_]) -> NDArray[np.int32]:
        """Scores and counts the layer's routing. Returns how many rows chose each expert."""
        counts, recent = self._offloaded.uses[layer].T
        self._cache.observe(layer * len(recent) + np.repeat(np.arange(len(recent)), recent))
        hits = int((counts[resident] > 0).sum())
        hit_bytes = hits * self._slots.size_class(layer).slot_bytes
        self._meter.count(expert_uses=int((counts > 0).sum()), expert_hits=hits, card_bytes=hit_bytes)
        return np.asarray(counts)

    def _split(self, counts: NDArray[np.int32], absent: Ids) -> tuple[Ids, Ids]:
        """Divides the misses into those for PCIe and those for the pool."""
        absent = absent[np.argsort(counts[absent], kind="stable")]
        n_pooled = self._cache.pooled_count(counts[absent]) if self._rows <= POOL_ROWS else 0
        return absent[n_pooled:], absent[:n_pooled]

    def _fetch_inputs(self, op: Experts, pooled: Ids) -> PoolShare:
        """Downloads what the pool needs, while the GPU is idle."""
        shape = (self._rows, op.ids.width)
        share = PoolShare(pooled, np.empty(shape, np.int32), np.empty(shape, np.float32))
        self._device.download(self._offloaded.prefill_inputs[: self._rows], self._addresses[op.source])
        self._device.download(share.ids, self._addresses[op.ids])
        self._device.download(share.weights, self._addresses[op.weights])
        return share

    def _run_pool(self, op: Experts, share: PoolShare) -> None:
        inputs = self._offloaded.prefill_inputs[: self._rows]
        answer = self._offloaded.prefill_answer[: self._rows]
        answer[:] = 0
        kept = np.full(self._cache.n_experts + 1, -1, np.int32)  # the last is for an id of -1
        kept[share.experts] = share.experts
        ids = kept[share.ids]
        counts = self._offloaded.uses[op.layer, share.experts, 0]
        self._meter.lap("python")
        self._host.native.run(op.layer, inputs, ids, share.weights, 1.0, answer)
        seconds = self._meter.lap("expert_pool")
        slot_bytes = self._slots.size_class(op.layer).slot_bytes
        self._rates.pool.observe(slot_bytes * float(pool_cost(counts).sum()), seconds)
        self._meter.count(pool_bytes=slot_bytes * len(share.experts))
