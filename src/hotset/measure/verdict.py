"""The rule by which one arm is called faster than another. Pure: it is told the speeds.

A repetition runs the baseline, the other arm and a copy of the baseline, in an order that turns around. The other arm
is always in the middle, so comparing it with the mean of its two neighbours cancels a steady drift. Repetitions are the
units of a paired t interval on the logarithms, and the two baselines' disagreement is a floor under its width.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, variance
from typing import TypeVar

CONFIDENCE = 0.95
LEAST_CHANGE = 0.03
RULED_OUT = 2 * LEAST_CHANGE  # arms are called alike only if the interval excludes a change of this size
ARMS = ("a", "b", "control")

T = TypeVar("T")


@dataclass(frozen=True)
class Estimate:
    """A ratio of speeds, and its confidence interval."""

    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if self.low > 1 and self.ratio > 1 + LEAST_CHANGE:
            return "faster"
        if self.high < 1 and self.ratio < 1 - LEAST_CHANGE:
            return "slower"
        return "no difference"

    @property
    def inconclusive(self) -> bool:
        """Whether it shows neither a change nor the lack of one."""
        return self.verdict == "no difference" and (self.low < 1 - RULED_OUT or self.high > 1 + RULED_OUT)


@dataclass(frozen=True)
class Comparison:
    change: Estimate  # b over the baseline
    control: Estimate  # the copy over the baseline
    noise: float  # the standard deviation of one repetition's log ratio

    def runs_to_see(self, change: float) -> int:
        """Returns how many runs of each arm find a change of this size four times in five, at this noise."""
        runs = max(3, math.ceil(((1.96 + 0.84) * self.noise / math.log1p(change)) ** 2))
        return runs + 2  # for the t distribution's wider tails


def interleave(runs: int, run: Callable[[str, int], T]) -> dict[str, list[T]]:
    """Calls run(arm, number) for each arm of each repetition, which are numbered from 1."""
    results: dict[str, list[T]] = {arm: [] for arm in ARMS}
    for number in range(1, runs + 1):
        for arm in ARMS if number % 2 else reversed(ARMS):
            results[arm].append(run(arm, number))
    return results


def compare(a: Sequence[float], b: Sequence[float], control: Sequence[float]) -> Comparison:
    """Compares the arms' speeds, given by repetition, of which there are two or more."""
    changes = [math.log(new / math.sqrt(old * copy)) for old, new, copy in zip(a, b, control, strict=True)]
    nulls = [math.log(copy / old) for old, copy in zip(a, control, strict=True)]
    # If one run's variance is v, a null's is 2v and a change's at least 1.5v.
    noise = math.sqrt(max(variance(changes), 0.75 * fmean(null * null for null in nulls)))
    return Comparison(_estimate(changes, noise), _estimate(nulls, math.sqrt(variance(nulls))), noise)


def _estimate(logs: Sequence[float], deviation: float) -> Estimate:
    mean = fmean(logs)
    margin = t_quantile(len(logs) - 1) * deviation / math.sqrt(len(logs))
    return Estimate(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


@cache
def t_quantile(freedom: int) -> float:
    """Returns the t within which Student's distribution has CONFIDENCE of its mass.

    With t = sqrt(freedom) tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    """
    low, high = 0.0, math.pi / 2
    wanted = CONFIDENCE * _t_mass(high, freedom)
    for _ in range(50):
        middle = (low + high) / 2
        if _t_mass(middle, freedom) < wanted:
            low = middle
        else:
            high = middle
    return math.sqrt(freedom) * math.tan(low)


def _t_mass(angle: float, freedom: int) -> float:
    """Integrates cos ** (freedom - 1) from 0 to `angle`, by the reduction formula."""
    sin, cos = math.sin(angle), math.cos(angle)
    integral = angle if freedom % 2 else sin
    for power in range(3 - freedom % 2, freedom, 2):
        integral = (cos ** (power - 1) * sin + (power - 1) * integral) / power
    return integral
