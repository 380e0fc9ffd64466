"""The staging ring: a little pinned RAM through which any amount of unpinned data reaches the card."""

from collections.abc import Callable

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

    def send(self, target: int, size: int, fill: Callable[[Bytes, int], object], unit: int = 1) -> None:
        """Queue `size` bytes on the copy stream. `fill(piece, start)` supplies them, in multiples of `unit`."""
        step = len(self._halves[0][0]) // unit * unit
        for start in range(0, size, step):
            self._halves.reverse()
            half, emptied = self._halves[0]
            piece = half[: min(step, size - start)]
            self._device.await_event(emptied)
            fill(piece, start)
            self._device.upload(target + start, piece, Stream.COPY)
            self._device.record(emptied, Stream.COPY)

    def send_array(self, target: int, data: Bytes) -> None:
        self.send(target, len(data), lambda piece, start: np.copyto(piece, data[start : start + len(piece)]))
