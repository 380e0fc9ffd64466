"""Where the time went. Every term is timed by itself, and the wall time apart from them all."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from hotset.plan.limits import MAX_VERIFY_ROWS
from hotset.plan.outcome import add_into

TERMS = ("gpu_wait", "disk_wait", "expert_pool", "cpu_dense", "drafter", "commit", "sampling", "python")


def ratio(top: float | None, bottom: float | None, scale: float = 1.0) -> float | None:
    return None if top is None or not bottom else scale * top / bottom


class Stopwatch:
    """Times one step."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.laps: list[tuple[str, float, float]] = []
        self.began = self._mark = perf_counter()

    def lap(self, term: str) -> None:
        """Adds the time since the last lap to `term`."""
        now = perf_counter()
        self.seconds[term] = self.seconds.get(term, 0.0) + now - self._mark
        self.laps.append((term, self._mark, now))
        self._mark = now

    def take(self, seconds: Mapping[str, float]) -> None:
        """Accounts for the time since the last lap with the backend's own terms, whatever they add up to."""
        self._mark = perf_counter()
        add_into(self.seconds, seconds)

    def replace(self, seconds: Mapping[str, float]) -> None:
        """Makes these the step's only terms, as all else that was timed ran beside them."""
        self.seconds = dict.fromkeys(self.seconds, 0.0) | dict(seconds)


@dataclass
class Tally:
    """Sums over steps. A term or counter that no step reported is absent; `Outcome` lists them."""

    steps: int = 0
    tokens: int = 0
    wall: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)
    # These two are by depth in the chain of drafts.
    drafted: list[int] = field(default_factory=lambda: [0] * (MAX_VERIFY_ROWS - 1))
    accepted: list[int] = field(default_factory=lambda: [0] * (MAX_VERIFY_ROWS - 1))

    def add(self, tokens: int, wall: float, seconds: Mapping[str, float], counters: Mapping[str, float]) -> None:
        self.steps += 1
        self.tokens += tokens
        self.wall += wall
        add_into(self.seconds, seconds)
        add_into(self.counters, counters)

    def add_drafts(self, drafted: int, accepted: int) -> None:
        for depth in range(drafted):
            self.drafted[depth] += 1
            self.accepted[depth] += depth < accepted

    def copy(self) -> "Tally":
        return replace(self, **{name: value.copy() for name, value in vars(self).items() if hasattr(value, "copy")})

    def summary(self) -> dict[str, Any]:
        seconds = self.seconds
        counters = self.counters
        acceptance = [kept / count for kept, count in zip(self.accepted, self.drafted, strict=True) if count]
        terms = {term: 1e3 * seconds[term] / self.steps for term in TERMS if term in seconds}
        guesses, used = counters.get("guesses"), counters.get("guesses_used", 0)
        return {
            "rounds": self.steps,
            "tokens_per_round": ratio(self.tokens, self.steps),
            "drafted_tokens": sum(self.drafted),
            "accepted_tokens": sum(self.accepted),
            "acceptance": acceptance or None,
            "round_ms": ratio(self.wall, self.steps, 1e3),
            "terms_ms": terms or None,
            "hit_rate": ratio(counters.get("expert_hits"), counters.get("expert_uses")),
            "guesses": None if guesses is None else int(guesses),
            "guesses_used": None if guesses is None else int(used),
            "guesses_wasted": None if guesses is None else int(guesses - used),
            "ram_hit_rate": ratio(counters.get("ram_hits"), counters.get("ram_uses")),
            "disk_bytes": counters.get("disk_bytes"),
            "disk_gb_s": ratio(counters.get("disk_bytes"), counters.get("disk_seconds"), 1e-9),
            "pool_gb_s": ratio(counters.get("pool_bytes"), seconds.get("expert_pool"), 1e-9),
            "link_gb_s": ratio(counters.get("link_bytes"), counters.get("link_seconds"), 1e-9),
        }


@dataclass
class Totals:
    """The running sums that `Counters` reports. Only the engine's thread adds to them."""

    decode: Tally = field(default_factory=Tally)
    prefill: Tally = field(default_factory=Tally)
    finished: Counter[str] = field(default_factory=Counter)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


@dataclass(frozen=True)
class Counters:
    """The engine's totals since it started, and its state just now."""

    decode: Tally  # steps of decode rows and their drafts alone; `tokens` counts those that they yielded
    prefill: Tally  # all the others; `tokens` counts their rows
    finished: dict[str, int]  # requests, by finish reason or "error"
    preemptions: int
    prompt_tokens: int  # these three are of finished requests
    cached_tokens: int
    generated_tokens: int
    running: int
    waiting: int
    pages: int  # the whole KV cache, of which the rest are free
    pages_in_use: int
    pages_idle: int
    pages_saved: int  # in the page store
    page_saves: int
    page_restores: int
    checkpoints: int = 0  # of recurrent state and sliding windows, in RAM
