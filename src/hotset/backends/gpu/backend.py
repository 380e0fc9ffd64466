"""The GPU backend: chooses how a batch runs, and owns the GPU for as long as it is open."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import Backend, Drafts, Overlap, Turns
from hotset.backends.cpu.tower import CpuTower
from hotset.backends.gpu.decode import DecodeRunner, Launched
from hotset.backends.gpu.device import Device, Stream
from hotset.backends.gpu.kernels import Kernels
from hotset.backends.gpu.launch import Kernel
from hotset.backends.gpu.layout import GpuLayout
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import Dense, GpuModel
from hotset.backends.gpu.offload import Offloaded, pool_matches_gpu
from hotset.backends.gpu.overlap import OverlapRunner, Running
from hotset.backends.gpu.prefill import PrefillRunner
from hotset.backends.gpu.probes import Runners
from hotset.backends.gpu.tower_placement import place_tower
from hotset.backends.tower import Preceded, TowerRunner
from hotset.experts.host import HostExperts, Threads, start_pool
from hotset.experts.map import ExpertMap, map_experts
from hotset.experts.saved import SavedHotSet
from hotset.host.errors import ReadError
from hotset.host.isa import choose_isa
from hotset.host.placement import Placement
from hotset.plan.batch import Batch
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.ops import Buffer, CacheKind, Experts, Linear, Plan, Route
from hotset.plan.outcome import Outcome
from hotset.plan.tower import TowerPlan

STAGED_BYTES = 16 << 20  # of pages, from which copying on several threads is worth dropping a step that was begun ahead


class _Recovering:
    """A context around any pass. If a read from disk fails, some slots have been promised bytes that never came."""

    def __init__(self, model: GpuModel) -> None:
        self._model = model

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ReadError):
            self._model.recover()


class GpuBackend(Backend):
    """Runs a plan on any GPU for which there is a `Device` and `Kernels`. The device is closed with the backend.

    With a `deterministic` layout, the pool computes only experts of which the GPU would give the same bits.

    A layout with every expert on the GPU plans no RAM for them. If the GPU then has too little memory, `replan_ram` is
    asked for `expert_ram`.
    """

    def __init__(
        self,
        plan: Plan,
        layout: GpuLayout,
        threads: Threads,
        isa: str | None = None,
        *,
        device: Device,
        kernels: Kernels,
        pcie_frac: float | None = None,
        transport: str = "auto",
        expert_ram: int | None = None,
        replan_ram: Callable[[], int | None] | None = None,
        saved: SavedHotSet | None = None,
    ) -> None:
        def open_host() -> HostExperts:
            ram = replan_ram() if replan_ram and not layout.host_expert_bytes else expert_ram
            return HostExperts(plan, threads, choose_isa(isa), ram)

        self.capacity = layout.capacity
        self._plan = plan
        self._device = device
        self._deterministic = layout.deterministic
        self._saved = saved
        self._layout = layout
        self._threads = threads
        self._isa = choose_isa(isa)
        self._closers = ExitStack()
        if layout.deterministic and not pool_matches_gpu(plan, choose_isa(isa)):
            pcie_frac = 1.0
        self._model = GpuModel(device, kernels, plan, layout, open_host=open_host, pcie_frac=pcie_frac, saved=saved)
        self._recovering = _Recovering(self._model)
        self._addresses = self._model.addresses
        self._mode = self._model.mode
        self._pending: tuple[Batch, Meter, Launched | Running | None] | None = None  # between `submit` and `wait`
        try:
            self._decode = DecodeRunner(self._model, transport=transport)
            self._prefill = PrefillRunner(self._model)
            self.capacity = replace(layout.capacity, rows=self._prefill.most_rows)
            self._overlap = OverlapRunner(self._model, self._decode) if OverlapRunner.suits(self._model) else None
            if plan.layer_starts:  # a model or a segment of one, and no mere fragment
                device.prepare(self.kernels())
            if isinstance(threads, Placement):
                self.pin_memory()  # last: once the system has refused to pin, other allocations may fail too
            device.finish()
        except BaseException:
            self._model.close()
            raise

    def kernels(self) -> set[Kernel]:
        """All the kernels that any batch can need."""
        model = self._model
        launches = self._overlap.launches(1)[-1] if self._overlap else []
        for rows in range(1, MAX_DECODE_ROWS + 1):
            for depth in (0, 2) if self._plan.draft else (0,):
                for part in self._decode.parts(model.shape(rows, rows), depth, guessed=model.can_guess):
                    launches += part
        if model.can_guess:
            launches.append(model.pull_launch(step=0))
        shape = model.shape(self.capacity.rows, 1, (range(self.capacity.rows),))
        for op in self._plan.all_ops:
            launches += model.prefill_launches(op, shape)
        # A product's variant depends on its rows, and changes at most once each time that they double.
        products = [op for op in self._plan.all_ops if isinstance(op, Linear | Route | Experts)]
        for power in range(MAX_DECODE_ROWS.bit_length(), self.capacity.rows.bit_length() + 1):
            rows = min(2**power, self.capacity.rows)
            shape = model.shape(rows, min(rows, self.capacity.outputs), (range(rows),))
            for op in products:
                launches += model.prefill_launches(op, shape)
        launches += model.sampling_launches(self._plan.sample, shape)
        return {launch.kernel for launch in launches}

    def run(self, batch: Batch) -> Outcome:
        self.submit(batch)
        return self.wait()

    def submit(self, batch: Batch) -> None:
        """Sends a decode batch's inputs and launches its CUDA graphs.

        A prefill batch keeps the host busy from its first launch to its last, so all of it is left to `wait`.
        """
        self._drop_ahead()
        meter = Meter()
        with self._recovering:
            self._prefill.make_room(len(batch))
            launched = self._decode.launch(batch, meter) if self._is_decode(batch) else None
        self._pending = batch, meter, launched

    def can_submit_ahead(self, rows: int) -> bool:
        """Not while an instrument reads each step's buffers or times, nor on the plain transport."""
        decode = self._decode
        if self.trace or decode.timeline or (decode.plain and isinstance(self._mode, Offloaded)):
            return False
        return self._model.runs_unattended and rows <= MAX_DECODE_ROWS

    def submit_ahead(self, batch: Batch) -> None:
        meter = Meter()
        self._prefill.make_room(len(batch))
        self._pending = batch, meter, self._decode.launch_ahead(batch, meter)

    def can_overlap(self, rows: int) -> bool:
        return self._overlap is not None and self.can_submit_ahead(rows)

    def submit_overlapped(self, batch: Batch, overlap: Overlap) -> None:
        assert self._overlap is not None
        meter = Meter()
        self._prefill.make_room(len(batch))
        self._pending = batch, meter, self._overlap.launch(batch, overlap)

    def wait(self) -> Outcome:
        """Serves the doorbell and finishes the step, or runs a prefill batch."""
        assert self._pending is not None, "no batch was submitted"
        batch, meter, launched = self._pending
        self._pending = None
        overlapped = False
        with self._recovering:
            if isinstance(launched, Running):
                assert self._overlap is not None
                overlapped = self._overlap.finish(launched, batch, meter)
            elif launched:
                self._decode.finish(launched, meter)
            else:
                self._prefill.run(batch, meter)
        return self._outcome(batch, meter, decoded=launched is not None, overlapped=overlapped)

    def run_in_turns(self, batch: Batch) -> Turns:
        self._drop_ahead()
        meter = Meter()
        with self._recovering, closing(self._prefill.run_in_turns(batch, meter)) as events:
            self._prefill.make_room(len(batch))
            for event in events:
                self._device.flush()
                yield partial(self._device.has_reached, event)
        return self._outcome(batch, meter, decoded=False, overlapped=False)

    def draft(self, batch: Batch, steps: int, least: float = 0.0) -> Drafts:
        """Drafts a decode batch's chain as one CUDA graph, which runs to its end whatever the probs are."""
        if not self._is_graph_draft(batch):
            return super().draft(batch, steps, least)
        meter = Meter()
        with self._recovering:
            self._decode.finish(self._decode.launch(batch, meter, depth=steps if len(batch.outputs) else 1), meter)
        return self._take_drafts(len(batch.outputs), steps)

    def draft_once(self, batch: Batch) -> Drafts:
        if self._is_graph_draft(batch):
            return self.draft(batch, 1)
        with self._recovering:
            self._prefill.run(batch, Meter(), draft=True)
        return self._take_drafts(len(batch.outputs), depth=1)

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        values = np.empty((rows, buffer.width), np.int32 if buffer.integer else np.float32)
        self._device.download(values, self._addresses[buffer], self._reading_stream)
        return values

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._drop_ahead()
        if not buffer.outputs_only:
            with self._recovering:
                self._prefill.make_room(len(values))
        self._model.write(buffer, np.ascontiguousarray(values, np.int32 if buffer.integer else np.float32))

    def read_page(self, page: int, kind: CacheKind = CacheKind.FULL) -> NDArray[np.uint8]:
        data = np.empty(self._addresses.page_bytes[kind], np.uint8)
        self._device.download(data, self._addresses.page(page, kind), self._reading_stream)
        return data

    def read_pages(self, pages: Sequence[int], kind: CacheKind = CacheKind.FULL) -> list[NDArray[np.uint8]]:
        if not self._should_stage(len(pages), kind):
            return super().read_pages(pages, kind)
        self._drop_ahead()
        sources = [self._addresses.page(page, kind) for page in pages]
        return self._model.staging_buffer.fetch(sources, self._addresses.page_bytes[kind])

    def write_page(self, page: int, data: NDArray[np.uint8], kind: CacheKind = CacheKind.FULL) -> None:
        self._drop_ahead()
        self._device.upload(self._addresses.page(page, kind), np.ascontiguousarray(data))

    def write_pages(self, pages: Sequence[int], copies: Sequence[NDArray[np.uint8]], kind: CacheKind) -> None:
        if not self._should_stage(len(pages), kind):
            super().write_pages(pages, copies, kind)
            return
        self._drop_ahead()
        self._model.staging_buffer.send([self._addresses.page(page, kind) for page in pages], copies)

    def open_tower(self, plan: TowerPlan, patches: int) -> TowerRunner:
        def on_cpu() -> TowerRunner:
            pool = self._mode.host.pool if isinstance(self._mode, Offloaded) else self._threads
            if isinstance(pool, Placement):
                pool = start_pool(pool)
                self._closers.callback(pool.close)
            return CpuTower(plan, pool, self._isa)

        def make_way() -> None:
            self._drop_ahead()
            self._prefill.make_room(0)

        return Preceded(place_tower(plan, patches, self._model, self._layout, on_cpu), make_way)

    def runners(self) -> Runners:
        self._drop_ahead()
        return Runners(self._model, self._decode, self._prefill)

    def set_patience(self, seconds: float) -> None:
        self._prefill.patience = seconds

    def pin_memory(self) -> None:
        if isinstance(self._mode, Offloaded):
            self._mode.pin()

    def claim_thread(self) -> None:
        if isinstance(self._mode, Offloaded):
            self._mode.host.pin_host()

    def rest(self) -> None:
        self._drop_ahead()
        if isinstance(self._mode, Offloaded):
            self._mode.host.rest()

    def expert_map(self) -> ExpertMap | None:
        cache = None if isinstance(self._mode, Dense) else self._mode.slots.cache
        return map_experts(self._plan, cache, self._model.disk)

    def close(self) -> None:
        if self._overlap:
            self._overlap.close()
        self._model.close()
        self._closers.close()
        if self._saved and isinstance(self._mode, Offloaded):
            self._saved.save(self._mode.cache.probs())

    @property
    def _reading_stream(self) -> Stream:
        """The stream on which to read what the last step left, without waiting for layers that were begun ahead."""
        running = self._pending is not None or (self._overlap is not None and self._overlap.running_ahead)
        return Stream.COPY if running else Stream.COMPUTE

    def _should_stage(self, pages: int, kind: CacheKind) -> bool:
        """Whether to copy that many pages through the staging buffer, which a submitted step may be using."""
        return pages * self._addresses.page_bytes[kind] >= STAGED_BYTES and self._pending is None

    def _outcome(self, batch: Batch, meter: Meter, *, decoded: bool, overlapped: bool) -> Outcome:
        self.record_routing(len(batch))
        tokens = self._model.tokens[0, : len(batch.outputs) if self._plan.sample else 0].copy()
        if not overlapped:
            meter.lap("python")
        outcome = Outcome(tokens, meter.seconds, meter.counters, overlapped)

        disk = self._model.disk
        if disk and isinstance(self._mode, Offloaded):
            disk.publish(self._mode.cache.probs_below())
            meter.lap("commit")
            return disk.take_cost().added_to(outcome, copying_term="commit" if decoded else "python")
        return outcome

    def _drop_ahead(self) -> None:
        if self._overlap:
            self._overlap.drop()

    def _is_decode(self, batch: Batch) -> bool:
        """Whether it runs as a CUDA graph, in int8. To be deterministic, a prompt is read in f16 however short.

        So are an image's rows, which no graph takes.
        """
        return (
            len(batch) <= MAX_DECODE_ROWS and not (self._deterministic and batch.prompt) and not len(batch.image_rows)
        )

    def _is_graph_draft(self, batch: Batch) -> bool:
        return len(batch) <= MAX_DECODE_ROWS and not (self._prefill.has_loan or len(batch.image_rows))

    def _take_drafts(self, outputs: int, depth: int) -> Drafts:
        model = self._model
        if model.disk:
            model.disk.carry_over()
        return Drafts(model.tokens[:depth, :outputs].T.copy(), model.probs[:depth, :outputs].T.copy())
