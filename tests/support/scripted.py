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
from hotset.backends.base import MAX_ADJUSTMENTS, Backend, Drafts, StepAbandonedError
from hotset.backends.reference.backend import ReferenceBackend
from hotset.engine.loading import devices
from hotset.plan.limits import MAX_DRAFTS
from hotset.plan.ops import PAGE_TOKENS, CacheKind
from hotset.plan.outcome import Outcome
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
    """A backend whose KV pages hold the tokens themselves. `script(history)` sees them as the pages give them back.

    Sliding pages hold tokens too, and a state page a checksum of them: a batch fails if either is wrong.
    Its MTP layer is right wherever `foresees(position)`.

    After `hold()`, each batch waits for a `step()`. Setting `failure` makes the next batch raise it.
    With `row_seconds` it claims to take that long for a row, and takes no longer than before.
    """

    def __init__(self, plan, capacity, script=babble):
        self.capacity = capacity
        self.script = script
        self.batches = []
        self.calls = []
        self.failure = None
        self.row_seconds = 0.0
        self.patience = math.inf
        self._vocabulary = plan.sample.logits.width
        self.draft_batches = []
        self.foresees = lambda position: True
        self._caches = {kind: np.full((capacity.pages_of(kind), PAGE_TOKENS), -1, np.int64) for kind in CacheKind}
        self._pages = self._caches[CacheKind.FULL]
        self._sliding_window = plan.sliding_window
        self._drawn = []
        self._held = False
        self._arrived = threading.Semaphore(0)
        self._permits = threading.Semaphore(0)

    def hold(self):
        self._held = True

    def wait_until_held(self):
        """Returns once a batch is being held."""
        assert self._arrived.acquire(timeout=PATIENCE)
        self._arrived.release()

    def step(self, count=1):
        """Lets batches run. Returns once the one after them is being held."""
        for _ in range(count):
            assert self._arrived.acquire(timeout=PATIENCE)
            self._permits.release()
        self.wait_until_held()

    def resume(self):
        self._held = False
        self._permits.release()

    def run(self, batch):
        if self._held:
            self._arrived.release()
            assert self._permits.acquire(timeout=PATIENCE)
        if self.failure:
            raise self.failure
        assert 0 < len(batch) <= self.capacity.rows
        assert len(batch.outputs) == len(batch.params) <= self.capacity.outputs
        assert len(batch.adjustments) <= MAX_ADJUSTMENTS
        began = time.thread_time()  # so that a busy machine does not change the size of chunks
        self.batches.append(batch)
        pages = batch.pages[batch.first_page + batch.positions // PAGE_TOKENS]
        self._pages[pages, batch.positions % PAGE_TOKENS] = batch.tokens
        if self._sliding_window:
            self._slide(batch)
        if self.capacity.states:
            self._recur(batch)
        self._drawn = [self.script(self._history(batch, row)) for row in batch.outputs]
        if self.row_seconds * len(batch) > self.patience:
            raise StepAbandonedError
        seconds = self.row_seconds * len(batch) or time.thread_time() - began
        return Outcome(np.array(self._drawn, np.int32), {"cpu_dense": seconds})

    def set_patience(self, seconds):
        self.patience = seconds

    def draft(self, batch, depth, least=0.0):
        last = self.batches[-1]
        assert batch.positions.tolist() == last.positions[batch.sources].tolist()
        self.draft_batches.append((batch, depth))
        chains = np.zeros((len(batch.outputs), depth), np.int32)
        for chain, row in zip(chains, batch.outputs, strict=True):
            line = [*self._history(batch, row), batch.tokens[row]]
            end = min([*batch.first_page[batch.first_page > batch.first_page[row]], len(batch.pages)])
            assert len(line) + depth - 1 <= PAGE_TOKENS * (end - batch.first_page[row])
            for index in range(depth):
                chain[index] = self.script(line) ^ (not self.foresees(len(line)))
                line.append(chain[index])
        return Drafts(chains, np.full(chains.shape, 0.9, np.float32))

    def _slide(self, batch):
        def places(row, positions):
            pages = batch.sliding_pages[batch.first_page[row] + positions // PAGE_TOKENS]
            assert (pages >= 0).all()
            return pages, positions % PAGE_TOKENS

        self._caches[CacheKind.SLIDING][places(slice(None), batch.positions)] = batch.tokens
        for row in np.unique(batch.first_page, return_index=True)[1]:
            seen = np.arange(batch.positions[row] + 1)[-self._sliding_window :]
            assert (
                self._caches[CacheKind.SLIDING][places(row, seen)].tolist()
                == self._history(batch, row)[-self._sliding_window :]
            )

    def _recur(self, batch):
        """A state page is [checksum, the number of tentative tokens, those tokens]."""
        states = self._caches[CacheKind.STATE]
        row = 0
        touched = set()
        for rows, source, replay, target, tentative in batch.runs.tolist():
            past, logged, *log = states[source].tolist() if source >= 0 else (0, 0)
            assert 0 <= replay <= logged
            assert tentative <= min(rows, MAX_DRAFTS)
            assert target not in {-1, source, *touched}
            touched |= {source, target}
            history = self._history(batch, row + rows - 1)
            assert checksum(log[:replay], past) == checksum(history[:-rows])
            settled = len(history) - tentative
            states[target, : 2 + tentative] = checksum(history[:settled]), tentative, *history[settled:]
            row += rows
        assert row == len(batch)

    def _history(self, batch, row):
        first, position = batch.first_page[row], batch.positions[row]
        return self._pages[batch.pages[first : first + position // PAGE_TOKENS + 1]].ravel()[: position + 1].tolist()

    def read(self, buffer, rows):
        """Logits of 10 for the scripted token, and 0 for the others."""
        logits = np.zeros((rows, self._vocabulary), np.float32)
        logits[np.arange(rows), self._drawn[:rows]] = 10
        return logits

    def write(self, buffer, values):
        raise NotImplementedError

    def read_page(self, page, kind=CacheKind.FULL):
        return self._caches[kind][page].copy().view(np.uint8)

    def write_page(self, page, data, kind=CacheKind.FULL):
        self._caches[kind][page] = data.view(np.int64)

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
        self.events = []
        self._last = SimpleQueue()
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
