"""The memory plan: the context, the windows, and what goes where. Pure: it is told what is free."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hotset.backends.base import Capacity
from hotset.engine.config import Config
from hotset.engine.kv.pages import pages_for
from hotset.engine.kv.states import checkpoint_bytes
from hotset.engine.loading.tiers import choose_expert_ram
from hotset.experts.disk import wave_bytes
from hotset.host.errors import HotsetError
from hotset.host.memory import format_size
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.ops import PAGE_TOKENS, Plan

if TYPE_CHECKING:
    from hotset.backends.gpu.layout import GpuLayout

RESERVE = 192 << 20  # RAM for the tokenizer and the rest of the process
LEAST_CONTEXT = 1024  # a default context is not cut below this
MOST_SAVED = 16 << 30  # the default store of evicted pages, at its largest
FIRST_CHECKPOINTS = 4  # these get room in the store before any page does
USUAL_CHECKPOINTS, MOST_CHECKPOINTS = 64, 256

CPU_ROWS = 512
CPU_OUTPUTS = 32
CPU_SHARED_ROWS = 64  # a CPU's time grows with the rows, and decoding requests wait for all of them
CPU_FEWEST_ROWS = 8
GPU_FEWEST_ROWS = 256


@dataclass(frozen=True)
class Limits:
    """What the engine keeps to."""

    context: int
    capacity: Capacity  # its pages hold a whole context
    shared_rows: int  # the widest batch while any request is decoding
    fewest_rows: int  # a prompt's chunk is not cut below this to save time, as a step's fixed cost would dominate
    verify_rows: int  # the widest that drafts may make a batch
    parallel: int
    queue: int
    saved_pages: int = 0
    checkpoints: int = 0
    separate_phases: bool = False  # no step may hold both a prompt's tokens and generated ones


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    available: int  # RAM
    ram: dict[str, int]  # each part's most bytes
    gpu: "GpuLayout | None" = None
    expert_ram: int | None = None  # of the disk tier's slots; None if no expert stays on disk


def plan_for_cpu(
    name: str,
    plan: Plan,
    model_context: int,
    config: Config,
    available: int,
    scratch_bytes: Callable[[Plan, Capacity], int],
) -> MemoryPlan:
    """By default KV may grow into half of the RAM that the weights leave."""
    dense = sum(tensor.nbytes for tensor in plan.dense_tensors)

    def at(context: int) -> tuple[Capacity, dict[str, int]]:
        rows = min(CPU_ROWS, max(context, config.parallel))
        capacity = Capacity(rows, min(rows, max(CPU_OUTPUTS, config.parallel)), pages_for(context))
        capacity = capacity.with_states(plan, config.parallel)
        ram = {"dense": dense, "experts": plan.expert_bytes, "scratch": scratch_bytes(plan, capacity)}
        return capacity, ram | {"kv": capacity.pages * plan.page_bytes, "state": capacity.state_bytes(plan)}

    least = min(config.ctx or model_context, LEAST_CONTEXT)
    capacity, ram = at(least)
    waves, room = wave_bytes(plan, CPU_ROWS), available - RESERVE - sum(ram.values()) + plan.expert_bytes
    if config.ctx and (config.expert_ram or plan.expert_bytes > room):  # its KV comes before the disk tier's slots
        room = available - RESERVE - sum(at(config.ctx)[1].values()) + plan.expert_bytes
    expert_ram = choose_expert_ram(name, plan, config, room, waves)

    def tiered(ram: dict[str, int]) -> dict[str, int]:
        return ram if expert_ram is None else ram | {"experts": expert_ram, "scratch": ram["scratch"] + waves}

    needed = sum(tiered(ram).values()) + RESERVE
    if needed > available:
        raise too_big(name, needed, available)
    roomy = least + max(available - needed - (config.prefix_cache or 0), 0) // 2 // plan.page_bytes * PAGE_TOKENS
    context = config.ctx or min(model_context, roomy)
    capacity, ram = at(context)
    ram = tiered(ram)
    if (needed := sum(ram.values()) + RESERVE) > available:
        raise HotsetError(
            f"{name}: with --ctx {context} it needs {format_size(needed)} of RAM, {format_size(ram['kv'])} of that for "
            f"KV, and {format_size(available)} is free. Lower --ctx, or leave it out."
        )
    shared_rows = min(capacity.rows, CPU_SHARED_ROWS)
    fewest_rows = min(capacity.rows, CPU_FEWEST_ROWS) if expert_ram is None else shared_rows
    limits = Limits(context, capacity, shared_rows, fewest_rows, capacity.outputs, config.parallel, config.max_queue)
    return with_store(name, plan, config, MemoryPlan(limits, available, ram, expert_ram=expert_ram))


def plan_for_gpu(name: str, plan: Plan, layout: "GpuLayout", config: Config, available: int) -> MemoryPlan:
    ram, expert_ram = {"weights": layout.host_bytes}, None
    if layout.host_expert_bytes:
        from hotset.backends.gpu.sizes import POOL_ROWS

        others, waves = layout.host_bytes - layout.host_expert_bytes, wave_bytes(plan, POOL_ROWS)
        if (expert_ram := choose_expert_ram(name, plan, config, available - RESERVE - others, waves)) is not None:
            ram = {"weights": others, "experts": expert_ram, "scratch": waves}
    if (needed := sum(ram.values()) + RESERVE) > available:
        raise too_big(name, needed, available)
    capacity = layout.capacity
    narrow = min(MAX_DECODE_ROWS, capacity.outputs, capacity.rows)
    parallel = min(config.parallel, narrow)
    queue = config.max_queue + config.parallel - parallel
    # Absent experts cross the link for each chunk, whatever its size.
    fewest_rows = capacity.rows if layout.host_expert_bytes else min(capacity.rows, GPU_FEWEST_ROWS)
    limits = Limits(layout.context, capacity, capacity.rows, fewest_rows, narrow, parallel, queue)
    limits = replace(limits, separate_phases=layout.deterministic)
    return with_store(name, plan, config, MemoryPlan(limits, available, ram, layout, expert_ram))


def replan_expert_ram(name: str, plan: Plan, config: Config, memory: MemoryPlan) -> int | None:
    """Choose `expert_ram` from what the plan left over, once a GPU that was to hold all experts proves too small."""
    from hotset.backends.gpu.sizes import POOL_ROWS

    planned = RESERVE + sum(memory.ram.values())  # with the prefix cache
    waves = wave_bytes(plan, POOL_ROWS)
    expert_ram = choose_expert_ram(name, plan, replace(config, prefix_cache=None), memory.available - planned, waves)
    if expert_ram is not None and (needed := planned + expert_ram + waves) > memory.available:
        raise too_big(name, needed, memory.available)
    return expert_ram


def with_store(name: str, plan: Plan, config: Config, memory: MemoryPlan) -> MemoryPlan:
    """Adds the store of checkpoints and evicted pages, which have half of it each if the model needs both.

    By default it takes up to a third of the RAM left, or three pools' worth.
    """
    left = memory.available - RESERVE - sum(memory.ram.values())
    size, each = config.prefix_cache, checkpoint_bytes(plan)
    if size is None:
        ample = 3 * memory.limits.capacity.pages * plan.page_bytes + USUAL_CHECKPOINTS * each
        size = min(left // 3, MOST_SAVED, ample)
    elif size > left:
        raise HotsetError(
            f"--prefix-cache {format_size(size)} is more than the {format_size(left)} of RAM that {name} leaves free. "
            "Lower it, or leave it out."
        )
    checkpoints = min(size // each, max(size // 2 // each, FIRST_CHECKPOINTS), MOST_CHECKPOINTS) if each else 0
    pages = (size - checkpoints * each) // plan.page_bytes
    ram = memory.ram | {"prefix_cache": pages * plan.page_bytes + checkpoints * each}
    return replace(memory, limits=replace(memory.limits, saved_pages=pages, checkpoints=checkpoints), ram=ram)


def too_big(name: str, needed: int, available: int) -> HotsetError:
    return HotsetError(
        f"{name}: the model is too big for this machine's memory. It needs {format_size(needed)} of RAM, and "
        f"{format_size(available)} is free. Use a smaller quantisation or model, or close other programs."
    )
