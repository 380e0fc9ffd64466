"""The records of kernels/mailbox.h and kernels/experts.cuh, as far as Python needs them."""

import numpy as np

MAX_NARROW = 8
MAX_STEPS = MAX_NARROW - 1  # of a chain of drafts
MAX_CHOICES = 16
MAX_PAIRS = MAX_NARROW * MAX_CHOICES
MAX_EXPERTS = 1024
TILE_ROWS = 64
WANT_BITS = 2  # of Mail::asked, below the round's number
LAST_ROUND = (1 << 32 - WANT_BITS) - 1

MAIL = np.dtype(
    {
        "names": ["asked", "pulls", "link_ns", "pulled"],
        "formats": ["<u4", "<i4", ("<u4", 2), ("<i4", MAX_PAIRS)],
        "offsets": [0, 8, 16, 384 + 3 * 4 * MAX_PAIRS],
        "itemsize": 384 + 4 * 4 * MAX_PAIRS,
    }
)

CARD_IDS_OFFSET = 20  # in Jobs
JOBS_BYTES = CARD_IDS_OFFSET + 4 * MAX_PAIRS * (1 + 3 + MAX_NARROW)
