"""A checkpoint's tensors, handed out to become those of a GGUF."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError
from hotset.weights.formats import FORMATS, I32, Format
from hotset.weights.tensor import Tensor

Edit = Callable[..., NDArray[Any]]

# Where checkpoints keep what reads images and sound.
TOWERS = (
    "visual.",
    "vision_tower.",
    "vision_embedder.",
    "embed_vision.",
    "embed_audio.",
    "vision_model.",
    "connector.",
)


@dataclass(frozen=True)
class Target:
    """A GGUF tensor: the rows of `parts`, which are matrices, end to end."""

    name: str
    shape: tuple[int, ...]
    parts: list[Tensor]
    # If set, the rows are heads this wide, whose halves are interleaved so that RoPE turns adjacent pairs.
    interleaved_head_dim: int = 0


@dataclass(frozen=True)
class Derived(Tensor):
    """A matrix that is worked out when it is read. It can only be read whole."""

    make: Callable[[], NDArray[Any]]

    def read(self) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.make()).reshape(self.shape[0], -1).view(np.uint8)


def edited(shape: tuple[int, ...], edit: Edit, *sources: Tensor) -> Derived:
    """Returns what `edit` makes of the sources' floats."""
    return _derived(sources[0], shape, FORMATS["F32"], lambda: edit(*(one.floats() for one in sources)).astype("f4"))


def integers(table: Tensor, *, below: int) -> Derived:
    """Returns a table of ids as I32."""
    if table.format.name not in ("I32", "I64"):
        raise HotsetError(f"{table.path}: {table.name} has been rounded to floats. Use the original checkpoint.")

    def values() -> NDArray[np.int32]:
        ids = table.read().view(f"<i{table.format.block_bytes}")
        if ids.min() < 0 or ids.max() >= below:
            raise HotsetError(f"{table.path}: {table.name} has an id outside 0 to {below - 1}. Download it again.")
        return ids.astype("<i4")

    return _derived(table, table.shape, I32, values)


def every_other_row(matrix: Tensor, first: int) -> Derived:
    """Returns alternate rows, in the format that they have, so that quantised rows stay exact."""
    rows = _derived(matrix, (matrix.shape[0] // 2, matrix.shape[1]), matrix.format, lambda: matrix.read()[first::2])
    return replace(rows, matrix_scales=matrix.matrix_scales, matrix_index=matrix.matrix_index)


def even_rows_first(matrix: Tensor) -> Derived:
    """Returns the even rows and then the odd ones, in the format that they have."""
    order = np.arange(matrix.shape[0]).reshape(-1, 2).T.ravel()
    rows = _derived(matrix, matrix.shape, matrix.format, lambda: matrix.read()[order])
    return replace(rows, matrix_scales=matrix.matrix_scales, matrix_index=matrix.matrix_index)


def scales_of(target: Target) -> Target:
    """Returns the tensor that holds the scale of each matrix of a target."""
    matrices = target.parts if len(target.shape) == 3 else target.parts[:1]

    def values() -> NDArray[np.float32]:
        for matrix in matrices:
            if not math.isfinite(matrix.scale):
                raise HotsetError(f"{matrix.path}: the scale of {matrix.name} is not finite. Download it again.")
        return np.array([matrix.scale for matrix in matrices], np.float32)

    shape = (len(matrices),)
    name = target.name.removesuffix(".weight") + ".scale"
    return Target(name, shape, [_derived(matrices[0], shape, FORMATS["F32"], values)])


def _derived(origin: Tensor, shape: tuple[int, ...], stored: Format, make: Callable[[], NDArray[Any]]) -> Derived:
    return Derived(origin.name, (1, *shape)[-2:], stored, origin.path, 0, make)


def short_name(name: str) -> str:
    """Returns a tensor's name without the modules that wrap a model."""
    return name.removeprefix("model.").removeprefix("language_model.").removeprefix("text_model.")


class Source:
    """Hands out each tensor once, if it has the shape that config.json implies."""

    def __init__(self, folder: Path, tensors: dict[str, Tensor], *, of_tower: bool = False) -> None:
        self._folder = folder
        self._left = {short_name(name): tensor for name, tensor in tensors.items()}
        for tower in () if of_tower else TOWERS:
            self.skip(tower)

    def has(self, name: str) -> bool:
        return name in self._left

    def peek(self, *spellings: str) -> Tensor:
        return self._left[self._spelling(spellings)]

    def take(self, shape: tuple[int, ...], *spellings: str) -> Tensor:
        tensor = self._left.pop(self._spelling(spellings))
        if tensor.shape != shape:
            raise HotsetError(
                f"{tensor.path}: {tensor.name} has shape {list(tensor.shape)}, "
                f"where config.json implies {list(shape)}. Use the config.json that came with these weights."
            )
        return tensor

    def take_integers(self, count: int, name: str) -> NDArray[np.uint64]:
        tensor = self.take((count,), name)
        if tensor.format.name != "I64":
            raise HotsetError(f"{tensor.path}: {tensor.name} has been rounded to floats. Use the original checkpoint.")
        return tensor.read().view("<u8")

    def copy(self, name: str, shape: tuple[int, ...], *spellings: str, edit: Edit | None = None) -> Target:
        tensor = self.take(shape, *spellings)
        part = edited(shape, edit, tensor) if edit else replace(tensor, shape=(1, *shape)[-2:])
        return Target(name, shape, [part])

    def skip(self, prefix: str) -> None:
        self._left = {name: tensor for name, tensor in self._left.items() if not name.startswith(prefix)}

    def finish(self) -> None:
        """Refuses the checkpoint if a tensor was never taken."""
        for name, tensor in self._left.items():
            if not name.endswith("rotary_emb.inv_freq"):  # old checkpoints store what config.json already says
                raise HotsetError(
                    f"{tensor.path}: the model has the tensor {tensor.name!r}, which hotset does not implement. "
                    "Use a model without it."
                )

    def _spelling(self, spellings: tuple[str, ...]) -> str:
        found = next(filter(self.has, spellings), None)
        if found is None:
            raise HotsetError(f"{self._folder}: the checkpoint lacks the tensor {spellings[0]}. Download it again.")
        return found
