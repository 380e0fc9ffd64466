"""Who deals with an expert that is not on the GPU: the link, which brings it over, or the pool."""

import numpy as np
from numpy.typing import NDArray

# Some misses are always pulled, or the hot set would never adapt; and some are not, or the pool's rate would go stale.
LEAST_PULLED, MOST_PULLED = 0.1, 0.95
STREAMING_USES = 16  # rows an expert, on average, from which nearly all are used and the pool is of little help
ROWS_A_READ = 6  # the pool multiplies an expert by this many rows in about the time that it takes to read it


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


def streams_ahead(rows: int, used_share: float) -> bool:
    """Whether a prefill batch sends every absent expert unasked. One row uses `used_share` of a layer's experts."""
    return rows * used_share >= STREAMING_USES


def pool_cost(uses: NDArray[np.integer]) -> NDArray[np.float64]:
    """For experts that these many rows chose, in units of the time that the pool takes to read one."""
    return 1 + uses / ROWS_A_READ


def pooled_count(uses: NDArray[np.integer], link_rate: float, pool_rate: float) -> int:
    """How many of a prefill batch's absent experts, the least used first, the pool can finish before the link does."""
    left = np.arange(len(uses))[::-1] + 0.5
    return int(np.count_nonzero(np.cumsum(pool_cost(uses)) / pool_rate <= left / link_rate))
