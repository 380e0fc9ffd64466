"""A stretch of time on one track of a trace."""

from typing import NamedTuple


class Span(NamedTuple):
    track: str  # host, worker N, link or GPU; the last two have numbers too if there are several
    name: str
    begin: float  # seconds, by perf_counter
    end: float
