"""What a running sequence holds besides its full pages: a slot of recurrent state, and its sliding window's pages.

Neither is ever shared. They reach other requests as checkpoints.
"""

from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotset.backends.base import Backend
from hotset.engine.kv.checkpoints import INTERVAL, Checkpoint, Checkpoints, choose_marks, spacing_for
from hotset.engine.kv.pages import NOWHERE, pages_for
from hotset.engine.requests.request import Request, Schedule
from hotset.plan.batch import RUN
from hotset.plan.ops import PAGE_TOKENS, CacheKind, Plan


def checkpoint_bytes(plan: Plan) -> int:
    """The most that one takes; 0 if the model needs none."""
    return plan.bytes_of(CacheKind.STATE) + (pages_for(plan.sliding_window) + 1) * plan.bytes_of(CacheKind.SLIDING)


@dataclass(slots=True)
class SequenceState:
    slot: int = NOWHERE
    settled: int = 0  # the position of the slot's state; any rows after it are replayed from its log
    sliding: "array[int]" = field(default_factory=lambda: array("i"))  # as Lease.pages
    passed: int = 0  # how many of those the batch has left behind
    marks: list[int] = field(default_factory=list)  # the positions of the checkpoints to come, ascending
    targets: list[tuple[int, int]] = field(default_factory=list)  # the batch in hand: each run's end, and its slot


class States:
    """The pools never run out, as `Capacity.with_states` sizes them for every request that may run at once."""

    def __init__(self, backend: Backend, plan: Plan, checkpoints: int) -> None:
        self.checkpoints = Checkpoints(checkpoints)
        self.free_slots = list(reversed(range(backend.capacity.states)))
        self.free_sliding = list(reversed(range(backend.capacity.sliding_pages)))
        self._backend = backend
        self._recurrent, self._sliding_window = plan.bytes_of(CacheKind.STATE) > 0, plan.sliding_window
        self._spacing = spacing_for(checkpoint_bytes(plan))
        self._held: dict[Request, SequenceState] = {}

    def start(self, request: Request, diverged_at: int | None) -> None:
        """After any `restore`. Where it parts from a cached sequence others may part too, as after a system prompt."""
        held, start = self._held.setdefault(request, SequenceState()), request.lease.length
        if request.scores is None and self.checkpoints.limit:
            marks = {*choose_marks(request.tokens, start, self._spacing, request.tokenizer.is_control)}
            if diverged_at is not None and diverged_at >= start + self._spacing // 2:
                marks.add(diverged_at)
            held.marks = sorted(marks) or [start + INTERVAL * self._spacing]

    def restore(self, request: Request, checkpoint: Checkpoint) -> None:
        held = self._held.setdefault(request, SequenceState())
        self._empty(held)
        self.checkpoints.touch(checkpoint)
        held.settled = checkpoint.position - checkpoint.replay
        if checkpoint.state is not None:
            held.slot = self.free_slots.pop()
            self._backend.write_page(held.slot, checkpoint.state, CacheKind.STATE)
        if self._sliding_window:
            held.passed = self._first_page(checkpoint.position)
            held.sliding = array("i", [NOWHERE]) * held.passed
            for data in checkpoint.sliding:
                held.sliding.append(self.free_sliding.pop())
                self._backend.write_page(held.sliding[-1], data, CacheKind.SLIDING)
        self._pass_marks(held, checkpoint.position)

    def fit(self, schedule: Schedule) -> Schedule:
        """A checkpoint inside a chunk takes a spare slot. With none left, the chunk ends at the checkpoint."""
        if not self._recurrent:
            return schedule
        spare, fitted = len(self.free_slots) - len(schedule), []
        for request, rows in schedule:
            inside = self._marks_inside(request, rows)
            fitted.append((request, inside[spare] - request.lease.length if len(inside) > spare else rows))
            spare -= min(spare, len(inside))
        return fitted

    def open_batch(self, schedule: Schedule) -> dict[str, Any]:
        """Take the slots and pages that a batch writes, and return its `runs` and `sliding_pages`."""
        runs, sliding = [], array("i")
        for request, rows in schedule:
            held, start, drafts = self._held[request], request.lease.length, len(request.drafts)
            ends = [*self._marks_inside(request, rows), start + rows]
            held.targets = [(end, self.free_slots.pop() if self._recurrent else NOWHERE) for end in ends]
            source, replay = held.slot, start - held.settled
            for end, target in held.targets if self._recurrent else ():
                runs.append((end - start + drafts, source, replay, target, drafts))  # a prompt has no drafts
                start, source, replay = end, target, 0
            if self._sliding_window:
                while len(held.sliding) * PAGE_TOKENS < ends[-1] + drafts:
                    held.sliding.append(self.free_sliding.pop())
                sliding += held.sliding
                sliding.extend([NOWHERE] * (len(request.lease.pages) - len(held.sliding)))
        return {"runs": np.array(runs, RUN), "sliding_pages": np.frombuffer(sliding, np.int32)}

    def commit(self, request: Request) -> None:
        """Once the request has taken its batch's results and published its pages."""
        held, length = self._held[request], request.lease.length
        for end, target in held.targets:
            if held.slot != NOWHERE:
                self.free_slots.append(held.slot)
            held.settled, held.slot = end, target
            if end < held.targets[-1][0]:
                self._save(request, end)
        held.targets = []
        if any(held.settled <= mark <= length for mark in held.marks):
            self._save(request, length)
        self._pass_marks(held, length)
        if self._sliding_window:
            self._trim_sliding(held, length)
            while held.passed < self._first_page(length):
                self.free_sliding.append(held.sliding[held.passed])
                held.sliding[held.passed] = NOWHERE
                held.passed += 1

    def abandon(self, request: Request) -> None:
        """Takes back the slots and pages that `open_batch` gave for a step that settled nothing."""
        held = self._held[request]
        self.free_slots += (slot for _, slot in held.targets if slot != NOWHERE)
        held.targets = []
        self._trim_sliding(held, request.lease.length)

    def release(self, request: Request) -> None:
        """Before its lease is emptied. It leaves a checkpoint for the next turn, or for the end of its pause."""
        if request in self._held:
            held = self._held[request]
            if held.marks and request.lease.length and not held.targets:  # a batch that was lost leaves none
                self._save(request, request.lease.length)
            self._empty(self._held.pop(request))

    def _trim_sliding(self, held: SequenceState, length: int) -> None:
        while len(held.sliding) > pages_for(length):
            self.free_sliding.append(held.sliding.pop())

    def _marks_inside(self, request: Request, rows: int) -> list[int]:
        return [mark for mark in self._held[request].marks if mark < request.lease.length + rows]

    def _pass_marks(self, held: SequenceState, position: int) -> None:
        """A request that leaves checkpoints always has a next one: after its prompt's, they come at intervals."""
        if held.marks and held.marks[0] <= position:
            held.marks = [mark for mark in held.marks if mark > position] or [position + INTERVAL * self._spacing]

    def _first_page(self, position: int) -> int:
        """The first that a row at this position reads."""
        return max(0, position + 1 - self._sliding_window) // PAGE_TOKENS

    def _save(self, request: Request, position: int) -> None:
        held, read = self._held[request], self._backend.read_page
        if checkpoint := self.checkpoints.add(request.lease.nodes, request.tokens, position):
            checkpoint.replay = position - held.settled
            checkpoint.state = read(held.slot, CacheKind.STATE) if self._recurrent else None
            pages = held.sliding[self._first_page(position) : pages_for(position)]
            checkpoint.sliding = [read(page, CacheKind.SLIDING) for page in pages]

    def _empty(self, held: SequenceState) -> None:
        if held.slot != NOWHERE:
            self.free_slots.append(held.slot)
        self.free_slots += (slot for _, slot in held.targets if slot != NOWHERE)  # of a batch that was lost
        self.free_sliding += held.sliding[held.passed :]
        held.slot, held.sliding, held.passed = NOWHERE, array("i"), 0
