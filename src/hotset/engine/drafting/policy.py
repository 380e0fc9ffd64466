"""How many drafts to verify: the number with the most expected tokens a second. Pure: it is told what was measured."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

MARGIN = 1.03  # drafts must promise this much more than plain decoding


def choose_lengths(
    probs: Sequence[Sequence[float]], costs: Sequence[float], min_p: float = 0.0, depth_cost: float = 0.0
) -> list[int]:
    """Returns how many of each sequence's drafts to verify. A draft that is certain is always taken.

    `costs[n]` is the cost of the step with n drafts in all, where costs[0] is 1, and it holds no more than are listed.
    `depth_cost` is what each depth of the chain adds, for a drafter that has yet to run.
    """
    offers = []
    for index, chain in enumerate(probs):
        accept_prob = 1.0  # of this draft and all before it
        for depth, prob in enumerate(chain, 1):
            if prob < min_p:
                break
            accept_prob *= prob
            offers.append((-accept_prob, depth, index))
    offers.sort()  # likeliest first, which keeps each chain in its order

    lengths = [0] * len(probs)
    expected_tokens = float(len(probs))
    max_depth = 0
    best = lengths.copy()
    best_rate = MARGIN * expected_tokens
    for (negated_prob, depth, index), cost in zip(offers, costs[1:], strict=False):
        lengths[index] = depth
        expected_tokens -= negated_prob
        max_depth = max(max_depth, depth)
        rate = expected_tokens / (cost + depth_cost * max_depth)
        if rate > best_rate or negated_prob == -1:
            best = lengths.copy()
            best_rate = rate
    return best


class Costs:
    """The time of a step at each batch size, tracked by a Kalman filter over the logarithms.

    Most of what moves a step's time (the context, the hit rate, a busy machine) moves all sizes together, and sizes
    that are near each other cost alike. So one measurement informs them all. Only a change of size shows the ratios
    between sizes, so now and then they are quoted too high or too low, by as much as they are in doubt.
    """

    FIRST_GUESS = 0.3  # of a step, for each row after the first
    NOISE = 0.15  # these are standard deviations: of one measurement,
    DRIFT = 0.02  # of the common factor from one step to the next,
    JUMP = 0.3  # and of that factor when the requests change
    MEMORY = 10_000  # steps after which the ratios between sizes are as uncertain as at first
    SLANTS = (0, 0, 0, -2, 0, 0, 0, 2)  # standard deviations that are added to the quotes of successive steps

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        rows = np.arange(1, max_rows + 1)
        scale = np.log(rows)
        ratios = 0.06 * np.outer(scale, scale) + 0.01 * np.minimum.outer(scale, scale) + 0.001 * np.eye(max_rows)
        self._mean = np.log(1 + self.FIRST_GUESS * (rows - 1))
        self._covariance = ratios + 1e3  # the common factor is unknown
        self._growth = ratios / self.MEMORY + self.DRIFT**2
        self._seen: set[int] = set()
        self._steps = 0
        self._absorbed = 0  # the step at which the filter last ran
        self._latest: deque[tuple[int, float]] = deque(maxlen=4)

    def observe(self, rows: int, seconds: float) -> None:
        """Notes a step's time. The filter runs only when a cost is asked for, so a step with no drafts pays little."""
        self._steps += 1
        if rows in self._seen:  # a size's first step may capture a graph
            self._latest.append((rows, seconds))
        self._seen.add(rows)

    def disturb(self) -> None:
        """Notes that the next steps may be much slower or faster than the last."""
        self._absorb()
        self._covariance += self.JUMP**2

    def seconds(self, rows: int) -> float:
        self._absorb()
        return math.exp(self._mean[rows - 1])

    def relative(self, rows: int) -> list[float]:
        """Returns the costs of `rows`, `rows` + 1 and so on, over that of `rows`."""
        self._absorb()
        index = rows - 1
        covariance = self._covariance
        logs = self._mean[index:] - self._mean[index]
        if slant := self.SLANTS[self._steps % len(self.SLANTS)]:
            doubt = covariance.diagonal()[index:] - 2 * covariance[index, index:] + covariance[index, index]
            logs += slant * np.sqrt(np.abs(doubt))
        costs: list[float] = np.exp(np.maximum(logs, 0)).tolist()
        return costs

    def _absorb(self) -> None:
        if not self._latest:
            return
        covariance = self._covariance
        covariance += (self._steps - self._absorbed) * self._growth
        self._absorbed = self._steps
        while self._latest:
            rows, seconds = self._latest.popleft()
            column = covariance[rows - 1]
            variance = column.item(rows - 1) + self.NOISE**2
            limit = 2 * math.sqrt(variance)  # a step that lost its core says little
            gain = column / variance
            self._mean += gain * max(-limit, min(math.log(seconds) - self._mean.item(rows - 1), limit))
            covariance -= gain[:, None] * column


class Odds:
    """How often drafts of each kind have been right lately."""

    WEIGHT = 4.0  # of the first guess, in drafts
    KEEP = 0.97  # of what came before, at each draft of the same kind

    def __init__(self, guesses: Sequence[float]) -> None:
        self._guesses = guesses
        self._right = [0.0] * len(guesses)
        self._all = [0.0] * len(guesses)

    def __getitem__(self, kind: int) -> float:
        return (self._right[kind] + self.WEIGHT * self._guesses[kind]) / (self._all[kind] + self.WEIGHT)

    def observe(self, kind: int, right: bool) -> None:
        self._right[kind] = self.KEEP * self._right[kind] + right
        self._all[kind] = self.KEEP * self._all[kind] + 1
