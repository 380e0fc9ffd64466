"""The staging buffer: a little pinned RAM through which any amount of unpinned data crosses PCIe."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu.device import Device, Stream
from hotset.weights.tensor import Tensor

Bytes = NDArray[np.uint8]

_LANES = 8  # one thread copies RAM at a fraction of PCIe's rate


@dataclass
class Stretch:
    """`size` adjacent bytes of a file, from byte `start` of `first` on."""

    first: Tensor
    start: int
    size: int = 0
    parts: list[tuple[int, slice]] = field(default_factory=list)  # an address on the GPU, and its bytes among these

    def ends_at(self, tensor: Tensor, start: int) -> bool:
        """Whether byte `start` of `tensor` comes next, in the same tensor of the same file."""
        same_tensor = (tensor.name, tensor.path) == (self.first.name, self.first.path)
        return same_tensor and tensor.offset + start == self.first.offset + self.start + self.size


class Load(NamedTuple):
    """What one lane takes to the GPU."""

    fill: Callable[[Bytes], object]
    size: int
    parts: list[tuple[int, slice]]  # as in a `Stretch`


class StagingBuffer:
    """Moves data between the GPU and files or unpinned RAM, and calls the device only from its owner's thread.

    Between these calls, decode steps use the memory whole.
    """

    def __init__(self, device: Device, size: int) -> None:
        self.memory = device.allocate_mapped(size)
        self._device = device
        self._halves = self._divide(2)
        self._lanes = self._divide(_LANES)
        self._lane_bytes = size // _LANES

    def scatter(
        self, items: list[int], targets: list[int], size: int, fill: Callable[[list[int], Bytes], object]
    ) -> None:
        """Queues `size` bytes for each item, to its target. `fill(some, rows)` supplies those of some, a row each.

        One half of the buffer is filled while the other crosses PCIe.
        """
        per_half = len(self._halves[0][0]) // size
        for start in range(0, len(items), per_half):
            self._halves.reverse()
            half, emptied = self._halves[0]
            self._device.await_event(emptied)
            some = items[start : start + per_half]
            rows = half[: len(some) * size].reshape(-1, size)
            fill(some, rows)
            for target, row in zip(targets[start:], rows, strict=False):
                self._device.upload(target, row, Stream.COPY)
            self._device.record(emptied, Stream.COPY)

    def load(self, places: Iterable[tuple[Tensor, int]]) -> None:
        """Brings each tensor from its file to its address. Those given in the file's order are read together."""
        self._send(
            Load(partial(stretch.first.read_into, start=stretch.start), stretch.size, stretch.parts)
            for stretch in _stretches(places, self._lane_bytes)
        )

    def send(self, targets: Sequence[int], copies: Sequence[Bytes]) -> None:
        """Brings each array to its address."""
        self._send(
            Load(partial(np.copyto, src=piece), len(piece), [(target, slice(len(piece)))])
            for target, piece in self._pieces(targets, copies)
        )

    def fetch(self, sources: Sequence[int], size: int) -> list[Bytes]:
        """Copies of `size` bytes from each address. Most of the time goes to the first touch of their new pages."""
        copies = [np.empty(size, np.uint8) for _ in sources]
        copying: deque[Future[None]] = deque()
        with self._lane_threads() as threads:
            for (source, piece), (lane, _) in zip(self._pieces(sources, copies), cycle(self._lanes)):
                if len(copying) == _LANES:
                    copying.popleft().result()
                self._device.download(lane[: len(piece)], source)
                copying.append(threads.submit(np.copyto, piece, lane[: len(piece)]))
        return copies

    def _send(self, loads: Iterable[Load]) -> None:
        """Has each lane's thread fill it, and sends the lanes in turn."""
        filling: deque[tuple[Future[object], Load, Bytes, object]] = deque()

        def send_oldest() -> None:
            filled, load, lane, emptied = filling.popleft()
            filled.result()
            for target, part in load.parts:
                self._device.upload(target, lane[part], Stream.COPY)
            self._device.record(emptied, Stream.COPY)

        with self._lane_threads() as threads:
            for load, (lane, emptied) in zip(loads, cycle(self._lanes)):
                self._device.await_event(emptied)
                filling.append((threads.submit(load.fill, lane[: load.size]), load, lane, emptied))
                if len(filling) == _LANES:
                    send_oldest()
            while filling:
                send_oldest()

    def _pieces(self, addresses: Sequence[int], arrays: Sequence[Bytes]) -> Iterator[tuple[int, Bytes]]:
        """Cuts each array into views that fit a lane, each with its own address."""
        for address, array in zip(addresses, arrays, strict=True):
            for start in range(0, len(array), self._lane_bytes):
                yield address + start, array[start : start + self._lane_bytes]

    def _divide(self, count: int) -> list[tuple[Bytes, object]]:
        """Equal parts of the memory, each with an event that marks when it has been emptied."""
        usable = len(self.memory.array) // count * count
        return [(part, self._device.event()) for part in self.memory.array[:usable].reshape(count, -1)]

    @contextmanager
    def _lane_threads(self) -> Iterator[ThreadPoolExecutor]:
        """A thread for each lane, with the whole buffer to themselves."""
        self._device.finish()
        cpus = os.sched_getaffinity(os.getpid())  # or they would inherit a pinned caller's one CPU
        with ThreadPoolExecutor(_LANES, "hotset-copy", os.sched_setaffinity, (0, cpus)) as threads:
            yield threads
        self._device.finish()


def _stretches(places: Iterable[tuple[Tensor, int]], most: int) -> Iterator[Stretch]:
    """Cuts the tensors into reads of up to `most` bytes. Each lies in one named tensor, so an error can name it."""
    stretch = None
    for tensor, address in places:
        size = tensor.nbytes
        done = 0
        while done < size:
            if stretch and not (stretch.size < most and stretch.ends_at(tensor, done)):
                yield stretch
                stretch = None
            stretch = stretch or Stretch(tensor, done)
            count = min(size - done, most - stretch.size)
            stretch.parts.append((address + done, slice(stretch.size, stretch.size + count)))
            stretch.size += count
            done += count
    if stretch:
        yield stretch
