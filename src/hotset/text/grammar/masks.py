"""Sets of allowed tokens, as the sampler reads them."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]  # [ceil(vocabulary / 32)], a row of Batch.masks


def allow_only(tokens: Collection[int], vocabulary: int) -> Mask:
    allowed = np.zeros(-(-vocabulary // 32) * 32, bool)
    allowed[[token for token in tokens if token < vocabulary]] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def allow_all_but(tokens: Collection[int], vocabulary: int) -> Mask:
    mask = ~allow_only(tokens, vocabulary)
    mask[-1] &= np.uint32(0xFFFFFFFF >> (-vocabulary % 32))
    return mask
