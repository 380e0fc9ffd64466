"""Builds a grammar in llguidance's Lark dialect, within a bound on its size.

llguidance's lexer is greedy and never goes back. So a terminal must not be able to run on into what follows it.
"""

import json
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # of code points: inclusive, sorted and apart

LAST_CODE_POINT = 0x10FFFF
EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, LAST_CODE_POINT))
MAX_REPEATS = 1_000_000
NOTHING = r"/[a&&b]/"
ANY_TEXT = "/(?s:.*)/"

_MAX_WORK = 4_000_000  # in characters written, or the like in time


class GrammarError(Exception):
    """Says why a schema or a pattern gives no grammar."""


class TooLargeError(GrammarError):
    """The grammar has passed the bound on its size."""


class Lark:
    """A grammar that is being written.

    Definitions with the same body share a name. Terminals are in upper case, and rules in lower.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._work = 0

    def terminal(self, body: str) -> str:
        return self._shared("T", "", body)

    def rule(self, body: str, options: str = "") -> str:
        return self._shared("r", options, body)

    def reserve(self, prefix: str = "r") -> str:
        """Gives a name to use now and to define later."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self.spend(len(body) + 20)
        self._lines.append(f"{name}: {body}")

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise TooLargeError("its grammar is too large")

    def text(self, start: str) -> str:
        # Where only one text can follow, forcing would allow only one way of cutting it into tokens.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def characters(self, ranges: Ranges) -> str:
        """Gives a terminal for any one of the characters, as it is."""
        ranges = intersection(ranges, EVERYTHING)
        return self.terminal(f"/{character_class(ranges)}/" if ranges else NOTHING)

    def _shared(self, prefix: str, options: str, body: str) -> str:
        key = (prefix + options, body)
        if key not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]


def quote(text: str) -> str:
    """Gives a Lark literal, which is a JSON string with DEL escaped."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def repeat(atom: str, least: int, most: int | None) -> str:
    """Repeats a name or a bracketed expression. No reply is long enough to reach a bound over MAX_REPEATS."""
    if least > MAX_REPEATS:
        raise GrammarError(f"it asks for more than {MAX_REPEATS:,} of something")
    if most is None or most > MAX_REPEATS:
        return f"{atom}{{{least},}}" if least else f"{atom}*"
    return f"{atom}{{{least},{most}}}" if most else '""'


def character_class(ranges: Ranges) -> str:
    spans = (f"\\x{{{low:x}}}" + (f"-\\x{{{high:x}}}" if high > low else "") for low, high in ranges)
    return f"[{''.join(spans)}]"


def union(spans: Iterable[tuple[int, int]]) -> Ranges:
    joined: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if joined and low <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(high, joined[-1][1]))
        else:
            joined.append((low, high))
    return tuple(joined)


def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), LAST_CODE_POINT]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def intersection(first: Ranges, second: Ranges) -> Ranges:
    return complement(union(complement(first) + complement(second)))
