"""How the comparisons order their runs and state their figures."""

import random
import statistics
from collections.abc import Iterator, Sequence
from typing import TypeVar

Arm = TypeVar("Arm")


def interleaved(arms: Sequence[Arm], repetitions: int) -> Iterator[Arm]:
    """Yields each arm once a repetition, in an order that turns around, so that a drift in speed favours none."""
    for repetition in range(repetitions):
        yield from reversed(arms) if repetition % 2 else arms


def spread(values: Sequence[float], digits: int = 1) -> str:
    """Formats the median, and the lowest and highest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Formats the spread of ratios, each of two runs from the same repetition."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], 2)


def close_ratios(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Formats the median of ratios that lie near a bound, and its 95% interval by resampling the pairs."""
    pairs = [a / b for a, b in zip(ours, theirs, strict=True)]
    medians = sorted(statistics.median(random.Random(seed).choices(pairs, k=len(pairs))) for seed in range(1000))
    return f"{statistics.median(pairs):.3f} ({medians[25]:.3f}-{medians[-26]:.3f})"


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(row)} |")
