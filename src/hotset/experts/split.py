"""Who deals with an expert that is not on the card: the link, which brings it over, or the pool."""

import math

import numpy as np
from numpy.typing import NDArray

# Some misses are always pulled, or the hot set would never adapt; and some are not, or the pool's rate would go stale.
LEAST_PULLED, MOST_PULLED = 0.1, 0.95
LOCALITY = 0.5  # a window misses about this share of what it would if routing were uniform


class Rate:
    """Bytes a second over the last few dozen measurements. It starts from a guess that the first few outweigh."""

    def __init__(self, guess: float = 20e9) -> None:
        self._bytes, self._seconds = guess * 1e-3, 1e-3

    @property
    def value(self) -> float:
        return self._bytes / self._seconds

    def observe(self, nbytes: float, seconds: float) -> None:
        if nbytes > 0 and seconds > 0:
            seconds = min(seconds, 4 * nbytes / self.value)  # one stall says little
            self._bytes, self._seconds = 0.95 * self._bytes + nbytes, 0.95 * self._seconds + seconds


def fixed_pulls(share: float, most: int) -> NDArray[np.float64]:
    """For 0 to `most` misses in a layer, how many to pull. Fractions carry over to later layers."""
    return share * np.arange(most + 1, dtype=np.float64)


def balanced_pulls(share: float, most: int) -> NDArray[np.float64]:
    """The same when the link has `share` of the two rates' sum: the whole number that ends the slower side soonest."""
    misses = np.arange(most + 1)
    below = np.floor(misses * share)
    best = below + ((below + 1) * (1 - share) < (misses - below) * share)
    return np.asarray(np.clip(best, LEAST_PULLED * misses, MOST_PULLED * misses))


def streaming_pays(rows: int, narrow: int, used_share: float, link_share: float) -> bool:
    """Whether to stream every absent expert once for `rows` rows, instead of running them in windows of `narrow`.

    One row uses `used_share` of a layer's experts. Costs are in units of the time that streaming takes.
    """
    window = (1 - (1 - used_share) ** narrow) * LOCALITY * link_share
    return math.ceil(rows / narrow) * window * 2 > 1  # the card's own part about doubles a narrow window
