"""How long a batch is: the length with the most expected tokens a second. Pure: it is told what was measured."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

MARGIN = 1.03  # drafts must promise this much more than plain decoding


def choose_lengths(
    probs: Sequence[Sequence[float]], costs: Sequence[float], min_p: float = 0.0, step_cost: float = 0.0
) -> list[int]:
    """How many of each request's drafts to verify.

    `costs[n]` is the cost of the step with n drafts in all, where costs[0] is 1, and it has no room for more than are
    listed. `step_cost` is that of each step of a drafter that has yet to run. A draft that is certain is always taken.
    """
    offers = []
    for request, row in enumerate(probs):
        reach = 1.0
        for depth, chance in enumerate(row, 1):
            if chance < min_p:
                break
            reach *= chance
            offers.append((-reach, depth, request))
    offers.sort()  # likeliest first, which keeps each request's in their order

    lengths, tokens, deepest = [0] * len(probs), float(len(probs)), 0
    best, best_rate = lengths.copy(), MARGIN * tokens
    for (unlikeliness, depth, request), cost in zip(offers, costs[1:], strict=False):
        lengths[request], tokens, deepest = depth, tokens - unlikeliness, max(deepest, depth)
        rate = tokens / (cost + step_cost * deepest)
        if rate > best_rate or unlikeliness == -1:
            best, best_rate = lengths.copy(), rate
    return best


class Costs:
    """What a step of each width takes, tracked by a Kalman filter over the logarithms.

    Most of what moves a step's time (the context, the hit rate, a busy machine) moves all widths together, and widths
    that are near each other cost alike. So one measurement informs them all. Only a change of width shows the ratios
    between widths, so now and then they are quoted too high or too low, by as much as they are in doubt.
    """

    FIRST_GUESS = 0.3  # of a step, for each row after the first
    NOISE = 0.15  # these are standard deviations: of one measurement,
    DRIFT = 0.02  # of the common factor from one round to the next,
    JUMP = 0.3  # and of that factor when the requests change
    MEMORY = 10_000  # rounds after which the ratios between widths are as uncertain as at first
    SLANTS = (0, 0, 0, -2, 0, 0, 0, 2)  # standard deviations that are added to the quotes of successive rounds

    def __init__(self, widest: int) -> None:
        self.widest = widest
        rows = np.arange(1, widest + 1)
        scale = np.log(rows)
        ratios = 0.06 * np.outer(scale, scale) + 0.01 * np.minimum.outer(scale, scale) + 0.001 * np.eye(widest)
        self._mean = np.log(1 + self.FIRST_GUESS * (rows - 1))
        self._covariance = ratios + 1e3  # the common factor is unknown
        self._growth = ratios / self.MEMORY + self.DRIFT**2
        self._seen: set[int] = set()
        self._rounds = self._absorbed = 0
        self._latest: deque[tuple[int, float]] = deque(maxlen=4)

    def observe(self, rows: int, seconds: float) -> None:
        """The filter runs only when a cost is asked for, so a step with no draft on offer pays almost nothing."""
        self._rounds += 1
        if rows in self._seen:  # a width's first round may capture a graph
            self._latest.append((rows, seconds))
        self._seen.add(rows)

    def disturb(self) -> None:
        """The next steps may be much slower or faster than the last."""
        self._absorb()
        self._covariance += self.JUMP**2

    def seconds(self, rows: int) -> float:
        self._absorb()
        return math.exp(self._mean[rows - 1])

    def relative(self, rows: int) -> list[float]:
        """The costs of `rows`, `rows` + 1 and so on, over that of `rows`."""
        self._absorb()
        index, covariance = rows - 1, self._covariance
        logs = self._mean[index:] - self._mean[index]
        if slant := self.SLANTS[self._rounds % len(self.SLANTS)]:
            doubt = covariance.diagonal()[index:] - 2 * covariance[index, index:] + covariance[index, index]
            logs += slant * np.sqrt(np.abs(doubt))
        costs: list[float] = np.exp(np.maximum(logs, 0)).tolist()
        return costs

    def _absorb(self) -> None:
        if not self._latest:
            return
        covariance = self._covariance
        covariance += (self._rounds - self._absorbed) * self._growth
        self._absorbed = self._rounds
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
        self._right, self._all = [0.0] * len(guesses), [0.0] * len(guesses)

    def __getitem__(self, kind: int) -> float:
        return (self._right[kind] + self.WEIGHT * self._guesses[kind]) / (self._all[kind] + self.WEIGHT)

    def observe(self, kind: int, right: bool) -> None:
        self._right[kind] = self.KEEP * self._right[kind] + right
        self._all[kind] = self.KEEP * self._all[kind] + 1
