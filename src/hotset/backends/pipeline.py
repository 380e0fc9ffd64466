"""Runs a plan's segments in turn, each on a backend of its own, so that the engine sees one backend.

Page numbers are global. Every segment has every page, and holds its own layers' part of it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, replace
from itertools import accumulate, chain
from time import perf_counter, sleep
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.backends.base import Backend, Capacity, Drafts, Overlap, StepAbandonedError, Turns
from hotset.backends.pipelining import Cutter
from hotset.backends.tower import Preceded, TowerRunner
from hotset.experts.host import start_pool
from hotset.experts.map import ExpertMap
from hotset.host.errors import HotsetError
from hotset.host.placement import Placement
from hotset.plan.batch import Batch
from hotset.plan.ops import Buffer, CacheKind, Plan
from hotset.plan.outcome import Outcome, add_into
from hotset.plan.segments import Segment, read_before_written
from hotset.plan.tower import TowerPlan

Crossing = dict[Buffer, NDArray[Any]]  # what the segments so far have left of one batch

_POLL_SECONDS = 5e-5  # for which the host sleeps, when every stage of a pipelined prefill waits for its device


def shared_capacity(capacities: Sequence[Capacity]) -> Capacity:
    """Gives the most that all segments can take. One with no pages of a kind has no layer that needs them."""
    return Capacity(*(min(filter(None, counts), default=0) for counts in zip(*map(astuple, capacities), strict=True)))


class PipelineBackend(Backend):
    """Owns one backend for each segment, and the one pool that serves them all.

    `open_segment` is given each segment's index, and that pool. If `pipelined`, a large prefill batch is cut into
    micro-batches, and the host takes turns between the segments, each of which works on a different one.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        placement: Placement,
        open_segment: Callable[[int, _native.Pool], Backend],
        *,
        pipelined: bool = False,
    ) -> None:
        self._segments = list(segments)
        self._cutter = Cutter([segment.plan for segment in segments])
        self._pipelined = pipelined
        self._micro_batches: list[Batch] = []  # of the step in hand
        self._patience = math.inf
        self.backends: list[Backend] = []
        self._overlap: Overlap | None = None  # of the step in hand
        self._ahead = False  # whether the first segment is running a batch that has not been waited for
        with ExitStack() as stack:  # so that all are closed, even if one fails
            self._pool = start_pool(placement)
            stack.callback(self._pool.close)
            for index in range(len(segments)):
                self.backends.append(open_segment(index, self._pool))
                stack.callback(self.backends[-1].close)
            for backend in self.backends:
                backend.pin_memory()
            self._closers = stack.pop_all()
        self.capacity = shared_capacity([backend.capacity for backend in self.backends])
        self._holders: dict[Buffer, list[Backend]] = {}  # the backends that have a buffer, in order
        for segment, backend in zip(segments, self.backends, strict=True):
            for buffer in segment.plan.buffers:
                self._holders.setdefault(buffer, []).append(backend)
        self._page_parts = {kind: self._find_page_parts(kind) for kind in CacheKind}

    def run(self, batch: Batch) -> Outcome:
        self.submit(batch)
        return self.wait()

    def submit(self, batch: Batch) -> None:
        self._drop_ahead()
        self._submitted = batch
        self._overlap = None
        self._micro_batches = self._cutter.cut(batch) if self._pipelined and not self.trace else []
        if len(self._micro_batches) < 2:
            self.backends[0].submit(_narrowed(batch, self._segments[0].plan))

    def can_overlap(self, rows: int) -> bool:
        """The first segment can begin the next step, once the last has drawn its tokens, unless drafts come between."""
        return not (self.trace or self._segments[-1].plan.draft) and self.backends[0].can_submit_ahead(rows)

    def submit_overlapped(self, batch: Batch, overlap: Overlap) -> None:
        if not (overlap.begun and self._ahead):
            self.submit(batch)
        self._submitted = batch
        self._overlap = overlap

    def wait(self) -> Outcome:
        """Finishes the first segment and runs the rest. The outcome has the last one's tokens, and the costs of all."""
        if len(self._micro_batches) > 1:
            micro_batches, self._micro_batches = self._micro_batches, []
            return self._run_pipelined(micro_batches)
        batch = self._submitted
        overlapped = self._ahead
        self._ahead = False
        crossing: Crossing = {}
        outcomes = []
        copy_seconds = 0.0
        for index, (segment, backend) in enumerate(zip(self._segments, self.backends, strict=True)):
            if index:
                began = perf_counter()
                for buffer in segment.inputs:
                    backend.write(buffer, crossing[buffer])
                own_batch = _narrowed(batch, segment.plan)
                copy_seconds += perf_counter() - began
                backend.submit(own_batch)
            outcomes.append(backend.wait())
            began = perf_counter()
            self._cutter.observe(index, len(batch), outcomes[-1])
            for buffer in segment.outputs:
                crossing[buffer] = backend.read(buffer, len(batch))
            copy_seconds += perf_counter() - began

        began = perf_counter()
        self.record_routing(len(batch))
        tokens = outcomes[-1].tokens
        if self._overlap and (following := self._overlap.following):
            ngrams = self._overlap.ngrams(tokens.tolist()) if self._overlap.ngrams else following.ngrams
            following = _narrowed(following, self._segments[0].plan, tokens=tokens, ngrams=ngrams)
            copy_seconds += perf_counter() - began
            self.backends[0].submit_ahead(following)  # its time is the next step's
            self._ahead = True
            began = perf_counter()
        total = Outcome(tokens, seconds={"python": copy_seconds}, overlapped=overlapped)
        for outcome in outcomes:
            add_into(total.seconds, outcome.seconds)
            add_into(total.counters, outcome.counters)
        total.seconds["python"] += perf_counter() - began
        return total

    def draft(self, batch: Batch, steps: int, least: float = 0.0) -> Drafts:
        return self.backends[-1].draft(batch, steps, least)

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        return self._holders[buffer][-1].read(buffer, rows)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._drop_ahead()
        for backend in self._holders[buffer]:
            backend.write(buffer, values)

    def read_page(self, page: int, kind: CacheKind = CacheKind.FULL) -> NDArray[np.uint8]:
        """Copies the segments' parts of a page, end to end."""
        return np.concatenate([backend.read_page(page, kind) for backend, _ in self._page_parts[kind]])

    def read_pages(self, pages: Sequence[int], kind: CacheKind = CacheKind.FULL) -> list[NDArray[np.uint8]]:
        parts = [backend.read_pages(pages, kind) for backend, _ in self._page_parts[kind]]
        # Each page's parts are let go as it is joined, so that the pages are never all held twice.
        return [np.concatenate([own.pop() for own in parts]) for _ in pages][::-1]

    def write_page(self, page: int, data: NDArray[np.uint8], kind: CacheKind = CacheKind.FULL) -> None:
        self._drop_ahead()
        for backend, part in self._page_parts[kind]:
            backend.write_page(page, data[part], kind)

    def write_pages(self, pages: Sequence[int], copies: Sequence[NDArray[np.uint8]], kind: CacheKind) -> None:
        self._drop_ahead()
        for backend, part in self._page_parts[kind]:
            backend.write_pages(pages, [data[part] for data in copies], kind)

    def expert_map(self) -> ExpertMap | None:
        """Stacks the segments' maps. It has probabilities only if all of theirs do."""
        maps = [own for backend in self.backends if (own := backend.expert_map())]
        if not maps:
            return None
        probs = [own.probs for own in maps if own.probs is not None]
        return ExpertMap(np.vstack([own.places for own in maps]), np.vstack(probs) if len(probs) == len(maps) else None)

    def open_tower(self, plan: TowerPlan, patches: int) -> TowerRunner:
        """Gives it to the last segment's backend, which is a GPU's if any is."""
        return Preceded(self.backends[-1].open_tower(plan, patches), self._drop_ahead)

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds
        for backend in self.backends:
            backend.set_patience(seconds)

    def claim_thread(self) -> None:
        self._pool.pin_host()

    def rest(self) -> None:
        self._drop_ahead()
        self._pool.rest()

    def close(self) -> None:
        with self._closers, suppress(HotsetError):
            self._drop_ahead()

    def _run_pipelined(self, batches: list[Batch]) -> Outcome:
        """Gives a turn to each segment that can go on, until the last is through. If one fails, all are abandoned."""
        began = perf_counter()
        crossings: list[Crossing] = [{} for _ in batches]
        outcomes: list[list[Outcome]] = [[] for _ in self._segments]  # by segment and micro-batch
        with ExitStack() as stack:
            waiting: dict[Turns, Callable[[], bool]] = {}
            for index in range(len(self._segments)):
                turns = stack.enter_context(closing(self._segment_turns(index, batches, crossings, outcomes)))
                waiting[turns] = lambda: True
            while waiting:
                ready = [turns for turns, can_go_on in waiting.items() if can_go_on()]
                for turns in ready:
                    try:
                        waiting[turns] = next(turns)
                    except StopIteration:
                        del waiting[turns]
                done = sum(map(len, outcomes)) / (len(batches) * len(outcomes))
                if done and (perf_counter() - began) * (1 - done) / done > self._patience:
                    raise StepAbandonedError
                if not ready:
                    sleep(_POLL_SECONDS)
        for buffer in crossings[0]:  # as the MTP layer would have found it
            self.backends[-1].write(buffer, np.concatenate([crossing[buffer] for crossing in crossings]))

        total = Outcome(outcomes[-1][-1].tokens)
        for outcome in chain.from_iterable(outcomes):
            add_into(total.seconds, outcome.seconds)
            add_into(total.counters, outcome.counters)
        total.seconds["gpu_wait"] = 0.0  # each segment's wait covers the others' turns
        total.seconds["gpu_wait"] = max(perf_counter() - began - sum(total.seconds.values()), 0.0)
        return total

    def _segment_turns(
        self, index: int, batches: list[Batch], crossings: list[Crossing], outcomes: list[list[Outcome]]
    ) -> Turns:
        """Runs one segment on each micro-batch, once the segment before has. The last keeps what a draft reads."""
        segment, backend = self._segments[index], self.backends[index]
        is_last = index == len(self._segments) - 1
        for batch, crossing in zip(batches, crossings, strict=True):
            if index:
                yield lambda: len(outcomes[index - 1]) > len(outcomes[index])
            for buffer in segment.inputs:
                backend.write(buffer, crossing[buffer])
            outcome = yield from backend.run_in_turns(_narrowed(batch, segment.plan))
            self._cutter.observe(index, len(batch), outcome)
            if is_last:
                crossing.clear()
            for buffer in read_before_written(segment.plan.draft) if is_last else segment.outputs:
                crossing[buffer] = backend.read(buffer, len(batch))
            outcomes[index].append(outcome)
        return outcome

    def _drop_ahead(self) -> None:
        """Lets a batch that was begun ahead run to its end, and forgets it."""
        if self._ahead:
            self._ahead = False
            self.backends[0].wait()

    def _find_page_parts(self, kind: CacheKind) -> list[tuple[Backend, slice]]:
        """Lists the backends that hold a part of a page of that kind, each with its part."""
        sizes = [segment.plan.bytes_of(kind) for segment in self._segments]
        ends = zip(self.backends, sizes, accumulate(sizes), strict=True)
        return [(backend, slice(end - size, end)) for backend, size, end in ends if size]


def _narrowed(batch: Batch, plan: Plan, **changes: Any) -> Batch:
    """Leaves out what a segment has no use for, and so no room for, and makes any other changes."""
    unused: list[str] = []
    if not plan.sample:
        unused += ("outputs", "params", "adjustments", "masks")
    if len(batch.sliding_pages) and not plan.sliding_window:
        unused.append("sliding_pages")
    if len(batch.runs) and not plan.bytes_of(CacheKind.STATE):
        unused.append("runs")
    changes |= {name: getattr(batch, name)[:0] for name in unused}
    return replace(batch, **changes) if changes else batch
