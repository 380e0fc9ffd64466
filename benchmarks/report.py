"""How the comparisons order their runs and state their figures."""

import statistics
from collections.abc import Iterator, Sequence
from typing import TypeVar

Arm = TypeVar("Arm")


def interleaved(arms: Sequence[Arm], rounds: int) -> Iterator[Arm]:
    """Each arm once a round, in an order that turns around, so that a drift in the machine's speed favours none."""
    for step_number in range(rounds):
        yield from reversed(arms) if step_number % 2 else arms


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the lowest and highest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Each is of two runs from the same round."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], 2)


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(row)} |")
