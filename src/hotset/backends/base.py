"""What the engine asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.experts.trace import TraceWriter
from hotset.plan.ops import PAGE_TOKENS, Buffer, Plan, Pool
from hotset.plan.window import Window

MAX_EDITS = 1 << 17  # the most that one window holds


class StepAbandonedError(Exception):
    """The backend gave a step up, as `set_patience` allows. The step settled nothing, and can be run again."""


@dataclass(frozen=True)
class Capacity:
    """The largest window that a backend is built for, and the sizes of its pools."""

    rows: int
    outputs: int
    pages: int
    sliding_pages: int = 0
    states: int = 0

    def pages_of(self, pool: Pool) -> int:
        return (self.pages, self.sliding_pages, self.states)[pool.value]

    def with_states(self, plan: Plan, sequences: int) -> "Capacity":
        """With the sliding pages and state slots that so many running sequences need.

        Each has its window, which may end inside a page at either end, and between them they have one window's rows.
        Each reads one slot and writes another, and a lone one has a third for checkpoints.
        """
        sliding = sequences * (plan.window // PAGE_TOKENS + 3) + self.rows // PAGE_TOKENS
        states = max(2 * sequences, 3) if plan.bytes_of(Pool.STATE) else 0
        return replace(self, sliding_pages=min(sliding, sequences * self.pages) if plan.window else 0, states=states)

    def state_bytes(self, plan: Plan) -> int:
        """Of those two pools, which do not grow with the context."""
        return sum(self.pages_of(pool) * plan.bytes_of(pool) for pool in (Pool.SLIDING, Pool.STATE))


@dataclass
class Outcome:
    """One window's tokens, and what they cost. A term or counter that does not apply is absent.

    seconds, each timed by itself and together the whole call:
        gpu_wait, disk_wait, expert_pool, cpu_dense, sampling, commit (cache upkeep), python
    counters:
        expert_uses, expert_hits   distinct experts that the layers chose, and those found in the nearest cache
        ram_uses, ram_hits         experts asked of the disk tier, and those found in its slots
        disk_bytes, disk_seconds   what it read, and for how long a read was under way
        disk_awaited               those of the bytes that arrived during `disk_wait`
        card_bytes                 expert weights that were on the card already; absent if all experts are
        pool_bytes                 expert weights read by the pool during `expert_pool`
        link_bytes, link_seconds   expert weights sent to the card, and how long the link was busy with them
    """

    tokens: NDArray[np.int32]  # [outputs]
    seconds: dict[str, float] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Drafts:
    """A chain of drafted tokens for each output, and how likely the MTP layer finds each."""

    tokens: NDArray[np.int32]  # [outputs, steps]
    chances: NDArray[np.float32]


class Backend(ABC):
    """Runs one plan. One thread, the engine's own, builds it, runs it and closes it."""

    capacity: Capacity
    trace: TraceWriter | None = None  # is given each pass over the plan, while its buffers still hold it

    @abstractmethod
    def run(self, window: Window) -> Outcome: ...

    @abstractmethod
    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        """A copy of a buffer's first rows as the last window left them: the logits, for one."""

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Set a buffer's first rows, to feed a fragment of a plan."""

    @abstractmethod
    def read_page(self, page: int, pool: Pool = Pool.FULL) -> NDArray[np.uint8]:
        """A copy of one page or state slot (`Plan.bytes_of`), in a layout that only this backend knows."""

    @abstractmethod
    def write_page(self, page: int, data: NDArray[np.uint8], pool: Pool = Pool.FULL) -> None:
        """Put back what `read_page` gave, in any page of that pool."""

    def read_pages(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        """`read_page` for several, which a backend may do at once."""
        return [self.read_page(page) for page in pages]

    def copy_page(self, source: int, target: int, pool: Pool = Pool.FULL) -> None:
        self.write_page(target, self.read_page(source, pool), pool)

    def draft(self, window: Window, steps: int, least: float = 0.0) -> Drafts:
        """Runs `Plan.draft` on the window, and then on each output's drafted token, up to `steps` times in all.

        A row pairs row `sources[r]` of the window just run with the token that follows it, at that row's position.
        Every position must pass through here once it is settled, outputs or none, to fill the MTP layer's KV. Later
        steps take the positions after each output's, which need pages, and apply no edits or masks. The chains may end
        early once each has a chance below `least`. The logits of the window before are lost.
        """
        chain = [self.draft_once(window)]
        alive = chain[0].chances[:, 0] >= least
        while len(chain) < steps and alive.any():
            rows, draws = window.outputs, window.draws.copy()
            draws["position"] += 1
            draws["edits"], draws["mask"] = 0, -1
            window = replace(
                window,
                tokens=chain[-1].tokens[:, 0],
                positions=window.positions[rows] + 1,
                first_page=window.first_page[rows],
                outputs=np.arange(len(rows), dtype=np.int32),
                draws=draws,
                sources=rows,
            )
            chain.append(self.draft_once(window))
            alive &= chain[-1].chances[:, 0] >= least
        return Drafts(np.hstack([step.tokens for step in chain]), np.hstack([step.chances for step in chain]))

    def draft_once(self, window: Window) -> Drafts:
        """One step of `draft`. A backend that can chain the steps by itself overrides that instead."""
        raise NotImplementedError(f"{type(self).__name__} runs no MTP layer")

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

    def set_patience(self, seconds: float) -> None:  # noqa: B027
        """Lets the backend abandon any step whose rest looks like taking longer than this. For any thread."""

    def record_routing(self, rows: int) -> None:
        if self.trace:
            self.trace.record(self.read, rows)

    def claim_thread(self) -> None:  # noqa: B027
        """Pin the calling thread to the host's core. Call it last: threads started later inherit that one CPU."""

    def rest(self) -> None:  # noqa: B027
        """No window is coming soon, so nothing should spin."""

    def close(self) -> None:  # noqa: B027
        """Release threads and memory. Safe to call twice."""
