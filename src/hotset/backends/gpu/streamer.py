"""Computes a prefill batch's experts when some are absent: they arrive in waves over PCIe, or go to the pool."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu.device import launch_all
from hotset.backends.gpu.kernels import RECENT_ROWS
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offloaded
from hotset.backends.gpu.pool_share import PoolShare
from hotset.backends.gpu.sizes import pool_pairs
from hotset.backends.gpu.timeline import PrefillMarks
from hotset.backends.gpu.waves import Wave, Waves
from hotset.experts.hot_set import EMPTY
from hotset.experts.sharing import Sharing
from hotset.plan.ops import Experts

Ids = NDArray[np.intp]
Counts = NDArray[np.int32]  # by expert: how many rows chose it


class ExpertLaunches(NamedTuple):
    """One layer's launches. None depends on the routing, so they can be built before it is known."""

    opening: list[Launch]
    wave: list[Launch]  # the same for each of its waves
    to_pool: Launch  # these two are for one pair, and their grids are set later
    from_pool: Launch
    closing: Launch


class ExpertStreamer:
    """Keeps PCIe and the pool busy with a layer's absent experts, as `Sharing` divides them.

    A layer's first wave has its residents, and the absent experts that were sent ahead of its routing. In a long batch
    those are all of them. Later waves bring the others that its rows chose, but for those that the pool computes.
    """

    def __init__(self, model: GpuModel, offloaded: Offloaded) -> None:
        self._device = device = model.device
        self._kernels = model.kernels
        self._addresses = model.addresses
        self._offloaded = offloaded
        self._slots = offloaded.slots
        self._cache = offloaded.cache
        self._waves = Waves(device, model.kernels, offloaded, self._account)
        self._routed = device.event()

        layers = model.plan.expert_layers
        self._uses_addresses = [offloaded.uses_address(op.layer) for op in layers]
        visits = model.plan.expert_visits if model.plan.revisit_starts else []
        self._visits_left = {
            op: np.bincount([later.layer for later in visits[done:]], minlength=len(layers))
            for done, op in enumerate(visits, 1)
        }
        pairs = pool_pairs(layers[0], model.addresses.capacity.rows)
        pcie_frac = 1.0 if model.addresses.deterministic else self._cache.pcie_frac  # the pool has no f16 products
        self.sharing = Sharing(len(layers), self._cache.n_experts, layers[0].ids.width, pairs, pcie_frac)
        self._pool = PoolShare(device, offloaded.host, pairs, layers[0].source.width)

        # Of the batch under way.
        self._rows = 1
        self._meter = Meter()
        self._marks: PrefillMarks | None = None
        device.prepare([self.lower(layers[0]).to_pool.kernel])

    def begin(self, rows: int, lent: Sequence[range], meter: Meter, marks: PrefillMarks | None, *, draft: bool) -> None:
        """`lent` has the slots of each size class that hold the batch's scratch."""
        self._rows = rows
        self._meter = meter
        self._marks = marks
        self._waves.begin(lent)
        self._cache.age(0 if draft else min(rows, RECENT_ROWS))
        self.sharing.begin(rows, perf_counter())

    def lower(self, op: Experts) -> ExpertLaunches:
        """Builds a layer's launches for the batch under way."""
        kernels, addresses, rows = self._kernels, self._addresses, self._rows
        base = self._slots.addresses(op.layer).base
        return ExpertLaunches(
            kernels.prefill_opening(op, addresses, rows, uses=self._uses_addresses[op.layer]),
            kernels.prefill_wave(op, addresses, rows, base=base, table=self._waves.table_address),
            *kernels.prefill_pool(op, addresses, self._pool.addresses),
            kernels.prefill_closing(op, addresses, rows),
        )

    def run(self, op: Experts, launches: ExpertLaunches, meanwhile: Callable[[], None]) -> Iterator[object]:
        """Queues one layer, and computes the pool's share of it. `meanwhile` is called where it holds up the least.

        It yields the event of the routing before it waits for that.
        """
        layer = op.layer
        self._waves.visits_left = self._visits_left.get(op)
        launch_all(self._device, launches.opening)
        self._device.record(self._routed)
        residents = self._cache.slot_table()[layer]
        absent = np.flatnonzero(residents == EMPTY)
        guesses = self.sharing.guess(layer, absent, self._slot_bytes(layer), self._waves.most_arrivals(layer))
        self._meter.lap("python")
        first = self._send(layer, guesses, residents)
        sending = self._meter.lap("python")
        complete = first.arrivals == len(absent)
        if complete:
            self._waves.compute(first, launches.wave)
            meanwhile()

        self._meter.lap("python")
        yield self._routed
        waited = self._meter.lap("gpu_wait") + self._await(self._routed)
        late = max(sending - waited, 0.0)  # or staging guesses would be a reason to stage more
        self._waves.retire(but=first)
        routed_at = perf_counter()
        if complete:
            self._learn(layer, residents, routed_at - late)
        else:
            with self._serving_misses(layer, launches, first, routed_at):
                self._learn(layer, residents, routed_at - late)
                meanwhile()
        self.sharing.served(perf_counter())
        launch_all(self._device, [launches.closing])

    def end(self) -> None:
        """Tells the GPU, which must be idle, what the batch has left in the hot set."""
        self._waves.retire()
        self._slots.send_owners()
        self._slots.publish()
        self._meter.lap("commit")

    @contextmanager
    def _serving_misses(self, layer: int, launches: ExpertLaunches, first: Wave, routed_at: float) -> Iterator[None]:
        """Divides the misses that were not sent ahead between more waves and the pool, which work while it is open."""
        counts: Counts = self._offloaded.uses[layer, :, 0]
        misses = np.flatnonzero((first.table == EMPTY) & (counts > 0))
        misses = misses[counts[misses].argsort(kind="stable")]
        slot_bytes = self._slot_bytes(layer)
        staged = self._offloaded.is_staged(layer)
        n_pooled = self.sharing.pooled_count(
            counts[misses], slot_bytes, guessed=first.arrivals, now=routed_at, staged=staged
        )
        if not n_pooled:
            self._waves.compute(first, launches.wave)
            self._bring(layer, misses, launches)
            yield
            return

        pool = self._pool
        pool.gather(layer, misses[:n_pooled], counts, launches.to_pool)
        self._waves.compute(first, launches.wave)
        self._await(pool.gathered)
        if not staged:  # or the pool is needed for the copies first
            pool.native.start()
        self.sharing.started(perf_counter() - routed_at)
        try:
            self._bring(layer, misses[n_pooled:], launches)
            yield
        finally:
            self._meter.lap("python")
            seconds = pool.native.finish()
            self._meter.lap("expert_pool")
        pool.scatter(launches.from_pool)
        self.sharing.pool[slot_bytes].observe(slot_bytes, n_pooled, pool.pairs, seconds)
        self._meter.count(pool_bytes=slot_bytes * n_pooled)

    def _bring(self, layer: int, experts: Ids, launches: ExpertLaunches) -> None:
        """Queues as many waves as these experts need."""
        experts = np.sort(experts)  # the order in which the disk tier reads fastest
        while len(experts):
            wave = self._send(layer, experts)
            self._waves.compute(wave, launches.wave)
            experts = experts[wave.arrivals :]
        self._device.flush()

    def _send(self, layer: int, experts: Ids, residents: NDArray[np.int32] | None = None) -> Wave:
        began = perf_counter()
        wave = self._waves.send(layer, experts, residents)
        self.sharing.sending(wave.arrivals * self._slot_bytes(layer), began)
        return wave

    def _learn(self, layer: int, residents: NDArray[np.int32], routed_at: float) -> None:
        """Scores and counts the layer's routing."""
        counts, recent = self._offloaded.uses[layer].T
        self.sharing.routed(layer, counts, routed_at)
        keys = np.arange(layer * len(recent), (layer + 1) * len(recent))
        self._cache.observe(keys.repeat(recent))
        hits = int(np.count_nonzero(counts[residents != EMPTY]))
        hit_bytes = hits * self._slot_bytes(layer)
        self._meter.count(expert_uses=int(np.count_nonzero(counts)), expert_hits=hits, card_bytes=hit_bytes)

    def _account(self, wave: Wave) -> None:
        if not wave.arrivals:
            return
        nbytes = wave.arrivals * self._slot_bytes(wave.layer)
        seconds = self._device.seconds_between(wave.sending, wave.arrived)
        self.sharing.pcie.observe(nbytes, seconds)
        self._meter.count(link_bytes=nbytes, link_seconds=seconds)
        if self._marks:
            self._marks.wave_arrived(wave.sending, wave.arrived)

    def _await(self, event: object) -> float:
        self._meter.lap("python")
        self._device.await_event(event)
        return self._meter.lap("gpu_wait")

    def _slot_bytes(self, layer: int) -> int:
        return self._slots.size_class(layer).slot_bytes
