"""The records that the expert kernels exchange with the host and with one another, and the limits that size them.

These are the only definitions: the C structs are generated from them. A pair is one (row, choice), numbered
row * top_k + choice.

A flag is raised by writing the step's number to it, so nothing is ever cleared. Whoever raises a flag has first
written, and fenced, what it announces.
"""

from typing import Any

import numpy as np

from hotset.plan.limits import MAX_DECODE_ROWS

MAX_CHOICES = 16  # experts a row
MAX_PAIRS = MAX_DECODE_ROWS * MAX_CHOICES  # in a decode batch
MAX_EXPERTS = 1024  # in a layer
TILE_ROWS = 64  # rows that one thread block of a GEMM multiplies
CACHE_LINE = 128  # bytes

# The low bits of `asked` say what the GPU wants; it waits for nothing else. The step's number lies above them.
WANTS_POOL = 1
WANTS_STAGING = 2
WANT_BITS = 2
LAST_STEP = (1 << 32 - WANT_BITS) - 1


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


# The doorbell's record, in mapped host memory. There is one for each expert layer, and for an MTP layer, which is the
# last, one for each depth of a draft. Flags that the host raises have cache lines of their own.
MAIL = _on_cache_lines(
    [
        ("asked", "<u4"),  # the GPU's flag: step << WANT_BITS | wants
        ("hits", "<i4"),  # distinct experts of each kind
        ("pulls", "<i4"),
        ("pooled", "<i4"),
        ("pcie_ns", "<u4", 2),  # how long the two phases of the pulls took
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
        ("pooled", "<i4"),
        ("voided", "<u4"),  # the last step in which a wait timed out
        ("credit", "<f4"),  # pulls owed, so that fractions even out over layers
        ("gpu_ids", "<i4", MAX_PAIRS),  # each pair's expert, or -1 for what the pool computes
        ("jobs", JOB, MAX_PAIRS),  # the hits, then the pulls
    ]
)
JOBS_BYTES = JOBS.itemsize
assert JOBS.fields is not None
GPU_IDS_OFFSET: int = JOBS.fields["gpu_ids"][1]

# Prefill: up to TILE_ROWS pairs that chose one expert, as a range of the pairs sorted by expert.
TILE = np.dtype([("expert", "<i4"), ("first", "<i4"), ("count", "<i4")])
