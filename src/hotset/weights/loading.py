"""Laying tensors out in an arena, and reading them into it."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from hotset import _native
from hotset.host.arena import Arena
from hotset.weights.codebooks import CODEBOOKS, codebook
from hotset.weights.tensor import Tensor

LINE = 64  # bytes; whatever lies in an arena starts on a cache line
_PIECE = 8 << 20  # bytes that a thread reads at a time
_MAX_READERS = 8


def lay_out(sizes: Iterable[int], alignment: int = LINE) -> list[int]:
    """Returns the offsets of parts that lie end to end, and last their total size."""
    return list(accumulate((-(-size // alignment) * alignment for size in sizes), initial=0))


def load_codebooks(formats: Iterable[str]) -> None:
    """Gives the kernels the tables that these formats need, before a native matrix is made of one."""
    for name in {CODEBOOKS[name] for name in formats if name in CODEBOOKS}:
        _native.load_codebook(name, codebook(name))


def fill(arena: Arena, places: Iterable[tuple[Tensor, int]], threads: int) -> None:
    """Reads each tensor to its offset. Nothing is mapped, so no byte is in this process twice."""
    # Pieces that are adjacent in the arena go to one thread, so that threads seldom fault on the same huge page.
    runs: dict[int, list[tuple[Tensor, int, int]]] = {}
    for tensor, offset in places:
        for start in range(0, tensor.nbytes, _PIECE):
            runs.setdefault((offset + start) // _PIECE, []).append((tensor, offset, start))

    def read(run: list[tuple[Tensor, int, int]]) -> None:
        for tensor, offset, start in run:
            tensor.read_into(arena.array[offset + start : offset + min(start + _PIECE, tensor.nbytes)], start)

    with ThreadPoolExecutor(min(threads, _MAX_READERS), "hotset-load") as readers:
        list(readers.map(read, runs.values()))  # an error or Ctrl-C cancels the runs not yet begun
