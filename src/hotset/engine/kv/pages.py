"""The KV pool and the prefix cache over it.

Cached pages form a tree. Each is keyed by its tokens under the page before it, which chains the keys as a chained hash
would, with no collisions. A page in the tree never changes. It is in use, idle in the pool, or saved in RAM.

Whoever uses a page uses its ancestors, and lets go of them later. So a page always goes idle, is evicted and is
forgotten before its parent, and only leaves ever leave the tree.
"""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import Backend
from hotset.plan.ops import PAGE_TOKENS

Key = tuple[int, ...]
NOWHERE = -1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_key(tokens: list[int], index: int, stop: int) -> Key:
    """The tokens of one page that lie before position `stop`."""
    return tuple(tokens[index * PAGE_TOKENS : min((index + 1) * PAGE_TOKENS, stop)])


def common_length(first: Key, second: Key) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


class Children:
    """The pages that follow one page, by their tokens. Keys are also kept sorted, so that similar ones are adjacent."""

    __slots__ = ("_keys", "nodes")

    def __init__(self) -> None:
        self.nodes: dict[Key, Node] = {}
        self._keys: list[Key] = []

    def add(self, key: Key) -> "Node":
        insort(self._keys, key)
        self.nodes[key] = node = Node(key, self)
        return node

    def remove(self, key: Key) -> None:
        del self._keys[bisect_left(self._keys, key)]
        del self.nodes[key]

    def nearest(self, key: Key) -> "Node | None":
        """The one whose key has the longest beginning in common with `key`."""
        at = bisect_left(self._keys, key)
        neighbours = self._keys[max(at - 1, 0) : at + 1]
        return self.nodes[max(neighbours, key=lambda other: common_length(other, key))] if neighbours else None


@dataclass(eq=False, slots=True)
class Node:
    key: Key  # short for the page that a sequence ended in, which is copied and never shared
    siblings: Children  # its parent's
    page: int = NOWHERE
    users: int = 0
    children: Children = field(default_factory=Children)

    @property
    def forgotten(self) -> bool:
        return self.siblings.nodes.get(self.key) is not self


class Found(NamedTuple):
    """What is cached of a sequence, without its last token, whose logits are needed."""

    nodes: list[Node]  # the last may match only in part
    reach: int
    diverged_at: int | None  # where it parts from the nearest cached sequence; None if it only extends that


@dataclass(slots=True)
class PageTable:
    """One sequence's pages. The first len(nodes) belong to the tree, and the rest to it alone."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    nodes: list[Node] = field(default_factory=list)
    length: int = 0  # positions whose KV is stored


class PagePool:
    """Only the engine's thread may change it. Callers take no more pages than are `available`."""

    def __init__(self, backend: Backend, saved_limit: int) -> None:
        self._backend = backend
        self._saved_limit = saved_limit  # pages
        self._roots = Children()
        # Taken from the end, low pages first, so that RAM is committed only as far as it is needed.
        self.free = list(reversed(range(backend.capacity.pages)))
        self.idle: OrderedDict[Node, None] = OrderedDict()  # oldest first
        self.saved: OrderedDict[Node, NDArray[np.uint8]] = OrderedDict()
        self.saves = self.restores = 0

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def in_use(self, tokens: list[int]) -> list[Node]:
        """The first pages of a new sequence that others are using, and that so would cost nothing."""
        nodes: list[Node] = []
        children = self._roots
        while (node := children.nodes.get(page_key(tokens, len(nodes), len(tokens) - 1))) and node.users:
            nodes.append(node)
            children = node.children
        return nodes

    def find(self, lease: PageTable, tokens: list[int]) -> Found:
        nodes, children = lease.nodes.copy(), self._children(lease)
        while len(key := page_key(tokens, len(nodes), len(tokens) - 1)) == PAGE_TOKENS and key in children.nodes:
            nodes.append(children.nodes[key])
            children = nodes[-1].children
        if (nearest := children.nearest(page_key(tokens, len(nodes), len(tokens)))) is None:
            return Found(nodes, len(nodes) * PAGE_TOKENS, None)
        common = common_length(nearest.key, key)
        reach = len(nodes) * PAGE_TOKENS + common
        parts = common < len(nearest.key) and nearest.key[common] != tokens[reach]
        return Found([*nodes, nearest], reach, reach if parts else None)

    def skip_to(self, lease: PageTable, nodes: list[Node], position: int) -> None:
        """Take what `find` has just found, up to a position beyond the lease's length."""
        full = position // PAGE_TOKENS
        for node in nodes[len(lease.nodes) : full]:
            self._drop_own_pages(lease)
            self._use(lease, node)
        if position % PAGE_TOKENS:
            # Read first: making room may evict this very page.
            last = nodes[full]
            data = self.saved[last] if last.page == NOWHERE else self._backend.read_page(last.page)
            self.grow(lease, position)
            self._backend.write_page(lease.pages[full], data)
        lease.length = position

    def grow(self, lease: PageTable, length: int) -> None:
        if (count := pages_for(length) - len(lease.pages)) > 0:
            lease.pages.extend(self._take(count))

    def trim(self, lease: PageTable) -> None:
        """Take back the pages that hold only rejected drafts."""
        while (len(lease.pages) - 1) * PAGE_TOKENS >= lease.length:
            self.free.append(lease.pages.pop())

    def publish(self, lease: PageTable, tokens: list[int]) -> None:
        """Share the pages that have filled."""
        while (len(lease.nodes) + 1) * PAGE_TOKENS <= lease.length:
            self._insert(lease, page_key(tokens, len(lease.nodes), lease.length))

    def release(self, lease: PageTable, tokens: list[int] | None) -> None:
        """Empty a lease. What it stored stays cached if its `tokens` are given."""
        if tokens is not None:
            self.publish(lease, tokens)
            key = page_key(tokens, len(lease.nodes), lease.length)
            nearest = self._children(lease).nearest(key)
            covered = nearest is not None and len(nearest.key) > len(key) == common_length(nearest.key, key)
            if key and not covered:
                self._insert(lease, key)
        self._drop_own_pages(lease)
        for node in reversed(lease.nodes):
            node.users -= 1
            if not node.users:
                self.idle[node] = None
        del lease.nodes[:], lease.pages[:]
        lease.length = 0

    def close(self) -> None:
        """Give back the store's RAM."""
        self.saved.clear()

    def _children(self, lease: PageTable) -> Children:
        return lease.nodes[-1].children if lease.nodes else self._roots

    def _drop_own_pages(self, lease: PageTable) -> None:
        while len(lease.pages) > len(lease.nodes):
            self.free.append(lease.pages.pop())

    def _use(self, lease: PageTable, node: Node) -> None:
        if node.page == NOWHERE:
            data = self.saved.pop(node)  # first, so that the page it displaces finds room
            [node.page] = self._take(1)
            self._backend.write_page(node.page, data)
            self.restores += 1
        self.idle.pop(node, None)
        node.users += 1
        lease.nodes.append(node)
        lease.pages.append(node.page)

    def _insert(self, lease: PageTable, key: Key) -> None:
        """Hand the lease's first own page to the tree, or swap it for an equal one that is there."""
        index, siblings = len(lease.nodes), self._children(lease)
        node = siblings.nodes.get(key)
        if node is None:
            for length in range(1, len(key) if siblings.nodes else 0):
                if outgrown := siblings.nodes.get(key[:length]):
                    self._forget(outgrown)
            node = siblings.add(key)
        if node.page == NOWHERE:
            self.saved.pop(node, None)
            node.page = lease.pages[index]
        else:
            self.idle.pop(node, None)
            self.free.append(lease.pages[index])
            lease.pages[index] = node.page
        node.users += 1
        lease.nodes.append(node)

    def _take(self, count: int) -> list[int]:
        """Free pages, and then the oldest idle ones, of which as many are saved as RAM has room for."""
        pages = [self.free.pop() for _ in range(min(count, len(self.free)))]
        evicted = [self.idle.popitem(last=False)[0] for _ in range(count - len(pages))]
        for node in evicted:
            pages.append(node.page)
            node.page = NOWHERE
        for _ in range(len(self.saved) + len(evicted) - self._saved_limit):
            self._forget(next(iter(self.saved)) if self.saved else evicted.pop(0))
        self.saved.update(zip(evicted, self._backend.read_pages(pages[count - len(evicted) :]), strict=True))
        self.saves += len(evicted)
        return pages

    def _forget(self, node: Node) -> None:
        node.siblings.remove(node.key)
        self.saved.pop(node, None)
        if node.page != NOWHERE:
            del self.idle[node]
            self.free.append(node.page)
