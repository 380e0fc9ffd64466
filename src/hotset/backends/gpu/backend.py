"""The CUDA backend: chooses how a batch runs, and owns the GPU for as long as it is open."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import Backend, Drafts
from hotset.backends.gpu.decode import DecodeRunner
from hotset.backends.gpu.device import Device
from hotset.backends.gpu.launch import Kernel, Launch
from hotset.backends.gpu.layout import GpuLayout
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.prefill import PrefillRunner
from hotset.backends.gpu.probes import Probe
from hotset.backends.hardware import Gpu
from hotset.experts.saved import SavedHotSet
from hotset.host.placement import Placement
from hotset.plan.batch import Batch
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.ops import Buffer, CacheKind, Embed, Linear, Plan, Route
from hotset.plan.outcome import Outcome


class CudaBackend(Backend):
    """`device` stands in for the GPU's driver, and is closed with the backend.

    To be `deterministic`, the GPU computes every expert itself, so its layout must have been planned for that.

    A layout with every expert on the GPU plans no RAM for them. If the GPU then has too little room, `replan_ram` is
    asked for `expert_ram`.
    """

    def __init__(
        self,
        plan: Plan,
        gpu: Gpu,
        layout: GpuLayout,
        placement: Placement,
        isa: str | None = None,
        *,
        pcie_frac: float | None = None,
        transport: str = "auto",
        expert_ram: int | None = None,
        replan_ram: Callable[[], int | None] | None = None,
        saved: SavedHotSet | None = None,
        device: Device | None = None,
    ) -> None:
        if device is None:
            from hotset.backends.cuda.driver import Driver

            device = Driver(gpu)
        self.capacity, self._plan, self._device = layout.capacity, plan, device
        link_share = 1.0 if layout.deterministic else pcie_frac
        self._deterministic = layout.deterministic
        self._on: GpuModel
        self._saved: SavedHotSet | None = None
        try:
            self._on = GpuModel(device, plan, layout)
            if replan_ram and not layout.host_expert_bytes and self._on.slots and not self._on.slots.complete:
                expert_ram = replan_ram()
            self._on.load_experts(placement, isa, expert_ram, saved)
            self._narrow = DecodeRunner(self._on, link_share=link_share, transport=transport)
            self._wide = PrefillRunner(self._on, link_share=link_share)
            self._on.pin()
            if plan.sample and isinstance(plan.ops[0], Embed):
                device.prepare(self.kernels())
            device.finish()
            self._saved = saved
        except BaseException:
            self.close()
            raise

    def kernels(self) -> set[Kernel]:
        """All the kernels that any batch can need."""
        on, launches = self._on, list[Launch]()
        for rows in range(1, MAX_DECODE_ROWS + 1):
            for steps in (0, 2) if self._plan.draft else (0,):
                launches += [each for part in self._narrow.segments(on.shape(rows, rows), steps) for each in part]
        shape = on.shape(self.capacity.rows, 1, (range(self.capacity.rows),))
        launches += [launch for op in self._plan.all_ops for launch in self._wide.launches(op, shape)]
        # A product's variant depends on its rows, and changes at most once each time that they double.
        products = [op for op in self._plan.all_ops if isinstance(op, Linear | Route)]
        for power in range(MAX_DECODE_ROWS.bit_length(), self.capacity.rows.bit_length() + 1):
            rows = min(2**power, self.capacity.rows)
            shape = on.shape(rows, min(rows, self.capacity.outputs), (range(rows),))
            launches += [launch for op in products for launch in self._wide.launches(op, shape)]
        return {launch.kernel for launch in launches + on.sampling(self._plan.sample, shape)}

    def run(self, batch: Batch) -> Outcome:
        return self._run(batch, None)

    def run_with(self, batch: Batch, chore: Callable[[], None]) -> Outcome:
        return self._run(batch, chore)

    def _is_narrow(self, batch: Batch) -> bool:
        """Whether it runs as a graph, in int8. For the same bits, a prompt is read in f16 however little is left."""
        return len(batch) <= MAX_DECODE_ROWS and not (self._deterministic and batch.prompt)

    def _run(self, batch: Batch, chore: Callable[[], None] | None) -> Outcome:
        meter = Meter()
        with self._on.reading():
            if narrow := self._is_narrow(batch):
                self._narrow.run(batch, meter, chore)
            else:
                self._wide.run(batch, meter)
        self.record_routing(len(batch))
        tokens = self._on.tokens[0, : len(batch.outputs) if self._plan.sample else 0].copy()
        meter.lap("python")
        outcome = Outcome(tokens, meter.seconds, meter.counters)
        if (disk := self._on.disk) and self._on.slots:
            disk.publish(self._on.slots.hot_set.probs_below())
            meter.lap("commit")
            outcome = disk.take_cost().added_to(outcome, "commit" if narrow else "python")
        return outcome

    def draft(self, batch: Batch, steps: int, least: float = 0.0) -> Drafts:
        """A decode batch's chain is one graph, which runs to its end whatever the chances are."""
        if len(batch) > MAX_DECODE_ROWS:
            return super().draft(batch, steps, least)
        with self._on.reading():
            self._narrow.run(batch, Meter(), steps=steps if len(batch.outputs) else 1)
        return self._drafts(len(batch.outputs), steps)

    def draft_once(self, batch: Batch) -> Drafts:
        if len(batch) <= MAX_DECODE_ROWS:
            return self.draft(batch, 1)
        with self._on.reading():
            self._wide.run(batch, Meter(), draft=True)
        return self._drafts(len(batch.outputs), 1)

    def _drafts(self, outputs: int, steps: int) -> Drafts:
        if self._on.disk:
            self._on.disk.carry_over()
        return Drafts(self._on.tokens[:steps, :outputs].T.copy(), self._on.probs[:steps, :outputs].T.copy())

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        values = np.empty((rows, buffer.width), np.int32 if buffer.integer else np.float32)
        self._device.download(values, self._on.storage[buffer])
        return values

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._device.upload(
            self._on.storage[buffer], np.ascontiguousarray(values, np.int32 if buffer.integer else np.float32)
        )

    def read_page(self, page: int, pool: CacheKind = CacheKind.FULL) -> NDArray[np.uint8]:
        data = np.empty(self._on.storage.page_bytes[pool], np.uint8)
        self._device.download(data, self._on.storage.page(page, pool))
        return data

    def read_pages(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        if len(pages) < 2:
            return super().read_pages(pages)
        storage = self._on.storage
        return self._on.staging_buffer.fetch(
            [storage.page(page, CacheKind.FULL) for page in pages], storage.page_bytes[CacheKind.FULL]
        )

    def write_page(self, page: int, data: NDArray[np.uint8], pool: CacheKind = CacheKind.FULL) -> None:
        self._device.upload(self._on.storage.page(page, pool), np.ascontiguousarray(data))

    def copy_page(self, source: int, target: int, pool: CacheKind = CacheKind.FULL) -> None:
        storage = self._on.storage
        self._device.copy(storage.page(target, pool), storage.page(source, pool), storage.page_bytes[pool])

    def probe(self) -> Probe:
        return Probe(self._on, self._narrow, self._wide, self.run)

    def claim_thread(self) -> None:
        if self._on.offload:
            self._on.offload.pool.pin_host()

    def rest(self) -> None:
        if self._on.offload:
            self._on.offload.pool.rest()

    def close(self) -> None:
        self._device.close()
        if hasattr(self, "_on") and self._on.offload:
            if self._saved and self._on.slots:
                self._saved.save(self._on.slots.hot_set.probs())
            self._on.offload.close()
