"""The records of kernels/mailbox.h and kernels/experts.cuh, as far as Python needs them."""

import numpy as np

from hotset.plan.limits import MAX_DECODE_ROWS

MAX_CHOICES = 16
MAX_PAIRS = MAX_DECODE_ROWS * MAX_CHOICES
MAX_EXPERTS = 1024
TILE_ROWS = 64
WANT_BITS = 2  # of Mail::asked, below the step's number
LAST_STEP = (1 << 32 - WANT_BITS) - 1

MAIL = np.dtype(
    {
        "names": ["asked", "pulls", "link_ns", "pulled"],
        "formats": ["<u4", "<i4", ("<u4", 2), ("<i4", MAX_PAIRS)],
        "offsets": [0, 8, 16, 384 + 3 * 4 * MAX_PAIRS],
        "itemsize": 384 + 4 * 4 * MAX_PAIRS,
    }
)

GPU_IDS_OFFSET = 20  # in Jobs
JOBS_BYTES = GPU_IDS_OFFSET + 4 * MAX_PAIRS * (1 + 3 + MAX_DECODE_ROWS)
