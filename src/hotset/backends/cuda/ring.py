"""The staging ring: a little pinned RAM through which any amount of unpinned data reaches the card."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from hotset.backends.cuda.device import Device, Stream

Bytes = NDArray[np.uint8]


class Ring:
    """Two halves, one being filled while the other crosses the link. Narrow windows use it whole, in between."""

    def __init__(self, device: Device, size: int) -> None:
        self.memory = device.allocate_mapped(size)
        self._device = device
        self._halves = [(half, device.event()) for half in self.memory.array[: size // 2 * 2].reshape(2, -1)]

    def send(self, target: int, size: int, fill: Callable[[Bytes, int], object]) -> None:
        """Queue `size` bytes on the copy stream. `fill(piece, start)` supplies them."""
        step = len(self._halves[0][0])
        for start in range(0, size, step):
            with self._next_half() as half:
                fill(piece := half[: size - start], start)
                self._device.upload(target + start, piece, Stream.COPY)

    def send_array(self, target: int, data: Bytes) -> None:
        self.send(target, len(data), lambda piece, start: np.copyto(piece, data[start : start + len(piece)]))

    def scatter(
        self, items: list[int], targets: list[int], size: int, fill: Callable[[list[int], Bytes], object]
    ) -> None:
        """Queue `size` bytes for each item, to its target. `fill(some, rows)` supplies those of some, a row each."""
        step = len(self._halves[0][0]) // size
        for start in range(0, len(items), step):
            with self._next_half() as half:
                some = items[start : start + step]
                fill(some, rows := half[: len(some) * size].reshape(-1, size))
                for target, row in zip(targets[start:], rows, strict=False):
                    self._device.upload(target, row, Stream.COPY)

    @contextmanager
    def _next_half(self) -> Iterator[Bytes]:
        self._halves.reverse()
        half, emptied = self._halves[0]
        self._device.await_event(emptied)
        yield half
        self._device.record(emptied, Stream.COPY)
