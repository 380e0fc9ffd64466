"""What the engine asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.backends.tower import TowerRunner
from hotset.experts.map import ExpertMap
from hotset.experts.trace import TraceWriter
from hotset.plan.batch import Batch
from hotset.plan.ops import PAGE_TOKENS, Buffer, CacheKind, Plan
from hotset.plan.outcome import Outcome
from hotset.plan.tower import TowerPlan

MAX_ADJUSTMENTS = 1 << 17  # the most that one batch holds

# A batch under way. It yields where it would wait for its device, with a function that says whether that wait is over.
Turns = Generator[Callable[[], bool], None, Outcome]


class StepAbandonedError(Exception):
    """The backend gave a step up, as `set_patience` allows. The step settled nothing, and can be run again."""


@dataclass(frozen=True)
class Capacity:
    """The largest batch that a backend is built for, and how many pages it has of each kind."""

    rows: int
    outputs: int
    pages: int
    sliding_pages: int = 0
    states: int = 0

    def pages_of(self, kind: CacheKind) -> int:
        return (self.pages, self.sliding_pages, self.states)[kind.value]

    def with_states(self, plan: Plan, sequences: int) -> "Capacity":
        """Adds the sliding pages and state pages that so many running sequences need.

        Each has its window, which may end inside a page at either end, and between them they have one batch's rows.
        Each reads one state page and writes another, and a lone one has a third for checkpoints.
        """
        sliding_pages = 0
        if plan.sliding_window:
            needed = sequences * (plan.sliding_window // PAGE_TOKENS + 3) + self.rows // PAGE_TOKENS
            sliding_pages = min(needed, sequences * self.pages)
        states = max(2 * sequences, 3) if plan.bytes_of(CacheKind.STATE) else 0
        return replace(self, sliding_pages=sliding_pages, states=states)

    def state_bytes(self, plan: Plan) -> int:
        """Adds up the sliding and state pages, which do not grow with the context."""
        return sum(self.pages_of(kind) * plan.bytes_of(kind) for kind in (CacheKind.SLIDING, CacheKind.STATE))


@dataclass(frozen=True)
class Drafts:
    """A chain of drafted tokens for each output, and how likely the MTP layer finds each."""

    tokens: NDArray[np.int32]  # [outputs, depth]
    probs: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Overlap:
    """How a step that decodes one row for each sequence is joined to the steps before and after it."""

    begun: bool  # it has the rows of the last step's `following`, so what was begun of that stands
    # The next batch, which the backend may begin as soon as it can. Its tokens will be those that this step draws, and
    # how it is sampled is not known yet. It may never be submitted.
    following: Batch | None = None
    ngrams: Callable[[list[int]], NDArray[np.float32]] | None = None  # gives that batch's, from its tokens


class Backend(ABC):
    """Runs one plan. One thread, the engine's own, builds it, runs it and closes it."""

    capacity: Capacity
    trace: TraceWriter | None = None  # is given each pass over the plan, while its buffers still hold it

    @abstractmethod
    def run(self, batch: Batch) -> Outcome: ...

    @abstractmethod
    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        """Copies a buffer's first rows as the last batch left them: the logits, for one."""

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Sets a buffer's first rows, to feed a fragment of a plan."""

    @abstractmethod
    def read_page(self, page: int, kind: CacheKind = CacheKind.FULL) -> NDArray[np.uint8]:
        """Copies one page (`Plan.bytes_of`), in a layout that only this backend knows."""

    @abstractmethod
    def write_page(self, page: int, data: NDArray[np.uint8], kind: CacheKind = CacheKind.FULL) -> None:
        """Puts back what `read_page` gave, in any page of that kind."""

    def read_pages(self, pages: Sequence[int], kind: CacheKind = CacheKind.FULL) -> list[NDArray[np.uint8]]:
        """Copies several pages, which a backend may do at once."""
        return [self.read_page(page, kind) for page in pages]

    def write_pages(self, pages: Sequence[int], copies: Sequence[NDArray[np.uint8]], kind: CacheKind) -> None:
        """Puts back several pages, which a backend may do at once."""
        for page, data in zip(pages, copies, strict=True):
            self.write_page(page, data, kind)

    def draft(self, batch: Batch, depth: int, least: float = 0.0) -> Drafts:
        """Runs `Plan.draft` on the batch, and then on each output's drafted token, up to `depth` times in all.

        A row pairs row `sources[r]` of the batch just run with the token that follows it, at that row's position.
        Every position must pass through here once it is settled, outputs or none, to fill the MTP layer's KV. Later
        passes take the positions after each output's, which need pages, and apply no logit adjustments or masks.
        The chains may end early once each has a probability below `least`.
        The logits of the batch before are lost.
        """
        chain = [self.draft_once(batch)]
        alive = chain[0].probs[:, 0] >= least
        while len(chain) < depth and alive.any():
            rows = batch.outputs
            params = batch.params.copy()
            params["position"] += 1
            params["adjustments"] = 0
            params["mask"] = -1
            batch = replace(
                batch,
                tokens=chain[-1].tokens[:, 0],
                positions=batch.positions[rows] + 1,
                first_page=batch.first_page[rows],
                outputs=np.arange(len(rows), dtype=np.int32),
                params=params,
                sources=rows,
                rope_offsets=batch.rope_offsets[rows] if len(batch.rope_offsets) else batch.rope_offsets,
                image_rows=batch.image_rows[:0],
                image_embeddings=batch.image_embeddings[:0],
            )
            chain.append(self.draft_once(batch))
            alive &= chain[-1].probs[:, 0] >= least
        return Drafts(np.hstack([one.tokens for one in chain]), np.hstack([one.probs for one in chain]))

    def draft_once(self, batch: Batch) -> Drafts:
        """Runs one pass of `draft`. A backend that can chain the passes by itself overrides that instead."""
        raise NotImplementedError(f"{type(self).__name__} runs no MTP layer")

    def submit(self, batch: Batch) -> None:
        """Starts a step, which `wait` finishes. The time between the two calls counts as `python`.

        A backend that computes on the calling thread starts nothing yet. One that can run ahead overrides both.
        """
        self._submitted = batch
        self._submitted_at = perf_counter()

    def can_overlap(self, rows: int) -> bool:
        """Says whether a step of so many rows may go to `submit_overlapped`."""
        return False

    def submit_overlapped(self, batch: Batch, overlap: Overlap) -> None:
        """Starts a step as `submit` does. Its logits, and any page, can still be read while the following one runs."""
        raise NotImplementedError(f"{type(self).__name__} runs one step at a time")

    def can_submit_ahead(self, rows: int) -> bool:
        """Says whether a step of so many generated rows may go to `submit_ahead`."""
        return False

    def submit_ahead(self, batch: Batch) -> None:
        """Starts a step that goes on without the calling thread, however long that takes to `wait`.

        Pages can be read meanwhile, and nothing else may be asked.
        """
        raise NotImplementedError(f"{type(self).__name__} computes on the calling thread")

    def wait(self) -> Outcome:
        """Finishes the step that was submitted, mostly without the GIL."""
        between = perf_counter() - self._submitted_at
        outcome = self.run(self._submitted)
        outcome.seconds["python"] = outcome.seconds.get("python", 0.0) + between
        return outcome

    def run_in_turns(self, batch: Batch) -> Turns:
        """Runs a prefill batch. Between two turns the thread and the pool are free, and `close` abandons the batch."""
        yield from ()
        return self.run(batch)

    def open_tower(self, plan: TowerPlan, patches: int) -> TowerRunner:
        """Loads a vision tower, for views of up to so many patches."""
        raise NotImplementedError(f"{type(self).__name__} runs no vision tower")

    def set_patience(self, seconds: float) -> None:  # noqa: B027
        """Lets the backend abandon any step whose rest looks like taking longer than this. For any thread."""

    def expert_map(self) -> ExpertMap | None:
        """Says where each expert lies, or None if it has nothing to show. For any thread, until `close`."""
        return None

    def record_routing(self, rows: int) -> None:
        if self.trace:
            self.trace.record(self.read, rows)

    def pin_memory(self) -> None:  # noqa: B027
        """Pins what it would like pinned. One that is given a pool waits for this, as others have yet to load."""

    def claim_thread(self) -> None:  # noqa: B027
        """Pins the calling thread to the host's core. Call it last: threads started later inherit that one CPU."""

    def rest(self) -> None:  # noqa: B027
        """Stops threads from spinning, as no batch is coming soon."""

    def close(self) -> None:  # noqa: B027
        """Releases threads and memory. Safe to call twice."""
