"""Where a tensor's bytes lie in a file. Holding a Tensor reads nothing."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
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
    _: KW_ONLY
    # NVFP4 and F8_E4M3 weights may be multiplied by a tensor of their own, with a value for each matrix of a stack.
    matrix_scales: "Tensor | None" = None
    matrix_index: int = 0  # of this matrix in its stack

    def __hash__(self) -> int:
        """Hashes only what tells most tensors apart. Each launch on a GPU looks several up."""
        return hash((self.name, self.offset))

    @cached_property
    def scale(self) -> float:
        """What multiplies the stored weights of a matrix. `floats` applies it, and kernels must."""
        return self.matrix_scales.floats().item(self.matrix_index) if self.matrix_scales else 1.0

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
        offset = self.offset + index * self.shape[1] * self.row_bytes
        return replace(self, shape=self.shape[1:], offset=offset, matrix_index=index if self.matrix_scales else 0)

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
        values = self.format.dequantise(self.read())
        if self.matrix_scales:
            values *= self.matrix_scales.floats().reshape(-1, 1, 1) if len(self.shape) == 3 else self.scale
        return values
