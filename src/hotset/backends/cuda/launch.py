"""Kernels and their launches, as plain values."""

import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hotset.weights.codebooks import CODEBOOKS, codebook

SOURCES = Path(__file__).parent / "kernels"


@dataclass(frozen=True)
class Kernel:
    """The function `name` of kernels/`name`.cu, compiled with these macros."""

    name: str
    defines: tuple[tuple[str, str | int], ...]

    @property
    def flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines]


def kernel(name: str, **defines: str | int) -> Kernel:
    return Kernel(name, tuple(defines.items()))


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]  # one to three sizes
    threads: int
    arguments: tuple[int | float, ...]  # a Python float is a C float; an int is an int or a pointer

    @property
    def grid3(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3]

    def cells(self) -> bytes:
        """Eight bytes an argument. Little-endian, so a narrower parameter reads the right value from the start."""
        return struct.pack(
            "<" + "".join("f4x" if isinstance(a, float) else "q" for a in self.arguments), *self.arguments
        )


@cache
def codebooks_header() -> str:
    """The text of codebooks.h: each table as words of four values. A kernel keeps only those that it reads."""
    tables = {name: ",".join(map(hex, codebook(name).ravel().view("<u4").tolist())) for name in CODEBOOKS.values()}
    return "".join(f"TABLE u32 {name}_BOOK[] = {{{words}}};\n" for name, words in tables.items())


def blocks(items: int, each: int) -> int:
    return -(-items // each)
