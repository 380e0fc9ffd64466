"""Adds up what a batch costs."""

from collections import defaultdict
from time import perf_counter


class Meter:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.counters: dict[str, float] = defaultdict(float)
        self._since = perf_counter()

    def lap(self, term: str) -> float:
        """The time since the last lap was spent on `term`."""
        before, self._since = self._since, perf_counter()
        self.seconds[term] += self._since - before
        return self._since - before

    def timed_elsewhere(self, **seconds: float) -> None:
        """Native code timed what happened since the last lap."""
        for term, spent in seconds.items():
            self.seconds[term] += spent
        self._since = perf_counter()

    def count(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.counters[name] += amount
