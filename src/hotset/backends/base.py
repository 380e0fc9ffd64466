"""What the engine asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.experts.trace import TraceWriter
from hotset.plan.batch import Batch
from hotset.plan.ops import PAGE_TOKENS, Buffer, CacheKind, Plan
from hotset.plan.outcome import Outcome

MAX_ADJUSTMENTS = 1 << 17  # the most that one batch holds


class StepAbandonedError(Exception):
    """The backend gave a step up, as `set_patience` allows. The step settled nothing, and can be run again."""


@dataclass(frozen=True)
class Capacity:
    """The largest batch that a backend is built for, and the sizes of its pools."""

    rows: int
    outputs: int
    pages: int
    sliding_pages: int = 0
    states: int = 0

    def pages_of(self, pool: CacheKind) -> int:
        return (self.pages, self.sliding_pages, self.states)[pool.value]

    def with_states(self, plan: Plan, sequences: int) -> "Capacity":
        """With the sliding pages and state slots that so many running sequences need.

        Each has its batch, which may end inside a page at either end, and between them they have one batch's rows.
        Each reads one slot and writes another, and a lone one has a third for checkpoints.
        """
        sliding = sequences * (plan.sliding_window // PAGE_TOKENS + 3) + self.rows // PAGE_TOKENS
        states = max(2 * sequences, 3) if plan.bytes_of(CacheKind.STATE) else 0
        return replace(
            self, sliding_pages=min(sliding, sequences * self.pages) if plan.sliding_window else 0, states=states
        )

    def state_bytes(self, plan: Plan) -> int:
        """Of those two pools, which do not grow with the context."""
        return sum(self.pages_of(pool) * plan.bytes_of(pool) for pool in (CacheKind.SLIDING, CacheKind.STATE))


@dataclass(frozen=True)
class Drafts:
    """A chain of drafted tokens for each output, and how likely the MTP layer finds each."""

    tokens: NDArray[np.int32]  # [outputs, steps]
    probs: NDArray[np.float32]


class Backend(ABC):
    """Runs one plan. One thread, the engine's own, builds it, runs it and closes it."""

    capacity: Capacity
    trace: TraceWriter | None = None  # is given each pass over the plan, while its buffers still hold it

    @abstractmethod
    def run(self, batch: Batch) -> Outcome: ...

    @abstractmethod
    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        """A copy of a buffer's first rows as the last batch left them: the logits, for one."""

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Set a buffer's first rows, to feed a fragment of a plan."""

    @abstractmethod
    def read_page(self, page: int, pool: CacheKind = CacheKind.FULL) -> NDArray[np.uint8]:
        """A copy of one page or state slot (`Plan.bytes_of`), in a layout that only this backend knows."""

    @abstractmethod
    def write_page(self, page: int, data: NDArray[np.uint8], pool: CacheKind = CacheKind.FULL) -> None:
        """Put back what `read_page` gave, in any page of that pool."""

    def read_pages(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        """`read_page` for several, which a backend may do at once."""
        return [self.read_page(page) for page in pages]

    def copy_page(self, source: int, target: int, pool: CacheKind = CacheKind.FULL) -> None:
        self.write_page(target, self.read_page(source, pool), pool)

    def draft(self, batch: Batch, steps: int, least: float = 0.0) -> Drafts:
        """Runs `Plan.draft` on the batch, and then on each output's drafted token, up to `steps` times in all.

        A row pairs row `sources[r]` of the batch just run with the token that follows it, at that row's position.
        Every position must pass through here once it is settled, outputs or none, to fill the MTP layer's KV. Later
        steps take the positions after each output's, which need pages, and apply no edits or masks. The chains may end
        early once each has a chance below `least`. The logits of the batch before are lost.
        """
        chain = [self.draft_once(batch)]
        alive = chain[0].probs[:, 0] >= least
        while len(chain) < steps and alive.any():
            rows, params = batch.outputs, batch.params.copy()
            params["position"] += 1
            params["adjustments"], params["mask"] = 0, -1
            batch = replace(
                batch,
                tokens=chain[-1].tokens[:, 0],
                positions=batch.positions[rows] + 1,
                first_page=batch.first_page[rows],
                outputs=np.arange(len(rows), dtype=np.int32),
                params=params,
                sources=rows,
            )
            chain.append(self.draft_once(batch))
            alive &= chain[-1].probs[:, 0] >= least
        return Drafts(np.hstack([step.tokens for step in chain]), np.hstack([step.probs for step in chain]))

    def draft_once(self, batch: Batch) -> Drafts:
        """One step of `draft`. A backend that can chain the steps by itself overrides that instead."""
        raise NotImplementedError(f"{type(self).__name__} runs no MTP layer")

    def submit(self, batch: Batch) -> None:
        """Starts a step, which `wait` finishes. The time between the two calls counts as `python`.

        A backend that computes on the calling thread starts nothing yet. One that can run ahead overrides both.
        """
        self._submitted = batch
        self._submitted_at = perf_counter()

    def wait(self) -> Outcome:
        """Finishes the step that was submitted, mostly without the GIL."""
        between = perf_counter() - self._submitted_at
        outcome = self.run(self._submitted)
        outcome.seconds["python"] = outcome.seconds.get("python", 0.0) + between
        return outcome

    def set_patience(self, seconds: float) -> None:  # noqa: B027
        """Lets the backend abandon any step whose rest looks like taking longer than this. For any thread."""

    def record_routing(self, rows: int) -> None:
        if self.trace:
            self.trace.record(self.read, rows)

    def claim_thread(self) -> None:  # noqa: B027
        """Pin the calling thread to the host's core. Call it last: threads started later inherit that one CPU."""

    def rest(self) -> None:  # noqa: B027
        """No batch is coming soon, so nothing should spin."""

    def close(self) -> None:  # noqa: B027
        """Release threads and memory. Safe to call twice."""
