"""A backend that computes nothing and plays the tokens it is told to, and ways to open an LLM on a chosen backend."""

import math
import random
import threading
import time
import zlib
from array import array
from queue import SimpleQueue
from unittest import mock

import numpy as np

from hotset import LLM
from hotset.backends.base import MAX_EDITS, Backend, Drafts, Outcome, StepAbandonedError
from hotset.backends.reference import ReferenceBackend
from hotset.engine import devices
from hotset.plan.ops import MAX_TENTATIVE, PAGE_TOKENS, Pool
from support.tiny import IM_END

PATIENCE = 60  # seconds before a wait fails its test


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def checksum(tokens, start=0):
    return zlib.crc32(array("i", tokens), start)


def babble(history):
    """A letter that depends on every token so far, so one wrong page changes the reply."""
    return ord("a") + checksum(history) % 26


def play(tokens, end=IM_END):
    """A script that answers any prompt with these tokens, and then `end`."""
    tokens = list(tokens)

    def script(history):
        done = next(count for count in range(len(tokens), -1, -1) if not count or history[-count:] == tokens[:count])
        return [*tokens, end][done]

    return script


def continuation(prompt, count, script=babble):
    history = list(prompt)
    for _ in range(count):
        history.append(script(history))
    return history[len(prompt) :]


class ScriptedBackend(Backend):
    """Its KV pages hold the tokens themselves, and `script(history)` sees a sequence as its pages give it back.

    Sliding pages hold tokens too, and a state slot a checksum of them: a window fails if either is wrong.
    Its MTP layer is right wherever `foresees(position)`.

    After `hold()`, each window waits for a `step()`. Setting `failure` makes the next window raise it.
    With `row_seconds` it claims to take that long for a row, and takes no longer than before.
    """

    def __init__(self, plan, capacity, script=babble):
        self.capacity, self.script = capacity, script
        self.windows, self.calls = [], []
        self.failure = None
        self.row_seconds, self.patience = 0.0, math.inf
        self._vocabulary = plan.sample.logits.width
        self.draft_windows, self.foresees = [], lambda position: True
        self._pools = {pool: np.full((capacity.pages_of(pool), PAGE_TOKENS), -1, np.int64) for pool in Pool}
        self._pages, self._window = self._pools[Pool.FULL], plan.window
        self._drawn = []
        self._held = False
        self._arrived, self._permits = threading.Semaphore(0), threading.Semaphore(0)

    def hold(self):
        self._held = True

    def wait(self):
        """Until a window is being held."""
        assert self._arrived.acquire(timeout=PATIENCE)
        self._arrived.release()

    def step(self, count=1):
        """Let windows run. Returns once the one after them is being held."""
        for _ in range(count):
            assert self._arrived.acquire(timeout=PATIENCE)
            self._permits.release()
        self.wait()

    def resume(self):
        self._held = False
        self._permits.release()

    def run(self, window):
        if self._held:
            self._arrived.release()
            assert self._permits.acquire(timeout=PATIENCE)
        if self.failure:
            raise self.failure
        assert 0 < len(window) <= self.capacity.rows
        assert len(window.outputs) == len(window.draws) <= self.capacity.outputs
        assert len(window.edits) <= MAX_EDITS
        began = time.thread_time()  # so that a busy machine does not change the size of chunks
        self.windows.append(window)
        pages = window.pages[window.first_page + window.positions // PAGE_TOKENS]
        self._pages[pages, window.positions % PAGE_TOKENS] = window.tokens
        if self._window:
            self._slide(window)
        if self.capacity.states:
            self._recur(window)
        self._drawn = [self.script(self._history(window, row)) for row in window.outputs]
        if self.row_seconds * len(window) > self.patience:
            raise StepAbandonedError
        seconds = self.row_seconds * len(window) or time.thread_time() - began
        return Outcome(np.array(self._drawn, np.int32), {"cpu_dense": seconds})

    def set_patience(self, seconds):
        self.patience = seconds

    def draft(self, window, steps, least=0.0):
        last = self.windows[-1]
        assert window.positions.tolist() == last.positions[window.sources].tolist()
        self.draft_windows.append((window, steps))
        chains = np.zeros((len(window.outputs), steps), np.int32)
        for chain, row in zip(chains, window.outputs, strict=True):
            line = [*self._history(window, row), window.tokens[row]]
            end = min([*window.first_page[window.first_page > window.first_page[row]], len(window.pages)])
            assert len(line) + steps - 1 <= PAGE_TOKENS * (end - window.first_page[row])
            for step in range(steps):
                chain[step] = self.script(line) ^ (not self.foresees(len(line)))
                line.append(chain[step])
        return Drafts(chains, np.full(chains.shape, 0.9, np.float32))

    def _slide(self, window):
        def places(row, positions):
            pages = window.sliding_pages[window.first_page[row] + positions // PAGE_TOKENS]
            assert (pages >= 0).all()
            return pages, positions % PAGE_TOKENS

        self._pools[Pool.SLIDING][places(slice(None), window.positions)] = window.tokens
        for row in np.unique(window.first_page, return_index=True)[1]:
            seen = np.arange(window.positions[row] + 1)[-self._window :]
            assert self._pools[Pool.SLIDING][places(row, seen)].tolist() == self._history(window, row)[-self._window :]

    def _recur(self, window):
        """A slot is [checksum, the number of tentative tokens, those tokens]."""
        slots, row, touched = self._pools[Pool.STATE], 0, set()
        for rows, source, replay, target, tentative in window.runs.tolist():
            past, logged, *log = slots[source].tolist() if source >= 0 else (0, 0)
            assert 0 <= replay <= logged
            assert tentative <= min(rows, MAX_TENTATIVE)
            assert target not in {-1, source, *touched}
            touched |= {source, target}
            history = self._history(window, row + rows - 1)
            assert checksum(log[:replay], past) == checksum(history[:-rows])
            settled = len(history) - tentative
            slots[target, : 2 + tentative] = checksum(history[:settled]), tentative, *history[settled:]
            row += rows
        assert row == len(window)

    def _history(self, window, row):
        first, position = window.first_page[row], window.positions[row]
        return self._pages[window.pages[first : first + position // PAGE_TOKENS + 1]].ravel()[: position + 1].tolist()

    def read(self, buffer, rows):
        """Logits of 10 for the scripted token, and 0 for the others."""
        logits = np.zeros((rows, self._vocabulary), np.float32)
        logits[np.arange(rows), self._drawn[:rows]] = 10
        return logits

    def write(self, buffer, values):
        raise NotImplementedError

    def read_page(self, page, pool=Pool.FULL):
        return self._pools[pool][page].copy().view(np.uint8)

    def write_page(self, page, data, pool=Pool.FULL):
        self._pools[pool][page] = data.view(np.int64)

    def claim_thread(self):
        self.calls.append(("claim_thread", threading.current_thread()))

    def rest(self):
        self.calls.append(("rest", threading.current_thread()))

    def close(self):
        self.calls.append(("close", threading.current_thread()))


def open_on(make_backend, path, **options):
    """An LLM whose backend is `make_backend(plan, capacity)`, and that backend."""
    made = []

    def open_backend(plan, device, config):
        made.append(make_backend(plan, device.memory.limits.capacity))
        return made[0]

    with mock.patch.object(devices, "open_backend", open_backend):
        return LLM(path, device="cpu", **options), made[0]


def open_scripted(path, script=babble, **options):
    return open_on(lambda plan, capacity: ScriptedBackend(plan, capacity, script), path, **options)


def open_reference(path, **options):
    return open_on(ReferenceBackend, path, **options)[0]


class Call:
    """A submitted request and the events that it has had."""

    def __init__(self, llm, prompt, **options):
        self.events, self._last = [], SimpleQueue()
        self.request = llm.submit(prompt, self._take, **options)

    def _take(self, event):
        self.events.append(event)
        if event.last:
            self._last.put(event)

    @property
    def tokens(self):
        return [token for event in list(self.events) for token in event.tokens]

    @property
    def logprobs(self):
        return [entry for event in list(self.events) for entry in event.logprobs or ()]

    def end(self):
        """Waits for the last event."""
        event = self._last.get(timeout=PATIENCE)
        self._last.put(event)
        return event

    def result(self):
        event = self.end()
        assert event.error is None
        return event.result
