"""Sizes the prefix cache's store in RAM, which holds state checkpoints and evicted KV pages."""

from dataclasses import replace

from hotset.backends.memory import MemoryPlan
from hotset.engine.config import Config
from hotset.engine.kv.states import checkpoint_bytes
from hotset.host.errors import HotsetError
from hotset.host.memory import format_size
from hotset.plan.ops import Plan

MOST_SAVED = 16 << 30  # the default store, at its largest
FIRST_CHECKPOINTS = 4  # these get room in the store before any page does
USUAL_CHECKPOINTS = 64
MOST_CHECKPOINTS = 256


def with_store(name: str, plan: Plan, config: Config, memory: MemoryPlan) -> MemoryPlan:
    """Adds the store to a memory plan. Checkpoints and pages have half of it each, if the model needs both.

    By default it takes up to a third of the RAM that is left, or three KV caches' worth.
    """
    left = memory.available - memory.ram_needed
    size = config.prefix_cache
    checkpoint_size = checkpoint_bytes(plan)
    if size is None:
        ample = 3 * memory.limits.capacity.pages * plan.page_bytes + USUAL_CHECKPOINTS * checkpoint_size
        size = min(left // 3, MOST_SAVED, ample)
    elif size > left:
        raise HotsetError(
            f"--prefix-cache {format_size(size)} is more than the {format_size(left)} of RAM that {name} leaves free. "
            "Lower it, or leave it out."
        )
    fitting = size // checkpoint_size if checkpoint_size else 0
    checkpoints = min(fitting, max(fitting // 2, FIRST_CHECKPOINTS), MOST_CHECKPOINTS)
    pages = (size - checkpoints * checkpoint_size) // plan.page_bytes
    ram = memory.ram | {"prefix_cache": pages * plan.page_bytes + checkpoints * checkpoint_size}
    return replace(memory, limits=replace(memory.limits, saved_pages=pages, checkpoints=checkpoints), ram=ram)
