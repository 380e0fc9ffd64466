"""The page allocator of the KV cache, and the prefix cache over it.

Cached pages form a tree. Each is filed under the page before it by the keys of its positions (`Prompt.keys`), which
does what a chained hash would, with no collisions. A page in the tree never changes. It is in use, idle in the KV
cache, or saved in the store.

Whoever uses a page uses its ancestors, and lets go of them later. So a page always goes idle, is evicted and is
forgotten before its parent, and only leaves ever leave the tree.
"""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from hotset.backends.base import Backend
from hotset.engine.kv.store import PageData, PageStore
from hotset.plan.ops import PAGE_TOKENS, CacheKind

Key = tuple[int, ...]  # of a page: the keys of its positions
NOWHERE = -1
# Pages. A GPU copies many on several threads, but meanwhile RAM holds both them and those that they evict.
RESTORED_TOGETHER = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_key(keys: list[int], index: int, stop: int) -> Key:
    """Returns the keys of one page that lie before position `stop`."""
    return tuple(keys[index * PAGE_TOKENS : min((index + 1) * PAGE_TOKENS, stop)])


def common_length(first: Key, second: Key) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


class Children:
    """The pages that follow one page, by key. Keys are also kept sorted, so that similar ones are adjacent."""

    __slots__ = ("_keys", "nodes")

    def __init__(self) -> None:
        self.nodes: dict[Key, Node] = {}
        self._keys: list[Key] = []

    def add(self, key: Key) -> "Node":
        insort(self._keys, key)
        node = Node(key, siblings=self)
        self.nodes[key] = node
        return node

    def remove(self, key: Key) -> None:
        del self._keys[bisect_left(self._keys, key)]
        del self.nodes[key]

    def nearest(self, key: Key) -> "Node | None":
        """Returns the page whose key has the longest beginning in common with `key`."""
        index = bisect_left(self._keys, key)
        neighbours = self._keys[max(index - 1, 0) : index + 1]
        return self.nodes[max(neighbours, key=lambda other: common_length(other, key))] if neighbours else None


@dataclass(eq=False, slots=True)
class Node:
    """A page in the tree."""

    key: Key  # short for the page that a sequence ended in, which is copied and never shared
    siblings: Children  # its parent's
    page: int = NOWHERE
    users: int = 0
    children: Children = field(default_factory=Children)
    digest: bytes = b""  # its name on disk, once that has been needed

    @property
    def forgotten(self) -> bool:
        return self.siblings.nodes.get(self.key) is not self


class Found(NamedTuple):
    """The cached pages of a sequence, without its last token, whose logits are needed."""

    nodes: list[Node]  # the last may match only in part
    length: int
    diverged_at: int | None  # where it parts from the nearest cached sequence; None if it only extends that


@dataclass(slots=True)
class PageTable:
    """One sequence's pages. The first len(nodes) belong to the tree, and the rest to it alone."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    nodes: list[Node] = field(default_factory=list)


class PageAllocator:
    """Hands out full-attention pages and keeps the tree, for `KvManager`. Nothing else changes a `PageTable`."""

    def __init__(self, backend: Backend, store: PageStore[Node]) -> None:
        self._backend = backend
        self._roots = Children()
        # Taken from the end, low pages first, so that RAM is committed only as far as it is needed.
        self.free = list(reversed(range(backend.capacity.pages)))
        self.idle: OrderedDict[Node, None] = OrderedDict()  # oldest first
        self.saved = store
        self.saves = 0
        self.restores = 0

    def in_use(self, keys: list[int]) -> list[Node]:
        """Returns the first pages of a new sequence that others are using."""
        nodes: list[Node] = []
        children = self._roots
        while True:
            node = children.nodes.get(page_key(keys, len(nodes), len(keys) - 1))
            if node is None or not node.users:
                return nodes
            nodes.append(node)
            children = node.children

    def find(self, table: PageTable, keys: list[int]) -> Found:
        """Follows the tree from the table's last shared page, for as long as it matches."""
        nodes = table.nodes.copy()
        children = self._children(table)
        key = page_key(keys, len(nodes), len(keys) - 1)
        while len(key) == PAGE_TOKENS and key in children.nodes:
            nodes.append(children.nodes[key])
            children = nodes[-1].children
            key = page_key(keys, len(nodes), len(keys) - 1)
        nearest = children.nearest(page_key(keys, len(nodes), len(keys)))
        if nearest is None:
            return Found(nodes, len(nodes) * PAGE_TOKENS, diverged_at=None)
        common = common_length(nearest.key, key)
        length = len(nodes) * PAGE_TOKENS + common
        diverges = common < len(nearest.key) and nearest.key[common] != keys[length]
        return Found([*nodes, nearest], length, diverged_at=length if diverges else None)

    def skip_to(self, table: PageTable, nodes: list[Node], position: int) -> None:
        """Gives a table the pages that `find` has just found, up to a position beyond those that it has computed."""
        full = position // PAGE_TOKENS
        for start in range(len(table.nodes), full, RESTORED_TOGETHER):
            self._drop_own_pages(table)
            self._use(table, nodes[start : min(start + RESTORED_TOGETHER, full)])
        if position % PAGE_TOKENS:
            # Read first: taking a page may evict this very one.
            data = self.read(nodes[full])
            if len(table.pages) <= full:
                self.grow(table, full + 1 - len(table.pages))
            self._backend.write_page(table.pages[full], data)

    def read(self, node: Node) -> PageData:
        """Returns a cached page's bytes, wherever it lies. They must not be changed."""
        return self.saved.get(node) if node.page == NOWHERE else self._backend.read_page(node.page)

    def append(self, table: PageTable, keys: list[int], length: int, data: PageData) -> None:
        """Adds a page of these bytes, which ends at `length`, to a table that has none of its own, and publishes it."""
        self.grow(table, 1)
        self._backend.write_page(table.pages[-1], data)
        self.publish_all(table, keys, length)

    def grow(self, table: PageTable, count: int) -> None:
        table.pages.extend(self._take(count))

    def trim(self, table: PageTable, length: int) -> None:
        """Takes back the pages that lie wholly past `length`."""
        while (len(table.pages) - 1) * PAGE_TOKENS >= length:
            self.free.append(table.pages.pop())

    def publish(self, table: PageTable, keys: list[int], length: int) -> None:
        """Puts the pages that the first `length` positions fill into the tree."""
        while (len(table.nodes) + 1) * PAGE_TOKENS <= length:
            self._insert(table, page_key(keys, len(table.nodes), length))

    def publish_all(self, table: PageTable, keys: list[int], length: int) -> None:
        """Publishes a finished sequence, with its part of a last page unless a longer one there begins the same."""
        self.publish(table, keys, length)
        key = page_key(keys, len(table.nodes), length)
        nearest = self._children(table).nearest(key)
        covered = nearest is not None and len(nearest.key) > len(key) == common_length(nearest.key, key)
        if key and not covered:
            self._insert(table, key)

    def release(self, table: PageTable) -> None:
        """Empties a table. Its published pages stay cached."""
        self._drop_own_pages(table)
        for node in reversed(table.nodes):
            node.users -= 1
            if not node.users:
                self.idle[node] = None
        del table.nodes[:]
        del table.pages[:]

    def _children(self, table: PageTable) -> Children:
        return table.nodes[-1].children if table.nodes else self._roots

    def _drop_own_pages(self, table: PageTable) -> None:
        while len(table.pages) > len(table.nodes):
            self.free.append(table.pages.pop())

    def _use(self, table: PageTable, nodes: list[Node]) -> None:
        for node in nodes:
            self.idle.pop(node, None)
        if absent := [node for node in nodes if node.page == NOWHERE]:
            self._restore(absent)
        for node in nodes:
            node.users += 1
            table.nodes.append(node)
            table.pages.append(node.page)

    def _restore(self, nodes: list[Node]) -> None:
        copies = [self.saved.get(node) for node in nodes]
        for node in nodes:
            self.saved.discard(node)  # first, so that the store has space for the pages that these evict
        pages = self._take(len(nodes))
        self._backend.write_pages(pages, copies, CacheKind.FULL)
        for node, page in zip(nodes, pages, strict=True):
            node.page = page
        self.restores += len(nodes)

    def _insert(self, table: PageTable, key: Key) -> None:
        """Hands the table's first own page to the tree, or swaps it for an equal one that is there."""
        index = len(table.nodes)
        siblings = self._children(table)
        node = siblings.nodes.get(key)
        if node is None:
            self._forget_outgrown(siblings, key)
            node = siblings.add(key)
        if node.page == NOWHERE:
            self.saved.discard(node)
            node.page = table.pages[index]
        else:
            self.idle.pop(node, None)
            self.free.append(table.pages[index])
            table.pages[index] = node.page
        node.users += 1
        table.nodes.append(node)

    def _take(self, count: int) -> list[int]:
        """Takes free pages, and then the oldest idle ones, of which as many are saved as the store can hold."""
        pages = [self.free.pop() for _ in range(min(count, len(self.free)))]
        evicted = [self.idle.popitem(last=False)[0] for _ in range(count - len(pages))]
        for node in evicted:
            pages.append(node.page)
            node.page = NOWHERE
        for _ in range(len(self.saved) + len(evicted) - self.saved.limit):
            self._forget(next(iter(self.saved)) if self.saved else evicted.pop(0))
        copies = self._backend.read_pages(pages[count - len(evicted) :])
        for node, data in zip(evicted, copies, strict=True):
            self.saved.put(node, data)
        self.saves += len(evicted)
        return pages

    def _forget_outgrown(self, siblings: Children, key: Key) -> None:
        """Forgets the short pages whose keys are a beginning of this one."""
        if siblings.nodes:
            for length in range(1, len(key)):
                if outgrown := siblings.nodes.get(key[:length]):
                    self._forget(outgrown)

    def _forget(self, node: Node) -> None:
        node.siblings.remove(node.key)
        self.saved.discard(node)
        if node.page != NOWHERE:
            del self.idle[node]
            self.free.append(node.page)
