"""The CPU backend's entry in the registry, with its memory plan."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hotset.backends.base import Backend, Capacity
from hotset.backends.cpu.backend import CpuBackend, scratch_bytes
from hotset.backends.cpu.expansion import added_bytes, expanding_pays
from hotset.backends.hardware import Gpu
from hotset.backends.memory import Limits, MemoryPlan, Options, choose_expert_ram, too_big
from hotset.backends.provider import DeviceChoice, Provider
from hotset.experts.disk import wave_bytes
from hotset.experts.host import Threads
from hotset.experts.saved import SavedHotSet
from hotset.host.errors import HotsetError
from hotset.host.isa import choose_isa
from hotset.host.memory import format_size
from hotset.plan.ops import PAGE_TOKENS, Plan
from hotset.weights.expanded import growth

LEAST_CONTEXT = 1024  # a default context is not cut below this
CPU_ROWS = 512
CPU_OUTPUTS = 32
CPU_SHARED_ROWS = 64  # a CPU's time grows with the rows, and decoding requests wait for all of them
CPU_FEWEST_ROWS = 8

ScratchBytes = Callable[[Plan, Capacity], int]


@dataclass(frozen=True)
class _Sizer:
    """What a model would take at any context."""

    plan: Plan
    options: Options
    available: int
    scratch_bytes: ScratchBytes
    expert_ram: int | None = None

    def sized(self, context: int) -> MemoryPlan:
        plan, parallel = self.plan, self.options.parallel
        rows = min(CPU_ROWS, max(context, parallel))
        outputs = min(rows, max(CPU_OUTPUTS, parallel))
        capacity = Capacity(rows, outputs, pages=-(-context // PAGE_TOKENS)).with_states(plan, parallel)
        ram = {
            "dense": sum(tensor.nbytes for tensor in plan.dense_tensors),
            "experts": plan.expert_bytes,
            "scratch": self.scratch_bytes(plan, capacity),
            "kv": capacity.pages * plan.page_bytes,
            "state": capacity.state_bytes(plan),
        }
        shared_rows = min(rows, CPU_SHARED_ROWS)
        fewest_rows = min(rows, CPU_FEWEST_ROWS)
        if self.expert_ram is not None:
            ram["experts"] = self.expert_ram
            ram["scratch"] += wave_bytes(plan, CPU_ROWS)
            fewest_rows = shared_rows
        limits = Limits(context, capacity, shared_rows, fewest_rows, outputs, parallel, self.options.max_queue)
        return MemoryPlan(limits, self.available, ram, expert_ram=self.expert_ram)

    def free_for_experts(self, context: int) -> int:
        memory = self.sized(context)
        return self.available - memory.ram_needed + memory.ram["experts"]


def plan_for_cpu(
    name: str, plan: Plan, model_context: int, options: Options, available: int, scratch_bytes: ScratchBytes
) -> MemoryPlan:
    """Plans RAM. By default the KV cache may grow into half of what the weights leave."""
    sizer = _Sizer(plan, options, available, scratch_bytes)
    set_aside = options.prefix_cache or 0
    least_context = min(options.ctx or model_context, LEAST_CONTEXT)
    free = sizer.free_for_experts(least_context)
    if options.ctx and (options.expert_ram or plan.expert_bytes > free):  # its KV comes before the disk tier's slots
        free = sizer.free_for_experts(options.ctx)
    wave_scratch = wave_bytes(plan, CPU_ROWS)
    expert_ram = choose_expert_ram(name, plan, options, free, wave_scratch=wave_scratch, set_aside=set_aside)
    sizer = replace(sizer, expert_ram=expert_ram)

    least_ram = sizer.sized(least_context).ram_needed
    if least_ram > available:
        raise too_big(name, least_ram, available)
    more_pages = max(available - least_ram - set_aside, 0) // 2 // max(plan.page_bytes, 1)  # a segment may have none
    context = options.ctx or min(model_context, least_context + more_pages * PAGE_TOKENS)
    memory = sizer.sized(context)
    if memory.ram_needed > available:
        raise HotsetError(
            f"{name}: with --ctx {context} it needs {format_size(memory.ram_needed)} of RAM, "
            f"{format_size(memory.ram['kv'])} of that for KV, and {format_size(available)} is free. "
            "Lower --ctx, or leave it out."
        )
    return _with_room_to_expand(plan, memory, set_aside)


def _with_room_to_expand(plan: Plan, memory: MemoryPlan, set_aside: int) -> MemoryPlan:
    """Sets aside RAM for expanded i-quants, if they take at most half of what the context leaves."""
    added = added_bytes(plan).total()
    if memory.expert_ram is not None or not 0 < added <= (memory.available - memory.ram_needed - set_aside) // 2:
        return memory
    dense = sum(map(growth, plan.dense_tensors))
    grown = {"dense": memory.ram["dense"] + dense, "experts": memory.ram["experts"] + added - dense}
    return replace(memory, ram=memory.ram | grown, may_expand=True)


class CpuProvider(Provider):
    def probe(self, index: int | None) -> None:
        return None

    def plan(self, name: str, plan: Plan, context: int, gpu: Gpu | None, options: Options, ram: int) -> MemoryPlan:
        return plan_for_cpu(name, plan, context, options, ram, scratch_bytes)

    def open(
        self, plan: Plan, device: DeviceChoice, options: Options, threads: Threads, saved: SavedHotSet | None
    ) -> Backend:
        memory = device.memory
        isa = choose_isa(device.isa)
        expand = memory.may_expand and expanding_pays(plan, threads, isa)
        return CpuBackend(
            plan, memory.limits.capacity, threads, isa, expert_ram=memory.expert_ram, saved=saved, expand=expand
        )


PROVIDER = CpuProvider()
