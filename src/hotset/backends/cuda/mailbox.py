"""The records of kernels/mailbox.h and kernels/experts.cuh, as far as Python needs them."""

import numpy as np

MAX_NARROW = 8
MAX_STEPS = MAX_NARROW - 1  # of a chain of drafts
MAX_CHOICES = 16
MAX_PAIRS = MAX_NARROW * MAX_CHOICES
MAX_EXPERTS = 1024
TILE_ROWS = 64
LAST_ROUND = (1 << 30) - 1  # Mail::asked keeps two bits for itself

MAIL = np.dtype({"names": ["link_ns"], "formats": [("<u4", 2)], "offsets": [16], "itemsize": 384 + 4 * 4 * MAX_PAIRS})

CARD_IDS_OFFSET = 20  # in Jobs
JOBS_BYTES = CARD_IDS_OFFSET + 4 * MAX_PAIRS * (1 + 3 + MAX_NARROW)
