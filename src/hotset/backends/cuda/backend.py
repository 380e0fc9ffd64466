"""The CUDA backend: chooses how a window runs, and owns the card for as long as it is open."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import Backend, Outcome
from hotset.backends.cuda.cards import Card
from hotset.backends.cuda.dense_ops import BATCHES
from hotset.backends.cuda.device import Device
from hotset.backends.cuda.launch import Kernel, Launch
from hotset.backends.cuda.layout import CardLayout
from hotset.backends.cuda.mailbox import MAX_NARROW
from hotset.backends.cuda.meter import Meter
from hotset.backends.cuda.narrow import NarrowRunner
from hotset.backends.cuda.probes import Probe
from hotset.backends.cuda.residence import Residence
from hotset.backends.cuda.wide import WideRunner
from hotset.experts.split import streaming_pays
from hotset.host.placement import Placement
from hotset.plan.ops import Buffer, Embed, Plan, Pool
from hotset.plan.window import Window


class CudaBackend(Backend):
    """`device` stands in for the card's driver, and is closed with the backend."""

    def __init__(
        self,
        plan: Plan,
        card: Card,
        layout: CardLayout,
        placement: Placement,
        isa: str | None = None,
        *,
        pcie_frac: float | None = None,
        deterministic: bool = False,
        transport: str = "auto",
        device: Device | None = None,
    ) -> None:
        if device is None:
            from hotset.backends.cuda.driver import Driver

            device = Driver(card)
        self.capacity, self._plan, self._device, self._deterministic = layout.capacity, plan, device, deterministic
        self._on: Residence
        try:
            self._on = Residence(device, plan, layout)
            self._on.load_experts(placement, isa)
            self._narrow = NarrowRunner(self._on, pcie_frac=pcie_frac, deterministic=deterministic, transport=transport)
            self._wide = WideRunner(self._on)
            if plan.sample and isinstance(plan.ops[0], Embed):
                device.prepare(self.kernels())
            device.finish()
        except BaseException:
            self.close()
            raise

    def kernels(self) -> set[Kernel]:
        """All that any window can need."""
        launches: list[Launch] = []
        for rows in BATCHES:
            shape = self._on.shape(rows, rows)
            launches += [launch for segment in self._narrow.segments(shape) for launch in segment]
        shape = self._on.shape(self.capacity.rows, 1, (range(self.capacity.rows),))
        launches += [step for step in self._wide.steps(shape, None) if isinstance(step, Launch)]
        return {launch.kernel for launch in launches + self._on.sampling(shape)}

    def run(self, window: Window) -> Outcome:
        return self._run(window, None)

    def run_with(self, window: Window, chore: Callable[[], None]) -> Outcome:
        return self._run(window, chore) if len(window) <= self._narrow.width else super().run_with(window, chore)

    def _run(self, window: Window, chore: Callable[[], None] | None) -> Outcome:
        meter = Meter()
        if self._goes_wide(len(window)):
            self._wide.run(window, meter)
        elif len(window) <= self._narrow.width:
            self._narrow.run(window, meter, chore)
        else:
            self._run_in_pieces(window, meter)
        tokens = self._on.tokens[: len(window.outputs) if self._plan.sample else 0].copy()
        meter.lap("python")
        return Outcome(tokens, meter.seconds, meter.counters)

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        values = np.empty((rows, buffer.width), np.int32 if buffer.integer else np.float32)
        self._device.download(values, self._on.storage[buffer])
        return values

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._device.upload(
            self._on.storage[buffer], np.ascontiguousarray(values, np.int32 if buffer.integer else np.float32)
        )

    def read_page(self, page: int, pool: Pool = Pool.FULL) -> NDArray[np.uint8]:
        storage = self._on.storage
        data = np.empty(storage.page_bytes, np.uint8)
        self._device.download(data, storage.pages + page * storage.page_bytes)
        return data

    def write_page(self, page: int, data: NDArray[np.uint8], pool: Pool = Pool.FULL) -> None:
        storage = self._on.storage
        self._device.upload(storage.pages + page * storage.page_bytes, np.ascontiguousarray(data))

    def probe(self) -> Probe:
        return Probe(self._on, self._narrow, self.run)

    def claim_thread(self) -> None:
        if self._on.offload:
            self._on.offload.pool.pin_host()

    def rest(self) -> None:
        if self._on.offload:
            self._on.offload.pool.rest()

    def close(self) -> None:
        self._device.close()
        if hasattr(self, "_on") and self._on.offload:
            self._on.offload.close()

    def _goes_wide(self, rows: int) -> bool:
        """The two ways differ in their last bits, so under `deterministic` the choice follows from the rows alone."""
        if rows <= self._narrow.width:
            return False
        if not isinstance(self._plan.ops[0], Embed):  # a fragment's rows are in its buffers, and cannot be cut up
            return True
        if rows <= MAX_NARROW or self._deterministic:
            return rows > MAX_NARROW
        if not (self._on.slots and self._on.offload):
            return rows > 2 * MAX_NARROW
        return streaming_pays(rows, MAX_NARROW, self._on.slots.top_k / self._on.slots.experts, self._narrow.link_share)

    def _run_in_pieces(self, window: Window, meter: Meter) -> None:
        """Each piece leaves its logits and tokens at the start of their buffers, so they are gathered meanwhile."""
        on, sample = self._on, self._plan.sample
        logits, row_bytes = (on.storage[sample.logits], 4 * sample.logits.width) if sample else (0, 0)
        tokens = np.empty(len(window.outputs), np.int32)
        for start in range(0, len(window), self._narrow.width):
            rows = slice(start, start + self._narrow.width)
            first, stop = np.searchsorted(window.outputs, [rows.start, rows.stop]).tolist()
            by_row = {name: getattr(window, name)[rows] for name in ("tokens", "positions", "first_page")}
            piece = replace(
                window, **by_row, outputs=window.outputs[first:stop] - np.int32(start), draws=window.draws[first:stop]
            )
            self._narrow.run(piece, meter)
            if sample and stop > first:
                tokens[first:stop] = on.tokens[: stop - first]
                self._device.copy(on.storage.kept_logits + first * row_bytes, logits, (stop - first) * row_bytes)
        if sample and len(tokens):
            on.tokens[: len(tokens)] = tokens
            self._device.copy(logits, on.storage.kept_logits, len(tokens) * row_bytes)
