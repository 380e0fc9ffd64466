"""Where a tensor's bytes lie in a file. Holding a Tensor reads nothing."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError
from hotset.weights.formats import Format


@dataclass(frozen=True)
class Tensor:
    """A contiguous, row-major tensor. `shape` is in PyTorch order, so a matrix is [outputs, inputs]."""

    name: str
    shape: tuple[int, ...]
    format: Format
    path: Path
    offset: int  # bytes from the start of the file

    @property
    def row_bytes(self) -> int:
        return self.format.nbytes(self.shape[-1])

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(math.prod(self.shape))

    def rows(self, start: int, stop: int) -> "Tensor":
        """Returns a range of a matrix's rows."""
        return replace(self, shape=(stop - start, self.shape[1]), offset=self.offset + start * self.row_bytes)

    def matrix(self, index: int) -> "Tensor":
        """Returns one matrix of a stack of them."""
        return replace(self, shape=self.shape[1:], offset=self.offset + index * self.shape[1] * self.row_bytes)

    def read_into(self, buffer: NDArray[np.uint8], start: int = 0) -> None:
        """Fills `buffer` with the tensor's bytes from byte `start` on. Maps nothing, and releases the GIL."""
        view = buffer.data.cast("B")
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(self.offset + start)
                while len(view) and (count := file.readinto(view)):
                    view = view[count:]
        except OSError as error:
            raise HotsetError(f"{self.path}: cannot read {self.name} ({error.strerror}). Check the disk.") from error
        if len(view):
            raise HotsetError(f"{self.path}: the file ends inside {self.name}. Download or convert it again.")

    def read(self) -> NDArray[np.uint8]:
        """Returns the stored bytes, as [..., row bytes]."""
        data = np.empty((*self.shape[:-1], self.row_bytes), np.uint8)
        self.read_into(data)
        return data

    def floats(self) -> NDArray[np.float32]:
        return self.format.dequantise(self.read())
