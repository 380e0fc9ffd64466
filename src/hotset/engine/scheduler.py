"""Chooses the rows of each window, and who waits when pages are short."""

from collections import deque
from collections.abc import Callable
from time import perf_counter

from hotset.backends.base import MAX_EDITS
from hotset.engine.memory import Limits
from hotset.engine.pages import PagePool, pages_for
from hotset.engine.request import Batch, Request
from hotset.engine.states import States
from hotset.plan.ops import PAGE_TOKENS

DECODE_TURNS = 8  # rounds that decoding requests get to themselves between two chunks of a long prompt


class Scheduler:
    """Every running request is sure of pages for the tokens that it has. When their replies outgrow the pool the newest
    one pauses, and its pages wait in the prefix cache. The oldest never pauses, as the pool holds a whole context.
    """

    def __init__(
        self, pool: PagePool, states: States | None, limits: Limits, on_start: Callable[[Request], None]
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.pauses = 0
        self._pool = pool
        self._states = states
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
            batch = self._states.fit(batch) if self._states else batch
        for request, rows in batch:
            self._pool.grow(request.lease, request.lease.length + rows)
        return batch

    def reserve(self, request: Request, drafts: int) -> int:
        """Get pages for as many of a request's drafts as spare ones can hold. Drafts never pause a request."""
        length, held = len(request.tokens), len(request.lease.pages)
        if not drafts or length + drafts <= held * PAGE_TOKENS:
            return drafts
        if (spare := self._spare_pages()) < 0:
            return 0
        drafts = min(drafts, (max(held, pages_for(length)) + spare) * PAGE_TOKENS - length)
        self._pool.grow(request.lease, length + drafts)
        return drafts

    def commit(self, request: Request) -> None:
        self._pool.trim(request.lease)
        if request.scores is None:
            self._pool.publish(request.lease, request.tokens)
        if self._states:
            self._states.commit(request)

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
            self._skip_ahead(request)  # a neighbour may have read the same text meanwhile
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
        shared = self._pool.in_use(request.tokens) if request.scores is None else []
        reach = len(shared) * PAGE_TOKENS
        if self._states:
            checkpoint = self._states.checkpoints.latest(shared, request.tokens, reach)
            reach = checkpoint.position if checkpoint else 0
        return pages_for(len(request.tokens)) - reach // PAGE_TOKENS

    def _skip_ahead(self, request: Request) -> int | None:
        """Take all that is cached for it. Returns where it parts from the nearest cached sequence, if it does."""
        if request.scores is not None:
            return None
        lease = request.lease
        nodes, reach, diverged_at = self._pool.find(lease, request.tokens)
        if self._states:
            checkpoint = self._states.checkpoints.latest(nodes, request.tokens, reach)
            reach = checkpoint.position if checkpoint else 0
            if checkpoint and reach > lease.length:
                self._states.restore(request, checkpoint)
        if reach > lease.length:
            self._pool.skip_to(lease, nodes, reach)
        return diverged_at

    def _start(self, request: Request) -> None:
        now = perf_counter()
        self.running.append(request)
        diverged_at = self._skip_ahead(request)
        if self._states:
            self._states.start(request, diverged_at)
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
        if self._states:
            self._states.release(request)
        self._pool.release(request.lease, request.tokens if request.scores is None else None)
