"""An image as a value, and the ways in which vision towers scale one and cut it up."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width, 3]


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Image:
    """Decoded RGB pixels, which it keeps and makes read-only. Two images are equal if their pixels and sizes are."""

    pixels: Pixels = field(repr=False, compare=False)
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        pixels = np.ascontiguousarray(self.pixels)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise ValueError(f"an image is [height, width, 3] of uint8, not {list(pixels.shape)} of {pixels.dtype}")
        pixels.flags.writeable = False
        digest = sha256(repr(pixels.shape).encode())
        digest.update(pixels.data)
        object.__setattr__(self, "pixels", pixels)
        object.__setattr__(self, "digest", digest.digest())

    @property
    def size(self) -> Size:
        return Size(self.pixels.shape[1], self.pixels.shape[0])


class Layout(ABC):
    """How a tower takes an image: as one or more views, each of which it reads by itself and turns into tokens."""

    image_tag: str  # spells the image token: a chat template writes one, which then becomes one for each cell
    cell: int  # the side of the square of pixels that becomes one token

    @abstractmethod
    def scaled(self, size: Size, budget: int) -> Size:
        """Gives the size to which an image is first scaled, so that its views have at most `budget` tokens."""

    @abstractmethod
    def max_view_tokens(self, budget: int) -> int: ...

    @abstractmethod
    def scale(self, pixels: Pixels, size: Size) -> Pixels: ...

    @abstractmethod
    def view_sizes(self, scaled: Size) -> list[Size]: ...

    @abstractmethod
    def views(self, scaled: Pixels) -> list[Pixels]: ...

    @abstractmethod
    def text(self, scaled: Size) -> str:
        """Spells the tokens that replace the template's image token: a run of it for each view, and any markers."""


@dataclass(frozen=True)
class WholeLayout(Layout):
    """Qwen's: one view, as near to the image's own size as whole cells and the budget allow."""

    cell: int
    min_tokens: int
    image_tag: str = "<|image_pad|>"

    def scaled(self, size: Size, budget: int) -> Size:
        columns, rows = (round(side / self.cell) for side in size)
        area = size.width * size.height
        least = min(self.min_tokens, budget)
        if columns * rows < least:
            growth = math.sqrt(least * self.cell**2 / area)
            columns, rows = (math.ceil(side * growth / self.cell) for side in size)
        if columns * rows > budget:
            shrinkage = math.sqrt(area / (budget * self.cell**2))
            columns, rows = (min(max(1, math.floor(side / shrinkage / self.cell)), budget) for side in size)
        return Size(columns * self.cell, rows * self.cell)

    def max_view_tokens(self, budget: int) -> int:
        return budget

    def scale(self, pixels: Pixels, size: Size) -> Pixels:
        return _resize(pixels, size, "BICUBIC")

    def view_sizes(self, scaled: Size) -> list[Size]:
        return [scaled]

    def views(self, scaled: Pixels) -> list[Pixels]:
        return [scaled]

    def text(self, scaled: Size) -> str:
        return self.image_tag * (scaled.width * scaled.height // self.cell**2)


@dataclass(frozen=True)
class TiledLayout(Layout):
    """SmolVLM's: the image is stretched over a grid of square tiles, and a last view shows all of it.

    Its longer side takes `max_tiles` tiles, or as many as the budget allows. One tile is the least.
    """

    cell: int
    tile: int  # pixels
    max_tiles: int
    image_tag: str = "<image>"

    def scaled(self, size: Size, budget: int) -> Size:
        for tiles in range(self.max_tiles, 0, -1):
            longer = tiles * self.tile
            ratio = size.width / size.height
            shorter = int(longer / ratio if ratio >= 1 else longer * ratio)
            shorter = max(shorter + shorter % 2, 2)
            scaled = Size(longer, shorter) if ratio >= 1 else Size(shorter, longer)
            if len(self.view_sizes(scaled)) * self._tile_tokens <= budget:
                break
        return scaled

    def max_view_tokens(self, budget: int) -> int:
        return self._tile_tokens

    def scale(self, pixels: Pixels, size: Size) -> Pixels:
        return _resize(pixels, size, "LANCZOS")

    def view_sizes(self, scaled: Size) -> list[Size]:
        tiles = math.prod(self._grid(scaled))
        return [Size(self.tile, self.tile)] * (tiles + (tiles > 1))

    def views(self, scaled: Pixels) -> list[Pixels]:
        columns, rows = self._grid(Size(scaled.shape[1], scaled.shape[0]))
        stretched = self.scale(scaled, Size(columns * self.tile, rows * self.tile))
        tiles = [tile for row in np.vsplit(stretched, rows) for tile in np.hsplit(row, columns)]
        return [*tiles, self.scale(stretched, Size(self.tile, self.tile))] if len(tiles) > 1 else tiles

    def text(self, scaled: Size) -> str:
        columns, rows = self._grid(scaled)
        fence = "<fake_token_around_image>"
        run = self.image_tag * self._tile_tokens
        lines = [
            "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns)) for row in range(rows)
        ]
        whole = f"{fence}<global-img>{run}{fence}"
        return "\n".join([*lines, "", whole]) if columns * rows > 1 else whole

    @property
    def _tile_tokens(self) -> int:
        return (self.tile // self.cell) ** 2

    def _grid(self, scaled: Size) -> tuple[int, int]:
        return math.ceil(scaled.width / self.tile), math.ceil(scaled.height / self.tile)


def _resize(pixels: Pixels, size: Size, filter_name: str) -> Pixels:
    if (pixels.shape[1], pixels.shape[0]) == size:
        return pixels
    from PIL import Image as Pillow

    return np.asarray(Pillow.fromarray(pixels).resize(size, Pillow.Resampling[filter_name]))
