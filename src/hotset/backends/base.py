"""What the engine asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.plan.ops import Buffer
from hotset.plan.window import Window

MAX_EDITS = 1 << 17  # the most that one window holds


@dataclass(frozen=True)
class Capacity:
    """The largest window that a backend is built for, and the size of its KV pool."""

    rows: int
    outputs: int
    pages: int


@dataclass
class Outcome:
    """One window's tokens, and what they cost. A term or counter that does not apply is absent.

    seconds, each timed by itself and together the whole call:
        gpu_wait, expert_pool, cpu_dense, sampling, commit (cache upkeep), python
    counters:
        expert_uses, expert_hits   distinct experts that the layers chose, and those found on the card
        pool_bytes                 expert weights read by the pool during `expert_pool`
        link_bytes, link_seconds   expert weights sent to the card, and how long the link was busy with them
    """

    tokens: NDArray[np.int32]  # [outputs]
    seconds: dict[str, float] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)


class Backend(ABC):
    """Runs one plan. One thread, the engine's own, builds it, runs it and closes it."""

    capacity: Capacity

    @abstractmethod
    def run(self, window: Window) -> Outcome: ...

    @abstractmethod
    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        """A copy of a buffer's first rows as the last window left them: the logits, for one."""

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Set a buffer's first rows, to feed a fragment of a plan."""

    @abstractmethod
    def read_page(self, page: int) -> NDArray[np.uint8]:
        """One KV page of every layer (`Plan.page_bytes`), in a layout that only this backend knows."""

    @abstractmethod
    def write_page(self, page: int, data: NDArray[np.uint8]) -> None:
        """Put back what `read_page` gave, in any page."""

    def run_with(self, window: Window, chore: Callable[[], None]) -> Outcome:
        """`run`, with `chore` called once, just before the backend lets go of the GIL for the length of the window.

        Threads that the chore wakes then have the whole window to finish in. Its time counts as `python`.
        """
        began = perf_counter()
        chore()
        spent = perf_counter() - began
        outcome = self.run(window)
        outcome.seconds["python"] = outcome.seconds.get("python", 0.0) + spent
        return outcome

    def claim_thread(self) -> None:  # noqa: B027
        """Pin the calling thread to the host's core. Call it last: threads started later inherit that one CPU."""

    def rest(self) -> None:  # noqa: B027
        """No window is coming soon, so nothing should spin."""

    def close(self) -> None:  # noqa: B027
        """Release threads and memory. Safe to call twice."""
