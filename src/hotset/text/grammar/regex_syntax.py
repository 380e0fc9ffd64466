"""Parses a regular expression: ECMAScript's syntax, and what Python and Rust commonly add to it."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from typing import Literal

from hotset.text.grammar.lark import EVERYTHING, LAST_CODE_POINT, GrammarError, Ranges, complement, union

MAX_LENGTH = 20_000
MAX_NESTING = 24

_CLASSES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union(
        [
            (9, 13),
            (0x2000, 0x200A),
            *((ord(one), ord(one)) for one in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
        ]
    ),
}
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0, "b": 8}
_CATEGORY_NAMES = {"Letter": "L", "Number": "N", "Mark": "M", "Punctuation": "P", "Symbol": "S"}
_COUNT = re.compile(r"[*+?]|\{([0-9]{1,12})\}|\{([0-9]{1,12})?,([0-9]{1,12})?\}")
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_OPENER = re.compile(r"\((?:\?(<?[=!])|\?:|\?P?<\w+>|(?!\?))")
_ASSERTION = re.compile(r"[$^]|\\[AZzbB]")
_BACKREFERENCE = re.compile(r"\\[1-9][0-9]*|\\k<\w+>|\(\?P=\w+\)")
_PAIR = re.compile(r"u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_CODE = re.compile(r"[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})")
_PROPERTY = re.compile(r"([pP])(?:\{([^}]*)\}|([A-Z]))")
_SET_SYNTAX = re.compile(r"\[:\^?[a-z]+:\]|&&")


class UnsupportedError(GrammarError):
    """The expression cannot be read here, though it may be valid in another dialect or too large."""


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Group:
    branches: "list[list[Node]]"


@dataclass(frozen=True)
class Repeat:
    node: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    group: Group
    negative: bool


# A "condition" (a word boundary, a lookbehind) matches no text, and a "backreference" text that is not known.
Mark = Literal["start", "end", "condition", "backreference"]
Node = Characters | Group | Repeat | Lookahead | Mark

_MARKS: dict[str, Mark] = {"^": "start", r"\A": "start", "$": "end", r"\Z": "end", r"\z": "end"}


def parse(source: str) -> Group:
    if len(source) > MAX_LENGTH:
        raise UnsupportedError(f"it has more than {MAX_LENGTH:,} characters")
    return _Parser(source).whole()


class _Parser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0
        self._flags = flags[1] if (flags := self._match(_FLAGS)) else ""

    def whole(self) -> Group:
        group = self._group(0)
        if self._at < len(self._source):
            raise GrammarError("a ) closes nothing")
        return group

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._source, self._at):
            self._at = match.end()
        return match

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _next(self) -> str:
        if self._at == len(self._source):
            raise GrammarError("it ends inside a [ or after a backslash")
        self._at += 1
        return self._source[self._at - 1]

    def _group(self, depth: int) -> Group:
        if depth > MAX_NESTING:
            raise UnsupportedError(f"its groups are nested more than {MAX_NESTING} deep")
        branches: list[list[Node]] = [[]]
        while self._at < len(self._source) and self._source[self._at] != ")":
            if self._take("|"):
                branches.append([])
            else:
                branches[-1].append(self._counted(self._atom(depth)))
        return Group(branches)

    def _counted(self, node: Node) -> Node:
        if not (count := self._match(_COUNT)):
            return node
        self._take("?")  # a lazy count matches the same texts
        if count[0] in "*+?":
            return Repeat(node, int(count[0] == "+"), 1 if count[0] == "?" else None)
        least = int(count[1] or count[2] or 0)
        most = int(count[1] or count[3]) if count[1] or count[3] else None
        if most is not None and most < least:
            raise GrammarError(f"the count {count[0]} runs backwards")
        return Repeat(node, least, most)

    def _atom(self, depth: int) -> Node:
        if assertion := self._match(_ASSERTION):
            return _MARKS.get(assertion[0], "condition")
        if self._match(_BACKREFERENCE):
            return "backreference"
        if opener := self._match(_OPENER):
            group = self._group(depth + 1)
            if not self._take(")"):
                raise GrammarError("a ( is never closed")
            if opener[1] in ("=", "!"):
                return Lookahead(group, opener[1] == "!")
            return "condition" if opener[1] else group
        if self._source[self._at] in "(*+?":
            raise UnsupportedError(f"{self._source[self._at : self._at + 4]!r} is not understood there")
        if self._take("."):
            return Characters(EVERYTHING if "s" in self._flags else complement(((10, 10),)))
        return Characters(self._set() if self._take("[") else self._folded(self._member()))

    def _set(self) -> Ranges:
        negated = self._take("^")
        spans: set[tuple[int, int]] = set()
        if not negated and self._source.startswith("]", self._at):
            raise UnsupportedError("dialects differ on a ] that starts a class")
        while not self._take("]"):
            if self._match(_SET_SYNTAX):
                raise UnsupportedError("POSIX classes and operations on classes are not understood")
            first = self._member()
            if _is_one(first) and not self._source.startswith("-]", self._at) and self._take("-"):
                last = self._member()
                if _is_one(last) and last < first:
                    raise GrammarError("a range of characters runs backwards")
                first = ((first[0][0], last[0][0]),) if _is_one(last) else (*first, (0x2D, 0x2D), *last)
            spans.update(first)
        ranges = self._folded(union(spans))
        return complement(ranges) if negated else ranges

    def _member(self) -> Ranges:
        """Reads a character or an escape."""
        if (letter := self._next()) != "\\":
            code = ord(letter)
        elif pair := self._match(_PAIR):
            code = ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        elif number := self._match(_CODE):
            code = min(int("".join(number.groups("")), 16), LAST_CODE_POINT)
        elif name := self._match(_PROPERTY):
            ranges = _category(name[2] or name[3] or "")
            return ranges if name[1] == "p" else complement(ranges)
        elif (letter := self._next()) in "dwsDWS":
            return _CLASSES[letter] if letter.islower() else complement(_CLASSES[letter.lower()])
        elif letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
            raise UnsupportedError(f"the escape \\{letter} is not understood")
        else:
            code = _CONTROLS.get(letter, ord(letter))
        return ((code, code),)

    def _folded(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        if sum(high - low for low, high in ranges) > 500:  # such a class holds both cases, unless it is of one script
            letters = [chr(code) for low, high in ranges for code in range(low, min(high, 0x7F) + 1)]
        else:
            letters = [chr(code) for low, high in ranges for code in range(low, high + 1)]
        others = [ord(other) for letter in letters if len(other := letter.swapcase()) == 1]
        return union([*ranges, *((code, code) for code in others)])


def _is_one(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _category(name: str) -> Ranges:
    name = _CATEGORY_NAMES.get(name, name)
    if len(name) not in (1, 2) or not (ranges := _category_ranges(name)):
        raise UnsupportedError(f"the Unicode property {name!r:.40} is not a general category")
    return ranges


@lru_cache(maxsize=64)
def _category_ranges(name: str) -> Ranges:
    return union(span for category, spans in _categories().items() if category.startswith(name) for span in spans)


@cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    spans: dict[str, list[tuple[int, int]]] = {}
    start = 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(LAST_CODE_POINT + 1)))):
        length = sum(1 for _ in run)
        spans.setdefault(category, []).append((start, start + length - 1))
        start += length
    return spans
