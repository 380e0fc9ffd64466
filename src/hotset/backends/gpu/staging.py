"""The staging ring: a little pinned RAM through which any amount of unpinned data crosses the link."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu.device import Device, Stream
from hotset.weights.tensor import Tensor

Bytes = NDArray[np.uint8]

_LANES = 8  # one thread copies RAM at a fraction of the link's rate


@dataclass
class Stretch:
    """`size` adjacent bytes of a file, from byte `start` of `first` on."""

    first: Tensor
    start: int
    size: int = 0
    parts: list[tuple[int, slice]] = field(default_factory=list)  # an address on the GPU, and its bytes among these


class StagingBuffer:
    """Only its owner's thread calls the device. Narrow batches use the memory whole, between these calls."""

    def __init__(self, device: Device, size: int) -> None:
        self.memory = device.allocate_mapped(size)
        self._device = device
        self._halves, self._lanes = (
            [(part, device.event()) for part in self.memory.array[: size // count * count].reshape(count, -1)]
            for count in (2, _LANES)
        )

    def scatter(
        self, items: list[int], targets: list[int], size: int, fill: Callable[[list[int], Bytes], object]
    ) -> None:
        """Queue `size` bytes for each item, to its target. `fill(some, rows)` supplies those of some, a row each.

        One half of the ring is filled while the other crosses the link.
        """
        step = len(self._halves[0][0]) // size
        for start in range(0, len(items), step):
            self._halves.reverse()
            half, emptied = self._halves[0]
            self._device.await_event(emptied)
            some = items[start : start + step]
            fill(some, rows := half[: len(some) * size].reshape(-1, size))
            for target, row in zip(targets[start:], rows, strict=False):
                self._device.upload(target, row, Stream.COPY)
            self._device.record(emptied, Stream.COPY)

    def load(self, places: Iterable[tuple[Tensor, int]]) -> None:
        """Bring each tensor from its file to its address. Those given in the file's order are read together."""
        reading: deque[tuple[Future[None], Stretch, Bytes, object]] = deque()

        def send_oldest() -> None:
            read, stretch, lane, emptied = reading.popleft()
            read.result()
            for target, part in stretch.parts:
                self._device.upload(target, lane[part], Stream.COPY)
            self._device.record(emptied, Stream.COPY)

        with self._helpers() as threads:
            stretches = _stretches(places, len(self._lanes[0][0]))
            for stretch, (lane, emptied) in zip(stretches, cycle(self._lanes)):
                self._device.await_event(emptied)
                read = threads.submit(stretch.first.read_into, lane[: stretch.size], stretch.start)
                reading.append((read, stretch, lane, emptied))
                if len(reading) == _LANES:
                    send_oldest()
            while reading:
                send_oldest()

    def fetch(self, sources: Sequence[int], size: int) -> list[Bytes]:
        """Copies of `size` bytes from each address. Most of the time goes to the first touch of their new pages."""
        copies, step = [np.empty(size, np.uint8) for _ in sources], len(self._lanes[0][0])
        pieces = [
            (source + start, copy[start : start + step])
            for source, copy in zip(sources, copies, strict=True)
            for start in range(0, size, step)
        ]
        copying: deque[Future[None]] = deque()
        with self._helpers() as threads:
            for (source, piece), (lane, _) in zip(pieces, cycle(self._lanes)):
                if len(copying) == _LANES:
                    copying.popleft().result()
                self._device.download(lane[: len(piece)], source)
                copying.append(threads.submit(np.copyto, piece, lane[: len(piece)]))
        return copies

    @contextmanager
    def _helpers(self) -> Iterator[ThreadPoolExecutor]:
        """A thread for each lane, with the whole ring to themselves. They would inherit a pinned caller's one CPU."""
        self._device.finish()
        cpus = os.sched_getaffinity(os.getpid())
        with ThreadPoolExecutor(_LANES, "hotset-copy", os.sched_setaffinity, (0, cpus)) as threads:
            yield threads
        self._device.finish()


def _stretches(places: Iterable[tuple[Tensor, int]], most: int) -> Iterator[Stretch]:
    """A stretch holds parts of only one of the file's tensors, so that an error can name it."""
    stretch = None
    for tensor, address in places:
        done, size = 0, tensor.nbytes
        while done < size:
            if stretch and not (
                stretch.size < most
                and (tensor.name, tensor.path) == (stretch.first.name, stretch.first.path)
                and tensor.offset + done == stretch.first.offset + stretch.start + stretch.size
            ):
                yield stretch
                stretch = None
            stretch = stretch or Stretch(tensor, done)
            count = min(size - done, most - stretch.size)
            stretch.parts.append((address + done, slice(stretch.size, stretch.size + count)))
            stretch.size += count
            done += count
    if stretch:
        yield stretch
