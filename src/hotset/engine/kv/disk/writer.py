"""The thread that writes finished sequences and replies to disk.

It works flat out while no request is open, and otherwise keeps to a small share of the time. Only the engine's thread
may read the KV cache, so the writer sends it errands, which it runs between steps.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from hotset.engine.kv.checkpoints import INTERVAL, StateCheckpoint
from hotset.engine.kv.disk.folder import Folder
from hotset.engine.kv.disk.records import StoredState, digests_of, page_name, state_name
from hotset.engine.kv.pages import Key, Node, PageAllocator
from hotset.engine.kv.states import StateAllocator
from hotset.engine.kv.store import PageData
from hotset.host.topology import allowed_cpus
from hotset.plan.ops import PAGE_TOKENS

log = logging.getLogger(__name__)

BUSY_SHARE = 0.005  # of the time while requests are open. The pool has every core, so all of it may delay a step
FLUSH_SECONDS = 10
ERRAND_BYTES = 8 << 20  # a request that arrives waits for one errand at most
ONE_SEQUENCE_SHARE = 0.6  # of the bound, for its pages; with more it would evict its own checkpoints, and itself
MAX_TRAILS = 32
MAX_REPLIES = 256
TOUCHES = 64  # between two pauses

T = TypeVar("T")


class _StoppedError(Exception):
    """The engine has gone, so an errand will not be run."""


@dataclass(eq=False)
class Trail:
    """What a sequence left in the prefix cache."""

    nodes: list[Node]  # its full pages,
    tail: Key  # and the keys after them
    prompt_length: int
    time: int = field(default_factory=time.time_ns)
    begun: bool = False
    written: bool = False

    def extends(self, other: "Trail") -> bool:
        return len(other.nodes) <= len(self.nodes) and self.nodes[len(other.nodes) - 1] is other.nodes[-1]

    def passes(self, checkpoint: StateCheckpoint) -> bool:
        full = checkpoint.position // PAGE_TOKENS
        if not 0 < full <= len(self.nodes) or self.nodes[full - 1] is not checkpoint.node:
            return False
        key = self.nodes[full].key if full < len(self.nodes) else self.tail
        return key[: len(checkpoint.tail)] == checkpoint.tail

    def stamp(self, page: int) -> int:
        """Later pages count as older, so that a sequence is evicted from its end."""
        return self.time - 1000 * page


class Writer:
    """Owns the thread. `add_reply` is for any thread, and the other public members for the engine's."""

    def __init__(
        self,
        folder: Folder,
        root: bytes,
        pages: PageAllocator,
        states: StateAllocator | None,
        page_bytes: int,
        wake: Callable[[], None],
    ) -> None:
        """`wake` rouses the engine's thread, if it sleeps."""
        self._folder = folder
        self._root = root
        self._pages = pages
        self._states = states
        self._page_bytes = page_bytes
        self._wake = wake
        self._changed = threading.Condition()  # guards the next four
        self._trails: list[Trail] = []  # oldest first
        self._replies: deque[tuple[str, Callable[[], PageData]]] = deque(maxlen=MAX_REPLIES)
        self._flushing = False
        self._stopped = False
        self._idle = threading.Event()
        self._idle.set()
        self._errands: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()  # None: the thread has ended
        self._answers: SimpleQueue[tuple[Any, float] | None] = SimpleQueue()  # with the seconds that each took
        self._errand_seconds = 0.0
        self._warned = False
        self._thread = threading.Thread(target=self._main, name="hotset-disk-write", daemon=True)
        self._thread.start()

    @property
    def has_errand(self) -> bool:
        return not self._errands.empty()

    def add(self, trail: Trail) -> None:
        """Has a trail written, in place of those that it extends."""
        with self._changed:
            kept = [old for old in self._trails if not (trail.extends(old) or old.nodes[0].forgotten)]
            self._trails = [*kept, trail][-MAX_TRAILS:]
            self._changed.notify()

    def add_reply(self, name: str, contents: Callable[[], PageData]) -> None:
        with self._changed:
            self._replies.append((name, contents))
            self._changed.notify()

    def set_busy(self, busy: bool) -> None:
        """Says whether any request is open. After this, look at `has_errand` before sleeping."""
        if busy:
            self._idle.clear()
        else:
            self._idle.set()

    def run_errand(self, timeout: float = 0) -> bool:
        """Runs the next errand. Returns False if none came."""
        try:
            errand = self._errands.get(timeout=timeout)
        except Empty:
            return False
        if errand is None:
            return False
        began = time.perf_counter()
        answer = errand()
        self._answers.put((answer, time.perf_counter() - began))
        return True

    def flush(self) -> None:
        """Writes what is pending, the newest first, for up to FLUSH_SECONDS."""
        with self._changed:
            self._flushing = True
            for trail in self._trails:
                trail.begun = trail.written and not self._states  # their last checkpoints are still to write
            self._changed.notify()
        self._idle.set()
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._thread.is_alive() and self.run_errand(max(deadline - time.monotonic(), 0)):
            if time.monotonic() > deadline:
                break
        if time.monotonic() > deadline:
            log.warning("Some of the prefix cache was not written to disk in %d s, and is lost.", FLUSH_SECONDS)

    def close(self) -> None:
        """Ends the thread after the file in hand, for which it waits only briefly."""
        with self._changed:
            self._stopped = True
            self._trails = []
            self._changed.notify()
        self._answers.put(None)
        self._idle.set()
        self._thread.join(0.5)

    def _main(self) -> None:
        try:
            with suppress(OSError):
                os.sched_setaffinity(0, allowed_cpus())  # whoever started it may be pinned
            while work := self._next_work():
                self._paced(work)
        except _StoppedError:
            pass
        except Exception:
            log.exception("The prefix cache is no longer written to disk")
        finally:
            self._errands.put(None)

    def _next_work(self) -> Iterator[None] | None:
        with self._changed:
            while not self._stopped:
                if self._replies:
                    return self._write_replies()
                if trail := next((trail for trail in reversed(self._trails) if not trail.begun), None):
                    trail.begun = True
                    return self._write_trail(trail, last=self._flushing)
                if self._flushing:
                    break
                self._changed.wait()
        return None

    def _paced(self, work: Iterator[None]) -> None:
        """Does some work, and at each of its yields rests for as long as BUSY_SHARE asks."""
        flushing = self._flushing
        spent = time.thread_time() + self._errand_seconds
        try:
            for _ in work:
                before, spent = spent, time.thread_time() + self._errand_seconds
                self._idle.wait((spent - before) / BUSY_SHARE)
                if self._stopped or self._flushing != flushing:  # a flush starts again from the newest
                    return
        except OSError as error:
            if not self._warned:
                log.warning(
                    "Cannot write the prefix cache to %s (%s), so new prompts may be cached in RAM only.",
                    self._folder.path,
                    error.strerror or "another process holds its lock",
                )
            self._warned = True

    def _write_replies(self) -> Iterator[None]:
        while self._replies:
            name, contents = self._replies.popleft()
            self._folder.write(name, [contents()], time.time_ns())
            yield

    def _write_trail(self, trail: Trail, last: bool) -> Iterator[None]:
        nodes = trail.nodes[: int(self._folder.limit * ONE_SEQUENCE_SHARE) // self._page_bytes]
        missing: deque[int] = deque()
        for index, digest in enumerate(digests_of(self._root, nodes)):
            if not self._folder.touch(page_name(digest), trail.stamp(index)):
                missing.append(index)
            if index % TOUCHES == TOUCHES - 1:
                yield
        while missing:
            count = max(ERRAND_BYTES // self._page_bytes, 1) if self._idle.is_set() else 1
            indices = [missing.popleft() for _ in range(min(count, len(missing)))]
            copies = self._ask(partial(self._copy_pages, [nodes[index] for index in indices]))
            for index, data in zip(indices, copies, strict=True):
                if data is None:  # RAM has forgotten it, and so all that follow
                    del nodes[index:]
                    missing.clear()
                    break
                self._folder.write(page_name(nodes[index].digest), [data], trail.stamp(index))
                yield
            yield from self._write_replies()
        if self._states:
            yield from self._write_checkpoints(self._states, trail, len(nodes), last)
        elif len(nodes) == len(trail.nodes):
            self._write_image_end(trail)
        trail.written = True

    def _write_checkpoints(self, states: StateAllocator, trail: Trail, pages: int, last: bool) -> Iterator[None]:
        """Writes the checkpoints within a trail's first pages that lie far enough apart.

        Each turn leaves several, which are large and soon outgrown. So those for the next turn wait for the `last`
        call: the one at the end of the reply, and the one before the reply, for a template that rewrites it.
        """
        found = self._ask(lambda: [checkpoint for checkpoint in states.checkpoints if trail.passes(checkpoint)])
        found = sorted((each for each in found if each.position // PAGE_TOKENS <= pages), key=lambda c: c.position)
        in_prompt = [checkpoint for checkpoint in found if checkpoint.position < trail.prompt_length]
        for_next_turn = in_prompt[-1:] + found[-1:] if last else []
        written = 0  # the position of the latest on disk
        for checkpoint in found:
            full = checkpoint.position // PAGE_TOKENS
            name = state_name(checkpoint.position, trail.nodes[full - 1].digest, checkpoint.tail)
            if not self._folder.touch(name, trail.stamp(full)):
                if checkpoint.position - written < INTERVAL * states.spacing and checkpoint not in for_next_turn:
                    continue
                stored = self._ask(partial(self._copy_checkpoint, checkpoint))
                if stored is None:
                    continue
                self._folder.write(name, stored.parts(), trail.stamp(full))
                yield
            written = checkpoint.position

    def _write_image_end(self, trail: Trail) -> None:
        """Writes a last page that is not full if an image ends in it, or the tower would run again for those few rows.

        It goes as a checkpoint with no state.
        """
        if rows := max((index + 1 for index, key in enumerate(trail.tail) if key < 0), default=0):
            full = len(trail.nodes)
            end = StateCheckpoint(full * PAGE_TOKENS + rows, trail.nodes[-1], trail.tail[:rows], before=None)
            name = state_name(end.position, trail.nodes[-1].digest, end.tail)
            if self._folder.touch(name, trail.stamp(full)):
                return
            if stored := self._ask(partial(self._copy_checkpoint, end)):
                self._folder.write(name, stored.parts(), trail.stamp(full))

    def _ask(self, errand: Callable[[], T]) -> T:
        self._errands.put(errand)
        if self._idle.is_set():
            self._wake()
        answer = self._answers.get()  # `close` ends the wait
        if answer is None:
            raise _StoppedError
        result: T = answer[0]
        self._errand_seconds += answer[1]
        return result

    def _copy_pages(self, nodes: list[Node]) -> list[PageData | None]:
        return [None if node.forgotten else self._pages.read(node) for node in nodes]

    def _copy_checkpoint(self, checkpoint: StateCheckpoint) -> StoredState | None:
        last_page = None
        if checkpoint.tail:
            node = checkpoint.node.children.nearest(checkpoint.tail) if checkpoint.node else None
            if node is None or node.key[: len(checkpoint.tail)] != checkpoint.tail:
                return None
            last_page = self._pages.read(node)
        return StoredState(checkpoint.replay, checkpoint.state, last_page, checkpoint.sliding)
