"""Chooses the rows of each batch, and who waits when pages are short."""

from bisect import insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter
from time import perf_counter

from hotset.backends.base import MAX_ADJUSTMENTS
from hotset.backends.memory import Limits
from hotset.engine.config import MAX_TOKENS
from hotset.engine.kv.pages import Node, PagePool, pages_for
from hotset.engine.kv.states import States
from hotset.engine.requests.request import Request, Schedule
from hotset.engine.scheduling.pace import Pace
from hotset.engine.scheduling.phases import Phases
from hotset.plan.ops import PAGE_TOKENS

DECODE_TURNS = 8  # rounds that decoding requests get to themselves between two chunks of a long prompt

_ARRIVAL = attrgetter("arrival")


class Scheduler:
    """A request starts when there are pages for all the tokens that it has. A short one may also borrow those that a
    long prompt has yet to reach. When pages run out the newest request pauses, and its pages wait in the prefix cache.
    The oldest never pauses, as the pool holds a whole context.
    """

    def __init__(
        self, pool: PagePool, states: States | None, limits: Limits, on_start: Callable[[Request], None]
    ) -> None:
        self.waiting: list[Request] = []  # both oldest first
        self.running: list[Request] = []
        self.preemptions = 0
        self.pace = Pace(limits)
        self.hurried = False  # whether the last batch was kept short for the sake of others
        self._pool = pool
        self._states = states
        self._limits = limits
        self._on_start = on_start
        self._arrivals = count()
        self._changed = False  # anything that could let a waiting request start, since they were last priced
        self._overtaken = False  # the prompt that was due first, in the last chunk
        self._phases = Phases(limits.verify_rows) if limits.separate_phases else None
        self._rows_read = 0
        self._turns = 0

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self.waiting.append(request)
        self._changed = True

    def next_schedule(self) -> Schedule:
        """Not empty while any request is open. Its rows have their pages."""
        while self._spare_pages(self._limits.capacity.rows) < 0:
            self._pause(self.running[-1])
        if self._changed:
            self._admit()
            self._changed = False

        schedule: Schedule = []
        readers, adjustments = [], 0
        for request in self.running:
            if request.pending > 1:
                readers.append(request)
            elif adjustments + len(request.adjustments) <= MAX_ADJUSTMENTS:
                adjustments += len(request.adjustments)
                schedule.append((request, 1))
        self.hurried = bool(schedule)
        if not readers:
            self._turns = 0
        elif schedule and self._turns:
            self._turns -= 1
        else:
            self._add_prompts(schedule, readers, adjustments)
            schedule = self._states.fit(schedule) if self._states else schedule
        if self._phases:
            schedule = self._phases.separate(schedule)
        for request, rows in schedule:
            self._pool.grow(request.lease, request.lease.length + rows)
        return schedule

    def abandon(self, schedule: Schedule) -> None:
        """Takes back what was set aside for a step that settled nothing."""
        for request, rows in schedule:
            self._rows_read -= rows
            self._pool.trim(request.lease)
            if self._states:
                self._states.abandon(request)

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

    def _admit(self) -> None:
        """Starts the waiting requests that fit. They overtake one that does not only while older ones hold it up."""
        blocked = None
        for request in self.waiting.copy():
            if len(self.running) == self._limits.parallel and self._spare_reader() is None:
                return
            if not self._can_start(request):
                blocked = blocked or request
            elif blocked and self._only_overtakers_block(blocked):
                return
            else:
                self._start(request)

    def _can_start(self, request: Request) -> bool:
        """A short request may borrow pages from a long prompt, or take its place."""
        cost, full = self._cost(request), len(self.running) == self._limits.parallel
        if cost <= self._spare_pages() and not full:
            return True
        chunk = self._limits.capacity.rows
        return cost <= self._spare_pages(chunk) and self._uncached(request) <= chunk

    def _spare_reader(self) -> Request | None:
        """The newest long prompt, if there are several. They are read in turn, so it loses nothing by pausing."""
        readers = [request for request in self.running if request.pending > self._limits.capacity.rows]
        return readers[-1] if len(readers) > 1 else None

    def _only_overtakers_block(self, request: Request) -> bool:
        newer = [other for other in self.running if other.arrival > request.arrival]
        pages = sum(pages_for(len(other.tokens)) for other in newer)
        has_place = len(self.running) - len(newer) < self._limits.parallel
        return has_place and self._cost(request) <= self._spare_pages() + pages

    def _add_prompts(self, schedule: Schedule, readers: list[Request], adjustments: int) -> None:
        capacity = self._limits.capacity
        room = (self._limits.shared_rows if schedule else capacity.rows) - len(schedule)
        outputs = capacity.outputs - len(schedule)
        readers = self._in_turn(readers)
        self.hurried |= self.pace.hurried or any(request.pending <= capacity.rows for request in readers[1:])
        self._turns = DECODE_TURNS
        self._changed = True  # the pages that are read may be a waiting request's too
        taken = 0
        for request in readers:
            if room <= 0 or outputs <= 0:
                break
            if adjustments + len(request.adjustments) > MAX_ADJUSTMENTS:
                continue
            if self._spare_pages() >= 0:
                self._skip_ahead(request)  # a neighbour may have read the same text meanwhile
            in_time = self.pace.rows(request.lease.length, self.hurried or bool(schedule)) - taken
            rows = min(request.pending, in_time, room if request.scores is None else min(room, outputs))
            if rows <= 0:
                break
            schedule.append((request, rows))
            room -= rows
            outputs -= request.outputs(rows)
            adjustments += len(request.adjustments)
            taken += rows
        self._rows_read += taken

    def _in_turn(self, readers: list[Request]) -> list[Request]:
        """Orders prompts as they are due. In every other chunk, one that a single chunk would finish may go first."""
        readers = sorted(readers, key=attrgetter("due"))
        shortest = min(readers, key=attrgetter("pending"))
        is_short = shortest.pending <= self._limits.capacity.rows
        self._overtaken = is_short and shortest is not readers[0] and not self._overtaken
        if self._overtaken:
            readers.remove(shortest)
            readers.insert(0, shortest)
        return readers

    def _spare_pages(self, ahead: int = MAX_TOKENS) -> int:
        """The pages left once each running request has those for its tokens, or for the next `ahead` of them."""
        spare = self._pool.available
        for request in self.running:
            length = min(len(request.tokens), request.lease.length + ahead)
            spare -= max(0, pages_for(length) - len(request.lease.pages))
        return spare

    def _cost(self, request: Request) -> int:
        """The pages that a waiting request would take."""
        shared = self._pool.in_use(request.tokens) if request.scores is None else []
        reach = self._resumable(request, shared, len(shared) * PAGE_TOKENS)
        return pages_for(len(request.tokens)) - reach // PAGE_TOKENS

    def _uncached(self, request: Request) -> int:
        """The rows that a waiting request would have to read."""
        if request.scores is not None:
            return request.pending
        nodes, reach, _ = self._pool.find(request.lease, request.tokens)
        return request.pending - self._resumable(request, nodes, reach)

    def _resumable(self, request: Request, nodes: list[Node], reach: int) -> int:
        """The last position up to `reach` at which a request with these cached pages can resume."""
        if not self._states:
            return reach
        checkpoint = self._states.checkpoints.latest(nodes, request.tokens, reach)
        return checkpoint.position if checkpoint else 0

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
        if len(self.running) == self._limits.parallel and (reader := self._spare_reader()):
            self._pause(reader)
        self.waiting.remove(request)
        insort(self.running, request, key=_ARRIVAL)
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
        self.running.remove(request)
        self._release(request)
        insort(self.waiting, request, key=_ARRIVAL)
        request.preemptions += 1
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        self._changed = True
        if self._states:
            self._states.release(request)
        self._pool.release(request.lease, request.tokens if request.scores is None else None)
