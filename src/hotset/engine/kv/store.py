"""Where cached pages go when they are evicted from the KV cache."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

PageData = NDArray[np.uint8]
K = TypeVar("K", bound=Hashable)


class PageStore(Protocol[K]):
    """Holds copies of up to `limit` pages. It evicts none by itself: the allocator discards some to make space."""

    limit: int

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[K]:
        """Yields the keys, oldest first."""

    def put(self, key: K, data: PageData) -> None: ...

    def get(self, key: K) -> PageData: ...

    def discard(self, key: K) -> None:
        """Removes a page, if it is there."""

    def close(self) -> None: ...


class RamStore(Generic[K]):
    """A `PageStore` in RAM."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._pages: OrderedDict[K, PageData] = OrderedDict()

    def __len__(self) -> int:
        return len(self._pages)

    def __iter__(self) -> Iterator[K]:
        return iter(self._pages)

    def put(self, key: K, data: PageData) -> None:
        self._pages[key] = data

    def get(self, key: K) -> PageData:
        return self._pages[key]

    def discard(self, key: K) -> None:
        self._pages.pop(key, None)

    def close(self) -> None:
        self._pages.clear()
