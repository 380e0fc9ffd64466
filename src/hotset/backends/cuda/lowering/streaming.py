"""Shares a GPU out among the quantised matrices of a one-row GEMV, for kernels/streamed_matvec.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.launch import blocks
from hotset.weights.tensor import Tensor

FIRST_CAPABILITY = 80  # with copies to shared memory that do not wait
MOST_SHARED_BYTES = 99 << 10  # that all of those allow a thread block
LEAST_BYTES = 16 << 20  # of the matrices. Smaller ones end sooner without.
BESIDE_BLOCKS = 4  # of `pull`, which runs beside a step that guesses

_SPAN = 2  # matrix rows that a warp takes at a time
_STEP = 1024  # weights of each
_WIDEST = 32 * _STEP  # whose input can be staged whole
_FEWEST_ROWS = 8  # that are worth a thread block


class Streaming(NamedTuple):
    warps: int  # in a thread block
    stages: int  # in each warp's ring
    ring_bytes: int  # of a thread block
    blocks: list[int]  # for each matrix; 0 for one of floats


def streaming(matrices: Sequence[Tensor], addresses: Addresses) -> Streaming | None:
    """Gives each multiprocessor two thread blocks, or None if these matrices are not to be streamed.

    With one each, those that start beside the kernel before would double up on the multiprocessors that it leaves free.
    """
    streamed = [matrix for matrix in matrices if matrix.format.quantised]
    width = matrices[0].shape[1]
    if not streamed or width > _WIDEST or addresses.gpu.capability < FIRST_CAPABILITY:
        return None
    if sum(matrix.nbytes for matrix in streamed) < LEAST_BYTES:
        return None
    # A multiprocessor cannot enlarge its shared memory while a block of `pull` runs there.
    count = 2 * max(addresses.gpu.processors - BESIDE_BLOCKS * addresses.offloaded, 1)
    height = sum(matrix.shape[0] for matrix in streamed)
    slot_bytes = max(matrix.format.nbytes(_STEP) for matrix in streamed) // 16 * 16 + 48
    staged_bytes = blocks(width, _STEP) * 1280 + 32
    if len(streamed) < len(matrices):  # floats take blocks of eight warps, and may stage a narrow input as it is
        staged_bytes += 4 * _STEP
    many = len(streamed) == len(matrices) and height > 8 * _SPAN * count
    choices = [(16, 3)] * many + [(8, 4), (8, 3)]
    for warps, stages in choices:
        ring_bytes = warps * stages * _SPAN * slot_bytes
        if ring_bytes + staged_bytes <= MOST_SHARED_BYTES:
            return Streaming(warps, stages, ring_bytes, _share(matrices, count))
    return None


def _share(matrices: Sequence[Tensor], total: int) -> list[int]:
    """Divides thread blocks by the matrices' sizes. Each gets at least one, and the largest gets what is left."""
    sizes = [matrix.nbytes * matrix.format.quantised for matrix in matrices]
    counts = [blocks(total * size, sum(sizes)) for size in sizes]
    largest = sizes.index(max(sizes))
    counts[largest] = max(counts[largest] + total - sum(counts), 1)
    return [min(count, blocks(matrix.shape[0], _FEWEST_ROWS)) for count, matrix in zip(counts, matrices, strict=True)]
