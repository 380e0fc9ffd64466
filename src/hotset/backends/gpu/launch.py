"""Kernels and their launches, as plain values."""

import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hotset.weights.codebooks import CODEBOOKS, codebook

SOURCES = Path(__file__).parents[1] / "cuda" / "kernels"


@dataclass(frozen=True, eq=False)
class Kernel:
    """The function `name` of kernels/`name`.cu, compiled with these macros. `kernel` makes just one of each."""

    name: str
    defines: tuple[tuple[str, str | int], ...]

    @property
    def flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines]


@cache
def kernel(name: str, **defines: str | int) -> Kernel:
    return Kernel(name, tuple(defines.items()))


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]  # one to three sizes
    threads: int
    arguments: tuple[int | float, ...]  # a Python float is a C float; an int is an int or a pointer

    @property
    def grid3(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3]

    def cells(self) -> struct.Struct:
        """Eight bytes an argument. Little-endian, so a narrower parameter reads the right value from the start."""
        return struct.Struct("<" + "".join("f4x" if isinstance(a, float) else "q" for a in self.arguments))


@cache
def codebooks_header() -> str:
    """The text of codebooks.h: each table as words of four values. A kernel keeps only those that it reads."""
    tables = {name: ",".join(map(hex, codebook(name).ravel().view("<u4").tolist())) for name in CODEBOOKS.values()}
    return "".join(f"TABLE u32 {name}_BOOK[] = {{{words}}};\n" for name, words in tables.items())


def blocks(items: int, each: int) -> int:
    return -(-items // each)
