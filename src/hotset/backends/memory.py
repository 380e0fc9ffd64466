"""The memory plan's types, and the part of it that all backends share: how much RAM the experts get.

Pure: it is told what is free.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from hotset.backends.base import Capacity
from hotset.experts.disk import ram_classes
from hotset.host.errors import HotsetError
from hotset.host.memory import format_size
from hotset.host.wsl import ram_advice
from hotset.plan.ops import Plan

if TYPE_CHECKING:
    from hotset.backends.gpu.layout import GpuLayout

RESERVE = 192 << 20  # RAM for the tokenizer and the rest of the process


class Options(Protocol):
    """The settings that backends read. engine/config.py declares them."""

    @property
    def ctx(self) -> int | None: ...
    @property
    def vram(self) -> int | None: ...
    @property
    def expert_cache(self) -> int | None: ...
    @property
    def expert_ram(self) -> int | None: ...
    @property
    def prefix_cache(self) -> int | None: ...
    @property
    def pcie_frac(self) -> float | None: ...
    @property
    def transport(self) -> str: ...
    @property
    def deterministic(self) -> bool: ...
    @property
    def parallel(self) -> int: ...
    @property
    def max_queue(self) -> int: ...


@dataclass(frozen=True)
class Limits:
    """What the engine keeps to."""

    context: int
    capacity: Capacity  # its pages hold a whole context
    shared_rows: int  # the largest batch while any request is decoding
    fewest_rows: int  # a prompt's chunk is not cut below this to save time, as a step's fixed cost would dominate
    verify_rows: int  # the largest that drafts may make a batch
    parallel: int
    queue: int
    saved_pages: int = 0
    checkpoints: int = 0
    separate_phases: bool = False  # no step may hold both a prompt's tokens and generated ones
    long_rows: int = 0  # a chunk that nobody waits for may have this many, if that is more than the capacity's

    def within(self, rows: int) -> "Limits":
        """The same with no batch over so many rows, for a backend that found less memory than was planned."""
        return replace(
            self,
            capacity=replace(self.capacity, rows=min(self.capacity.rows, rows)),
            shared_rows=min(self.shared_rows, rows),
            fewest_rows=min(self.fewest_rows, rows),
            long_rows=min(self.long_rows, rows),
        )


@dataclass(frozen=True)
class MemoryPlan:
    """What goes where."""

    limits: Limits
    available: int  # RAM
    ram: dict[str, int]  # each part's most bytes
    gpu: "GpuLayout | None" = None
    expert_ram: int | None = None  # of the disk tier's slots; None if no expert stays on disk
    may_expand: bool = False  # `ram` has room for i-quants in the CPU's expanded layout

    @property
    def ram_needed(self) -> int:
        return RESERVE + sum(self.ram.values())


def too_big(name: str, needed: int, available: int) -> HotsetError:
    message = (
        f"{name}: the model is too big for this machine's memory. It needs {format_size(needed)} of RAM, and "
        f"{format_size(available)} is free. Use a smaller quantisation or model, or close other programs."
    )
    return HotsetError(f"{message} {ram_advice()}".rstrip())


def choose_expert_ram(
    name: str, plan: Plan, options: Options, free: int, *, wave_scratch: int, set_aside: int
) -> int | None:
    """Gives the bytes of the disk tier's slots, or None if all experts are to be in RAM.

    `free` is what the rest of the model leaves, `wave_scratch` what the tier would add, and `set_aside` what the prefix
    cache has yet to take. By default the slots leave some over for the system, and more if the context is still to
    grow. If there is no room, they are the fewest.
    """
    asked = options.expert_ram
    if not plan.expert_layers or plan.expert_bytes <= (free if asked is None else min(free, asked)):
        return None
    free -= wave_scratch
    if asked is None:
        spare = free - set_aside
        return _slots_bytes(plan, spare - spare // (16 if options.ctx else 8))
    least = _slots_bytes(plan, 0)
    if asked < least:
        raise HotsetError(
            f"--expert-ram {format_size(asked)} is too little for {name}, which needs a slot for each size of expert: "
            f"{least} bytes. Pass --expert-ram {least >> 10}K or more."
        )
    if least <= free < asked:
        raise too_much_expert_ram(name, asked, free)
    return _slots_bytes(plan, asked)


def too_much_expert_ram(name: str, asked: int, free: int) -> HotsetError:
    return HotsetError(
        f"--expert-ram {format_size(asked)} is more than the {format_size(free)} of RAM that the rest of "
        f"{name} leaves free. Lower it, or leave it out."
    )


def describe_tier(plan: Plan, options: Options, expert_ram: int) -> str:
    cause = "The experts do not fit in the free memory. " if options.expert_ram is None else ""
    return (
        f"{cause}Keeping {format_size(expert_ram)} of {format_size(plan.expert_bytes)} of experts in RAM "
        "(--expert-ram), and reading the rest from disk."
    )


def _slots_bytes(plan: Plan, budget: int) -> int:
    return sum(len(size_class.slots) * size_class.slot_bytes for size_class in ram_classes(plan, budget))
