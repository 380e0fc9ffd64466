"""The allocator of recurrent state and of sliding-window pages.

Neither is ever shared. They reach other sequences as state checkpoints.
"""

from array import array

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import Backend
from hotset.engine.kv.checkpoints import INTERVAL, StateCheckpoint, StateCheckpoints, choose_marks, spacing_for
from hotset.engine.kv.pages import NOWHERE, pages_for
from hotset.engine.kv.state_table import StateTable
from hotset.engine.requests.sequence import Schedule, Sequence
from hotset.plan.batch import RUN
from hotset.plan.ops import PAGE_TOKENS, CacheKind, Plan

Run = tuple[int, int, int, int, int]  # the fields of a RUN record


def checkpoint_bytes(plan: Plan) -> int:
    """Returns the most bytes that a state checkpoint takes, or 0 if the model needs none."""
    sliding_pages = pages_for(plan.sliding_window) + 1
    return plan.bytes_of(CacheKind.STATE) + sliding_pages * plan.bytes_of(CacheKind.SLIDING)


class StateAllocator:
    """Hands out state pages and sliding pages, and saves and restores state checkpoints, for `KvManager`.

    It never runs out, as `Capacity` is sized for every sequence that may run at once.
    """

    def __init__(self, backend: Backend, plan: Plan, max_checkpoints: int) -> None:
        self.checkpoints = StateCheckpoints(max_checkpoints)
        self.free_states = list(reversed(range(backend.capacity.states)))
        self.free_sliding = list(reversed(range(backend.capacity.sliding_pages)))
        self._backend = backend
        self._recurrent = plan.bytes_of(CacheKind.STATE) > 0
        self._sliding_window = plan.sliding_window
        self.spacing = spacing_for(checkpoint_bytes(plan))

    def plan_checkpoints(self, sequence: Sequence, diverged_at: int | None) -> None:
        """Chooses where a sequence that is starting will leave checkpoints.

        One is where it parts from a cached sequence, since others may part there too, as after a system prompt.
        Another follows its last image, so that a new question about that need not encode it.
        """
        if not self.checkpoints.limit:
            return
        start = sequence.computed
        marks = set(choose_marks(sequence.tokens, start, self.spacing, sequence.tokenizer.is_control))
        if diverged_at is not None and diverged_at >= start + self.spacing // 2:
            marks.add(diverged_at)
        if sequence.images and start < (stop := sequence.images.spans[-1].stop) < sequence.prompt_length:
            marks.add(stop)
        sequence.state_table.marks = sorted(marks) or [start + INTERVAL * self.spacing]

    def restore(self, table: StateTable, checkpoint: StateCheckpoint) -> None:
        self._free_all(table)
        self.checkpoints.touch(checkpoint)
        table.state_position = checkpoint.position - checkpoint.replay
        if checkpoint.state is not None:
            table.state_page = self.free_states.pop()
            self._backend.write_pages([table.state_page], [checkpoint.state], CacheKind.STATE)
        if self._sliding_window:
            table.passed = self._first_page(checkpoint.position)
            pages = [self.free_sliding.pop() for _ in checkpoint.sliding]
            table.sliding_pages = array("i", [NOWHERE] * table.passed + pages)
            self._backend.write_pages(pages, checkpoint.sliding, CacheKind.SLIDING)
        self._pass_marks(table, checkpoint.position)

    def fit(self, schedule: Schedule) -> Schedule:
        """Ends a chunk at the first checkpoint inside it for which no state page is spare."""
        if not self._recurrent:
            return schedule
        spare = len(self.free_states) - len(schedule)
        fitted = []
        for sequence, rows in schedule:
            inside = _marks_inside(sequence, rows)
            fitted.append((sequence, inside[spare] - sequence.computed if len(inside) > spare else rows))
            spare -= min(spare, len(inside))
        return fitted

    def allocate(self, schedule: Schedule) -> dict[str, NDArray[np.generic]]:
        """Takes the pages that a batch writes, and returns its `runs`, `sliding_pages` and `spare_states`."""
        runs: list[Run] = []
        for sequence, rows in schedule:
            table = sequence.state_table
            ends = [*_marks_inside(sequence, rows), sequence.computed + rows]
            table.targets = [(end, self._take_state(table) if self._recurrent else NOWHERE) for end in ends]
            if self._recurrent:
                runs += _runs(sequence)
            if self._sliding_window:
                self._grow_sliding(table, ends[-1] + len(sequence.drafts))
        return self._fields(schedule, runs) | {"spare_states": np.array(self.free_states[:2], np.int32)}

    def foresee(self, schedule: Schedule) -> dict[str, NDArray[np.generic]]:
        """Returns what `allocate` will, if the decode step in hand is followed by another of the same sequences."""
        runs: list[Run] = []
        for sequence, _ in schedule:
            table = sequence.state_table
            if self._recurrent:
                runs.append((1, table.targets[-1][1], 0, table.state_page, 0))
            if self._sliding_window:
                self._grow_sliding(table, sequence.computed + 2)
        return self._fields(schedule, runs)

    def commit(self, sequence: Sequence) -> None:
        """Moves a sequence on to the state that the step wrote, and saves the checkpoints that it passed."""
        table = sequence.state_table
        computed = sequence.computed
        for end, target in table.targets:
            if table.state_page != NOWHERE:
                self.free_states.append(table.state_page)
            table.last_page = table.state_page
            table.state_page = target
            table.state_position = end
            if end < table.targets[-1][0]:
                self._save(sequence, end)
        table.targets = []
        if any(table.state_position <= mark <= computed for mark in table.marks):
            self._save(sequence, computed)
        self._pass_marks(table, computed)
        if self._sliding_window:
            self._trim_sliding(table, computed + 1)
            while table.passed < self._first_page(computed):
                self.free_sliding.append(table.sliding_pages[table.passed])
                table.sliding_pages[table.passed] = NOWHERE
                table.passed += 1

    def abandon(self, sequence: Sequence) -> None:
        """Takes back what `allocate` gave."""
        self._free_targets(sequence.state_table)
        self._trim_sliding(sequence.state_table, sequence.computed)

    def release(self, sequence: Sequence) -> None:
        """Empties a sequence's table, leaving a checkpoint for its next turn or the end of its preemption."""
        table = sequence.state_table
        if table.marks and sequence.computed and not table.targets:  # a step that was lost leaves none
            self._save(sequence, sequence.computed)
        self._free_all(table)
        table.marks = []

    def _take_state(self, table: StateTable) -> int:
        page = table.last_page if table.last_page in self.free_states else self.free_states[-1]
        self.free_states.remove(page)
        return page

    def _grow_sliding(self, table: StateTable, length: int) -> None:
        while len(table.sliding_pages) < pages_for(length):
            table.sliding_pages.append(self.free_sliding.pop())

    def _fields(self, schedule: Schedule, runs: list[Run]) -> dict[str, NDArray[np.generic]]:
        sliding_pages = array("i")
        for sequence, _ in schedule if self._sliding_window else ():
            own = sequence.state_table.sliding_pages
            sliding_pages += own
            sliding_pages.extend([NOWHERE] * (len(sequence.page_table.pages) - len(own)))
        return {"runs": np.array(runs, RUN), "sliding_pages": np.frombuffer(sliding_pages, np.int32)}

    def _pass_marks(self, table: StateTable, position: int) -> None:
        """Drops the marks up to a position. After the prompt's last one, they come at intervals."""
        if table.marks and table.marks[0] <= position:
            later = [mark for mark in table.marks if mark > position]
            table.marks = later or [position + INTERVAL * self.spacing]

    def _first_page(self, position: int) -> int:
        """Returns the index of the first sliding page that a row at this position reads."""
        return max(0, position + 1 - self._sliding_window) // PAGE_TOKENS

    def _save(self, sequence: Sequence, position: int) -> None:
        checkpoint = self.checkpoints.add(sequence.page_table.nodes, sequence.keys, position)
        if checkpoint is None:
            return
        table = sequence.state_table
        checkpoint.replay = position - table.state_position
        if self._recurrent:
            [checkpoint.state] = self._backend.read_pages([table.state_page], CacheKind.STATE)
        pages = table.sliding_pages[self._first_page(position) : pages_for(position)]
        checkpoint.sliding = self._backend.read_pages(pages, CacheKind.SLIDING)

    def _trim_sliding(self, table: StateTable, length: int) -> None:
        while len(table.sliding_pages) > pages_for(length):
            self.free_sliding.append(table.sliding_pages.pop())

    def _free_targets(self, table: StateTable) -> None:
        self.free_states += (page for _, page in table.targets if page != NOWHERE)
        table.targets = []

    def _free_all(self, table: StateTable) -> None:
        if table.state_page != NOWHERE:
            self.free_states.append(table.state_page)
        self._free_targets(table)
        self.free_sliding += table.sliding_pages[table.passed :]
        table.state_page = NOWHERE
        table.state_position = 0
        table.sliding_pages = array("i")
        table.passed = 0


def _marks_inside(sequence: Sequence, rows: int) -> list[int]:
    return [mark for mark in sequence.state_table.marks if mark < sequence.computed + rows]


def _runs(sequence: Sequence) -> list[Run]:
    """Returns a run for each of a sequence's targets. Each reads the state that the one before it wrote."""
    table = sequence.state_table
    drafts = len(sequence.drafts)  # none if there are several targets, as only a prefill has those
    start = sequence.computed
    source = table.state_page
    replay = start - table.state_position
    runs = []
    for end, target in table.targets:
        runs.append((end - start + drafts, source, replay, target, drafts))
        start = end
        source = target
        replay = 0
    return runs
