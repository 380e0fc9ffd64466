"""What one pass of a plan gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass
class Outcome:
    """One batch's tokens, and what they cost. A term or counter that does not apply is absent.

    seconds, each timed by itself and together the whole call:
        gpu_wait, disk_wait, expert_pool, cpu_dense, sampling, commit (cache upkeep), python
    counters:
        expert_uses, expert_hits   distinct experts that the layers chose, and those found in the nearest cache
        ram_uses, ram_hits         experts asked of the disk tier, and those found in its slots
        disk_bytes, disk_seconds   what it read, and for how long a read was under way
        disk_awaited               those of the bytes that arrived during `disk_wait`
        card_bytes                 expert weights that were on the GPU already; absent if all experts are
        pool_bytes                 expert weights read by the pool during `expert_pool`
        link_bytes, link_seconds   expert weights sent to the GPU, and how long PCIe was busy with them
        guesses, guesses_used      absent experts guessed before their layer's attention, and those then chosen
        link_wasted                those of `link_bytes` that were guessed, and not used
    """

    tokens: NDArray[np.int32]  # [outputs]
    seconds: dict[str, float] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)
    # It ran beside the engine's own work. So `seconds` cover all the time since the step before ended, and `python` is
    # the time for which the GPU had nothing to do.
    overlapped: bool = False


def add_into(totals: dict[str, float], amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        totals[name] = totals.get(name, 0) + amount
