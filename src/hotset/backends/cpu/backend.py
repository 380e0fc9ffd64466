"""The CPU backend: a batch is one native call, with the GIL released."""

import math
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.backends.base import Backend, Capacity, Drafts, StepAbandonedError
from hotset.backends.cpu.program import Program, buffer_shape
from hotset.experts.host import HostExperts
from hotset.experts.saved import SavedHotSet
from hotset.host.errors import HotsetError
from hotset.host.isa import choose_isa
from hotset.host.placement import Placement
from hotset.plan.batch import Batch
from hotset.plan.ops import Buffer, CacheKind, Linear, Plan
from hotset.plan.outcome import Outcome

_ACTIVATION_BYTES = 7  # a value, if it is held as a float and in both sizes of int8 block
_ATTENTION_BYTES = 32 << 20  # the most that a long context's partial results take


def scratch_bytes(plan: Plan, capacity: Capacity) -> int:
    """A bound on the RAM that the backend takes besides weights and KV."""
    buffers = sum(4 * math.prod(buffer_shape(buffer, capacity)) for buffer in plan.buffers)
    projects = [op for op in plan.all_ops if isinstance(op, Linear)]
    columns = max((op.hc_copies * op.weights[0].shape[1] for op in projects), default=0)
    experts = 0
    for op in plan.expert_layers:
        width, hidden = op.experts[0].gate.shape
        rows = min(capacity.rows, _native.Experts.SLAB_USES // op.ids.width + 1)
        use = 4 * max(width, hidden) + _ACTIVATION_BYTES * width
        experts = max(experts, rows * (_ACTIVATION_BYTES * hidden + op.ids.width * use))
    return buffers + _ACTIVATION_BYTES * capacity.rows * columns + experts + _ATTENTION_BYTES


def _arguments(batch: Batch, *, draft: bool) -> tuple[Any, ...]:
    """In the order that the runner takes them, with records as bytes."""
    params, adjustments, runs = (
        np.ascontiguousarray(part).view(np.uint8) for part in (batch.params, batch.adjustments, batch.runs)
    )
    rows = batch.tokens, batch.positions, batch.first_page, batch.pages, batch.outputs
    return *rows, params, adjustments, batch.masks, batch.sliding_pages, runs, batch.ngrams, batch.sources, draft


class CpuBackend(Backend):
    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        placement: Placement,
        isa: str | None = None,
        *,
        expert_ram: int | None = None,
        saved: SavedHotSet | None = None,
    ) -> None:
        """With `expert_ram`, experts are read from disk as they are needed, and `saved` says which to start with."""
        self._saved = saved
        self.capacity = capacity
        self.isa = choose_isa(isa)
        self._sample, self._draft_sample = plan.sample, plan.draft_sample
        self._host = HostExperts(plan, placement, self.isa, expert_ram)
        try:
            self._loaded: Program | None = Program(plan, capacity, self._host, self.isa)
            self._host.interleave()
            if self._host.disk and saved and (probs := saved.load()) is not None:
                self._host.disk.warm(probs)
        except BaseException:
            self._host.close()
            raise

    def run(self, batch: Batch) -> Outcome:
        start = perf_counter()
        arguments = _arguments(batch, draft=False)
        called = perf_counter()
        experts, dense, sampling, pool_bytes = self._call(arguments)
        returned = perf_counter()
        self.record_routing(len(batch))
        tokens = self.read(self._sample.tokens, len(batch.outputs))[:, 0] if self._sample else np.empty(0, np.int32)
        seconds = {"cpu_dense": dense, "sampling": sampling} | ({"expert_pool": experts} if experts else {})
        seconds["python"] = called - start + perf_counter() - returned
        outcome = Outcome(tokens, seconds, {"pool_bytes": pool_bytes} if experts else {})
        if disk := self._host.disk:
            began = perf_counter()
            disk.learn(len(batch))
            outcome = disk.take_cost().added_to(outcome)
            counters = outcome.counters  # RAM is the only cache of experts here
            counters |= {"expert_uses": counters["ram_uses"], "expert_hits": counters["ram_hits"]}
            outcome.seconds["commit"] = perf_counter() - began
        return outcome

    def draft_once(self, batch: Batch) -> Drafts:
        sample, outputs = self._draft_sample, len(batch.outputs)
        if sample is None or sample.probs is None:
            return super().draft_once(batch)
        self._call(_arguments(batch, draft=True))
        if disk := self._host.disk:
            disk.carry_over()
        return Drafts(self.read(sample.tokens, outputs), self.read(sample.probs, outputs))

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        return self._program.arrays[buffer][:rows].copy()

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._program.arrays[buffer][: len(values)] = values

    def read_page(self, page: int, pool: CacheKind = CacheKind.FULL) -> NDArray[np.uint8]:
        return np.array(self._program.caches[pool][page])

    def write_page(self, page: int, data: NDArray[np.uint8], pool: CacheKind = CacheKind.FULL) -> None:
        self._program.caches[pool][page] = data

    def set_patience(self, seconds: float) -> None:
        self._program.runner.set_patience(seconds)

    def claim_thread(self) -> None:
        self._host.pin_host()

    def rest(self) -> None:
        self._host.rest()

    def close(self) -> None:
        if self._loaded and self._host.disk and self._saved:
            self._saved.save(self._host.disk.hot_set.probs())
        self._loaded = None
        self._host.close()

    def _call(self, arguments: tuple[Any, ...]) -> tuple[float, float, float, int]:
        try:
            cost = self._program.runner.run(*arguments)
        except ValueError as error:
            raise HotsetError(f"The CPU backend refused a batch: {error}.") from error
        if cost is None:
            if disk := self._host.disk:
                disk.carry_over()
            raise StepAbandonedError
        return cost

    @property
    def _program(self) -> Program:
        if self._loaded is None:
            raise HotsetError("The CPU backend is closed. Open the model again.")
        return self._loaded
