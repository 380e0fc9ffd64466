"""What one pass of a plan works on. Decoding, several requests at once and a prefill chunk are all windows."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# How one output is sampled. Native code reads these records as they lie.
DRAW = np.dtype(
    [
        ("seed", "<u8"),
        ("temperature", "<f4"),  # 0 is greedy
        ("top_p", "<f4"),  # 1 is off
        ("min_p", "<f4"),  # 0 is off
        ("top_k", "<i4"),  # 0 is off
        ("first_edit", "<i4"),  # this output's range of Window.edits
        ("edits", "<i4"),
        ("mask", "<i4"),  # its row of Window.masks, or -1
        ("position", "<i4"),  # keys the random draw, with the seed
    ]
)

# logit = (logit / penalty if logit > 0 else logit * penalty) + bias. An output edits a token at most once.
EDIT = np.dtype([("token", "<i4"), ("penalty", "<f4"), ("bias", "<f4")])


@dataclass(frozen=True)
class Window:
    """Rows of one or more sequences. A sequence's rows are adjacent, at consecutive positions.

    Row r's position p lies in page `pages[first_page[r] + p // PAGE_TOKENS]`.
    """

    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    first_page: NDArray[np.int32]  # [rows]
    pages: NDArray[np.int32]  # the sequences' page lists, end to end
    outputs: NDArray[np.int32]  # [outputs] ascending rows that need logits; may be empty
    draws: NDArray[np.void]  # [outputs] DRAW
    edits: NDArray[np.void] = field(default_factory=lambda: np.empty(0, EDIT))
    # [masks, ceil(vocabulary / 32)]: token t is allowed if bit t % 32 of word t // 32 is set
    masks: NDArray[np.uint32] = field(default_factory=lambda: np.empty((0, 0), np.uint32))

    def __len__(self) -> int:
        return len(self.tokens)


def greedy_draws(count: int) -> NDArray[np.void]:
    draws = np.zeros(count, DRAW)
    draws["top_p"], draws["mask"] = 1, -1
    return draws
