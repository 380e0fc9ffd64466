"""Adds up what a batch costs."""

from collections import defaultdict
from time import perf_counter


class Meter:
    """Collects the seconds and counters of an `Outcome`. Each lap runs from the end of the last."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.counters: dict[str, float] = defaultdict(float)
        self._since = perf_counter()

    def lap(self, term: str) -> float:
        """Adds the time since the last lap to `term`, and returns it."""
        now = perf_counter()
        seconds = now - self._since
        self._since = now
        self.seconds[term] += seconds
        return seconds

    def timed_elsewhere(self, **seconds: float) -> None:
        """Ends a lap that native code has timed, term by term."""
        for term, spent in seconds.items():
            self.seconds[term] += spent
        self._since = perf_counter()

    def count(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.counters[name] += amount
