"""Brings a sequence's prefix from disk into the prefix cache, before the sequence starts."""

import logging
import time
from collections import deque
from concurrent.futures import Executor, Future, wait
from typing import Any, NamedTuple

from hotset.engine.kv.checkpoints import StateCheckpoints
from hotset.engine.kv.disk.folder import Folder
from hotset.engine.kv.disk.records import StoredState, chain, digests_of, page_name, state_name, state_position
from hotset.engine.kv.pages import Node, PageAllocator, PageTable, page_key, pages_for
from hotset.engine.kv.store import PageData
from hotset.plan.ops import PAGE_TOKENS

log = logging.getLogger(__name__)

READERS = 4  # threads
READ_AHEAD = 2 * READERS  # pages
STALL_SECONDS = 10  # after which a silent disk is given up, and the rest is prefilled


class Source(NamedTuple):
    """What all of a model's restores share."""

    folder: Folder
    root: bytes
    readers: Executor
    pages: PageAllocator
    checkpoints: StateCheckpoints | None  # None if the model needs none


class Offer(NamedTuple):
    """What the disk adds to the pages that are at hand."""

    pages: list[str]  # their names
    position: int = 0
    stored: StoredState | None = None  # the checkpoint at that position


class Restore:
    """One sequence's way back from disk. Other threads read and check the files, and the engine's files the pages.

    It holds the pages so far, as a running sequence would, so that none is evicted before the last has come.
    """

    def __init__(self, source: Source, keys: list[int], nodes: list[Node], position: int) -> None:
        """`nodes` are the full pages that are cached already, and `position` is where they let the sequence resume."""
        self._source = source
        self._keys = keys
        self._position = position
        self._table = PageTable()
        source.pages.skip_to(self._table, nodes, len(nodes) * PAGE_TOKENS)
        self._reads: deque[Future[list[PageData] | None]] = deque()
        self._unread: deque[str] = deque()
        self._offer = Offer([])
        self._lookup: Future[Offer] | None = None
        self._look_up()

    @property
    def missing(self) -> int:
        """The pages that its sequence has yet to take."""
        return pages_for(len(self._keys)) - len(self._table.pages)

    def serves(self, keys: list[int]) -> bool:
        """Says whether the next page that it would read is also one of another sequence's."""
        stop = (len(self._table.nodes) + 1) * PAGE_TOKENS
        return keys[:stop] == self._keys[:stop]

    def advance(self, deadline: float) -> bool:
        """Takes in what arrives until a `time.monotonic` deadline. Returns whether it is over."""
        while awaited := self._awaited():
            if not wait([awaited], max(deadline - time.monotonic(), 0)).done:
                return self._stalled()
            self._take()
            self._heard = time.monotonic()
            if self._heard > deadline and self._awaited():
                return False
        self._add_checkpoint()
        return True

    def close(self) -> None:
        """Lets go of its pages, which stay cached."""
        self._cancel_reads()
        self._source.pages.release(self._table)

    def _awaited(self) -> Future[Any] | None:
        return self._lookup or (self._reads[0] if self._reads else None)

    def _stalled(self) -> bool:
        if time.monotonic() - self._heard < STALL_SECONDS:
            return False
        log.warning(
            "%s has not answered for %d s, so the prompt is prefilled.", self._source.folder.path, STALL_SECONDS
        )
        return True

    def _look_up(self) -> None:
        self._cancel_reads()
        self._heard = time.monotonic()
        self._lookup = self._source.readers.submit(
            _find_offer, self._source, self._keys, self._table.nodes.copy(), self._position
        )

    def _take(self) -> None:
        """Takes in the look-up or the page that was awaited, and asks for more pages."""
        source = self._source
        if self._lookup:
            self._offer = self._lookup.result()
            self._unread = deque(self._offer.pages)
            self._lookup = None
        elif parts := self._reads.popleft().result():
            source.pages.append(self._table, self._keys, (len(self._table.nodes) + 1) * PAGE_TOKENS, parts[0])
        else:  # the page is damaged or gone, but a checkpoint before it may serve
            self._look_up()
        while self._unread and len(self._reads) < READ_AHEAD:
            self._reads.append(source.readers.submit(source.folder.read, self._unread.popleft()))

    def _cancel_reads(self) -> None:
        self._unread.clear()
        while self._reads:
            self._reads.pop().cancel()

    def _add_checkpoint(self) -> None:
        _, position, stored = self._offer
        source = self._source
        if stored is None:
            return
        checkpoints = source.checkpoints
        if checkpoints is not None and (checkpoint := checkpoints.add(self._table.nodes, self._keys, position)):
            checkpoint.replay = stored.replay
            checkpoint.state = stored.state
            checkpoint.sliding = stored.sliding
        if stored.last_page is not None and len(self._table.nodes) == position // PAGE_TOKENS:
            source.pages.append(self._table, self._keys, position, stored.last_page)


def _find_offer(source: Source, keys: list[int], nodes: list[Node], position: int) -> Offer:
    """Looks for the pages that follow `nodes`, and if need be reads the last checkpoint among them past `position`."""
    folder = source.folder
    digests = [source.root, *digests_of(source.root, nodes)]  # by the count of pages
    while len(digests) * PAGE_TOKENS <= len(keys):
        digest = chain(digests[-1], page_key(keys, len(digests) - 1, len(keys)))
        if not folder.has(page_name(digest)):
            break
        digests.append(digest)
    pages = [page_name(digest) for digest in digests[len(nodes) + 1 :]]
    if source.checkpoints is None:  # then only the end of an image has one, in the page after those
        if min(page_key(keys, len(digests) - 1, len(keys)), default=0) >= 0:
            return Offer(pages)
        position = max(position, (len(digests) - 1) * PAGE_TOKENS)

    names = folder.names("states")
    stop = min(len(keys), len(digests) * PAGE_TOKENS)
    for place in sorted({place for place in map(state_position, names) if position < place < stop}, reverse=True):
        full = place // PAGE_TOKENS
        name = state_name(place, digests[full], page_key(keys, full, place))
        if name in names and (parts := folder.read(name)):
            return Offer(pages[: max(full - len(nodes), 0)], place, StoredState.from_parts(parts))
    return Offer(pages if source.checkpoints is None else [])
