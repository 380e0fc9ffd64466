"""What the backend asks of a GPU. `backends/cuda/driver.py` has NVIDIA's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu.launch import Kernel, Launch
from hotset.host.errors import HotsetError


class CudaError(HotsetError):
    """The driver refused a call, or a kernel failed."""


class OutOfMemoryError(CudaError):
    """The GPU's memory is full, or no more memory can be pinned."""


class Stream(IntEnum):
    COMPUTE = 0
    COPY = 1
    PULL = 2  # for the kernel that runs beside a decode step


@dataclass(frozen=True)
class Mapped:
    """Pinned host memory that kernels can read and write."""

    array: NDArray[np.uint8]
    address: int  # as the GPU sees it

    def address_of(self, view: NDArray[Any]) -> int:
        return self.address + int(view.ctypes.data) - int(self.array.ctypes.data)


class Device(Protocol):
    """One GPU, for the thread that opened it. Work is queued on a stream. Memory is zeros, and lives until `close`."""

    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def allocate_mapped(self, size: int) -> Mapped: ...

    def pin(self, array: NDArray[np.uint8]) -> Mapped:
        """Pins and maps whole pages that the caller owns, and keeps until `close`."""

    def unpin(self, array: NDArray[np.uint8]) -> None: ...

    def upload(self, target: int, source: NDArray[Any], stream: Stream = Stream.COMPUTE) -> None:
        """Queues a copy. A pinned source is read when the stream gets there, and any other before this returns."""

    def download(self, target: NDArray[Any], source: int, stream: Stream = Stream.COMPUTE) -> None:
        """Waits for the stream, and copies."""

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        """Compiles kernels that may be loaded later, together, so that no request waits for the compiler."""

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Makes kernels ready to launch. It waits for running ones, so none of those may be waiting for the host."""

    def flush(self) -> None:
        """Has all that is queued begin, before the host turns to other work. The driver of WSL2 may hold it back."""

    def launch_beside(self, launch: Launch) -> None:
        """Queues a kernel on the pull stream."""

    def launch(self, launch: Launch) -> None: ...
    def capture(self, launches: Sequence[Launch]) -> object: ...
    def replay(self, graph: object) -> None: ...

    def event(self) -> object: ...
    def record(self, event: object, stream: Stream = Stream.COMPUTE) -> None: ...
    def order_after(self, event: object, stream: Stream = Stream.COMPUTE) -> None: ...
    def await_event(self, event: object) -> None: ...
    def has_reached(self, event: object) -> bool: ...
    def seconds_between(self, first: object, second: object) -> float: ...
    def finish(self) -> None: ...
    def close(self) -> None: ...


def launch_all(device: Device, launches: Iterable[Launch]) -> None:
    """Launches each in turn, after loading any of their kernels that need it."""
    launches = list(launches)
    device.load([launch.kernel for launch in launches])
    for launch in launches:
        device.launch(launch)
