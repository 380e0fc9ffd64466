"""How the experts that are not on the GPU are split between PCIe, which brings them over, and the pool."""

import numpy as np
from numpy.typing import NDArray

# Some misses are always pulled, or the hot set would never adapt; and some are not, or the pool's rate would go stale.
LEAST_PULLED = 0.1
MOST_PULLED = 0.95
STREAMING_USES = 16  # rows an expert, on average, from which nearly all are used and the pool is of little help
ROWS_A_READ = 6  # the pool multiplies an expert by this many rows in about the time that it takes to read it

_DECAY = 0.95  # of a rate's earlier measurements, with each new one


class Rate:
    """Bytes a second over the last few dozen measurements. It starts from a guess that the first few outweigh."""

    def __init__(self, guess: float = 20e9) -> None:
        self._seconds = 1e-3
        self._bytes = guess * self._seconds

    @property
    def value(self) -> float:
        return self._bytes / self._seconds

    def observe(self, nbytes: float, seconds: float) -> None:
        if nbytes > 0 and seconds > 0:
            seconds = min(seconds, 4 * nbytes / self.value)  # one stall says little
            self._bytes = _DECAY * self._bytes + nbytes
            self._seconds = _DECAY * self._seconds + seconds


def fixed_pulls(share: float, most: int) -> NDArray[np.float64]:
    """For 0 to `most` misses in a layer, how many to pull over PCIe. Fractions carry over to later layers."""
    return share * np.arange(most + 1, dtype=np.float64)


def balanced_pulls(share: float, most: int) -> NDArray[np.float64]:
    """For 0 to `most` misses, the pulls that end the slower side soonest. PCIe has `share` of the two rates' sum."""
    misses = np.arange(most + 1)
    below = np.floor(misses * share)
    one_more_is_sooner = (below + 1) * (1 - share) < (misses - below) * share
    return np.asarray(np.clip(below + one_more_is_sooner, LEAST_PULLED * misses, MOST_PULLED * misses))


def streams_ahead(rows: int, used_share: float) -> bool:
    """Whether a prefill batch sends every absent expert unasked. One row uses `used_share` of a layer's experts."""
    return rows * used_share >= STREAMING_USES


def pool_cost(uses: NDArray[np.integer]) -> NDArray[np.float64]:
    """The pool's time for experts that these many rows chose, in units of the time that it takes to read one."""
    return 1 + uses / ROWS_A_READ


def pooled_count(uses: NDArray[np.integer], pcie_rate: float, pool_rate: float) -> int:
    """How many of a prefill batch's absent experts, the least used first, the pool can finish before PCIe does."""
    left_for_pcie = np.arange(len(uses))[::-1] + 0.5
    return int(np.count_nonzero(np.cumsum(pool_cost(uses)) / pool_rate <= left_for_pcie / pcie_rate))
