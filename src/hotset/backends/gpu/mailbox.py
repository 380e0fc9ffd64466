"""The records that the expert kernels exchange with the host and with one another, and the limits that size them.

These are the only definitions: the C structs are generated from them. A pair is one (row, choice), numbered
row * top_k + choice.

A flag is raised by writing the step's number to it, so nothing is ever cleared. Whoever raises a flag has first
written, and fenced, what it announces.
"""

from typing import Any

import numpy as np

from hotset.experts.split import PULL_STEPS
from hotset.plan.limits import MAX_DECODE_ROWS

MAX_CHOICES = 16  # experts a row
MAX_PAIRS = MAX_DECODE_ROWS * MAX_CHOICES  # in a decode batch
MAX_EXPERTS = 1024  # in a layer
MAX_GUESSES = 16  # of one layer's, that are queued for PCIe
MAX_WARMED = 8  # of one layer's guesses, that the pool is told of
TILE_ROWS = 128  # the most rows that one thread block of a GEMM multiplies
CACHE_LINE = 128  # bytes

# The low bits of `asked` say what the GPU wants; it waits for nothing else. The step's number lies above them.
WANTS_POOL = 1
WANTS_STAGING = 2
WANT_BITS = 2
LAST_STEP = (1 << 32 - WANT_BITS) - 1

# PCIe's queues, the most urgent first. The last is served only once the host has filled the staging buffer.
PULL_QUEUE = 0
GUESS_QUEUES = (1, 2)
STAGED_QUEUE = 3


def _on_cache_lines(*groups: list[tuple[Any, ...]]) -> np.dtype[np.void]:
    """Lay out a record in which each group of fields starts a cache line."""
    names, formats, offsets = [], [], []
    end = 0
    for group in map(np.dtype, groups):
        for name in group.names or ():
            names.append(name)
            formats.append(group[name])
            offsets.append(end)
            end += group[name].itemsize
        end += -end % CACHE_LINE
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": end})


# The doorbell's record, in mapped host memory. There is one for each visit to a layer of experts, and for an MTP layer,
# which is the last, one for each depth of a draft. Flags that the host raises have cache lines of their own.
MAIL = _on_cache_lines(
    [
        ("asked", "<u4"),  # the GPU's flag: step << WANT_BITS | wants
        ("hits", "<i4"),  # distinct experts of each kind
        ("pulls", "<i4"),  # guessed or not
        ("pooled", "<i4"),
        ("guesses", "<i4"),  # absent experts that were guessed for this layer
        ("guesses_used", "<i4"),  # those that it then chose
        ("wasted", "<f4"),  # experts' worth of bytes that crossed PCIe for it, and that it did not use
        ("foreseen", "<i4"),  # those of the pulls that PCIe had begun as guesses
        ("pcie_ns", "<u4", 2),  # for how long the guesses, and the other pulls, kept PCIe busy
        ("pcie_ended", "<u8", 2),  # when, by the GPU's clock
        # Guesses left to the pool, the likeliest first. Each is step << 16 | expert, with 0xffff for none.
        ("warm", "<u4", MAX_WARMED),
    ],
    [("staged", "<u4")],  # the host's flag: pulled[i] lies in place i of the staging buffer
    [("answered", "<u4")],  # the host's flag: the pool's sum is ready
    [
        ("routed", "<i4", MAX_PAIRS),  # each pair's expert
        ("pool_ids", "<i4", MAX_PAIRS),  # the same, with -1 for what the GPU computes
        ("weights", "<f4", MAX_PAIRS),
        ("pulled", "<i4", MAX_PAIRS),
    ],
)

# Decode: one expert on the GPU, and the pairs that chose it.
JOB = np.dtype([("slot", "<i4"), ("expert", "<i4"), ("count", "<i4"), ("pairs", "<i4", MAX_DECODE_ROWS)])

# Decode: one layer's work, in GPU memory.
JOBS = np.dtype(
    [
        ("hits", "<i4"),
        ("pulls", "<i4"),
        ("queued", "<i4"),  # those of the pulls that no guess has brought whole
        ("pooled", "<i4"),
        ("voided", "<u4"),  # the last step in which a wait timed out
        ("credit", "<f4"),  # pulls owed, so that fractions even out over layers
        ("gpu_ids", "<i4", MAX_PAIRS),  # each pair's expert, or -1 for none, or -2 for the pool's
        ("jobs", JOB, MAX_PAIRS),  # the hits, then the pulls
        ("started", "<i4"),  # how many of this layer's guesses PCIe had begun. `guess` then replaces the rest.
        ("guesses", "<i4"),
        ("guess_credit", "<f4"),
        ("guessed", "<i4", MAX_PAIRS),  # absent experts, the likeliest first
        ("guess_slots", "<i4", MAX_GUESSES),  # the victims of those that are queued
    ]
)
JOBS_BYTES = JOBS.itemsize
assert JOBS.fields is not None
GPU_IDS_OFFSET: int = JOBS.fields["gpu_ids"][1]

# Decode: experts of one size that are to cross PCIe, in chunks that are numbered through all of them.
QUEUE = np.dtype(
    [
        ("words", "<u8"),  # of 16 bytes, in an expert
        ("claimed", "<i4"),  # chunks that will land: all, unless the queue was withdrawn
        ("landed", "<i4"),
        ("posted_ns", "<u8"),
        ("landed_ns", "<u8"),
        ("sources", "<u8", MAX_PAIRS),
        ("targets", "<u8", MAX_PAIRS),
    ]
)

# Decode: what a step's CUDA graph shares with the kernel that pulls beside it, in GPU memory.
LINK = np.dtype(
    [
        ("tickets", "<u8", STAGED_QUEUE + 1),  # by queue, as link.cuh packs them
        ("ended_step", "<u8"),  # the last step that will post nothing more
        ("idle_ns", "<u8"),  # up to when PCIe's time has been accounted for
        ("queues", QUEUE, STAGED_QUEUE + 1),
    ]
)

# Decode: the counts of `experts.cache.Policy`.
PULL_COUNTS = np.dtype(
    [
        ("by_misses", "<f4", (PULL_STEPS, MAX_PAIRS + 1)),
        ("by_guesses", "<f4", MAX_PAIRS + 1),
        ("unwarmed", "<i4", MAX_PAIRS + 1),
        ("by_foreseen", "<f4"),
    ]
)

# Prefill: up to TILE_ROWS pairs that chose one expert, as a range of the pairs sorted by expert.
TILE = np.dtype([("expert", "<i4"), ("first", "<i4"), ("count", "<i4")])
