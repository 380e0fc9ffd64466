"""Chooses the rows of each window, and who waits when pages are short."""

from collections import deque
from collections.abc import Callable
from time import perf_counter

from hotset.backends.base import MAX_EDITS
from hotset.engine.memory import Limits
from hotset.engine.pages import PagePool, pages_for
from hotset.engine.request import Request
from hotset.plan.ops import PAGE_TOKENS

Batch = list[tuple[Request, int]]  # each request with its number of rows, besides its drafts

DECODE_TURNS = 8  # rounds that decoding requests get to themselves between two chunks of a long prompt


class Scheduler:
    """Every running request is sure of pages for the tokens that it has. When their replies outgrow the pool the newest
    one pauses, and its pages wait in the prefix cache. The oldest never pauses, as the pool holds a whole context.
    """

    def __init__(self, pool: PagePool, limits: Limits, on_start: Callable[[Request], None]) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.pauses = 0
        self._pool = pool
        self._limits = limits
        self._on_start = on_start
        self._rows_read = 0
        self._turns = 0

    def next_batch(self) -> Batch:
        """Not empty while any request is open. Its rows have their pages."""
        while self._spare_pages() < 0:
            self._pause(self.running.pop())
        while self.waiting and len(self.running) < self._limits.parallel:
            if self._cost(self.waiting[0]) > self._spare_pages():
                break
            self._start(self.waiting.popleft())

        batch: Batch = []
        readers, edits = [], 0
        for request in self.running:
            if request.pending > 1:
                readers.append(request)
            elif edits + len(request.edits) <= MAX_EDITS:
                edits += len(request.edits)
                batch.append((request, 1))
        if not readers:
            self._turns = 0
        elif batch and self._turns:
            self._turns -= 1
        else:
            self._add_prompts(batch, readers, edits)
        for request, rows in batch:
            self._pool.grow(request.lease, request.lease.length + rows)
        return batch

    def reserve(self, request: Request, drafts: int) -> int:
        """Get pages for as many of a request's drafts as spare ones can hold. Drafts never pause a request."""
        held = len(request.lease.pages) * PAGE_TOKENS - len(request.tokens)
        if drafts > held and self._spare_pages() <= 0:
            return held
        self._pool.grow(request.lease, len(request.tokens) + drafts)
        return drafts

    def commit(self, request: Request) -> None:
        self._pool.trim(request.lease)
        if request.scores is None:
            self._pool.publish(request.lease, request.tokens)

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        self._release(request)

    def _add_prompts(self, batch: Batch, readers: list[Request], edits: int) -> None:
        capacity = self._limits.capacity
        room = (self._limits.shared_rows if batch else capacity.rows) - len(batch)
        outputs = capacity.outputs - len(batch)
        self._turns = DECODE_TURNS
        for request in sorted(readers, key=lambda request: request.due):
            if room <= 0 or outputs <= 0:
                break
            if edits + len(request.edits) > MAX_EDITS:
                continue
            if request.scores is None:  # a neighbour may have read the same text meanwhile
                self._pool.skip_ahead(request.lease, request.tokens)
            rows = min(request.pending, room if request.scores is None else min(room, outputs))
            batch.append((request, rows))
            room -= rows
            outputs -= request.outputs(rows)
            edits += len(request.edits)
            self._rows_read += rows

    def _spare_pages(self) -> int:
        spare = self._pool.available
        for request in self.running:
            spare -= max(0, pages_for(len(request.tokens)) - len(request.lease.pages))
        return spare

    def _cost(self, request: Request) -> int:
        return self._pool.cost(request.tokens) if request.scores is None else pages_for(len(request.tokens))

    def _start(self, request: Request) -> None:
        now = perf_counter()
        self.running.append(request)
        diverged_at = self._pool.skip_ahead(request.lease, request.tokens) if request.scores is None else None
        # Prompts are read in the order in which each would end if it had the engine to itself from its start. So a
        # short one overtakes a long one, but a stream of them cannot hold it up for ever.
        request.due = self._rows_read + request.pending
        if request.began is None:
            request.began, request.diverged_at = now, diverged_at
            self._on_start(request)

    def _pause(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)
        request.pauses += 1
        self.pauses += 1

    def _release(self, request: Request) -> None:
        self._pool.release(request.lease, request.tokens if request.scores is None else None)
