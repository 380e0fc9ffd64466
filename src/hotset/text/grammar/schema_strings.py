"""Terminals for the strings that a schema allows, in every spelling that JSON has for them, or as bare text."""

from collections.abc import Sequence
from functools import lru_cache

from hotset.text.grammar.lark import (
    EVERYTHING,
    NOTHING,
    Lark,
    Ranges,
    character_class,
    either,
    intersection,
    quote,
    repeat,
)
from hotset.text.grammar.regexes import translate

_MAX_ESCAPED = 5_000  # characters in one enum, past which ASCII letters and digits have only their plain spelling
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = {0x22: '"', 0x5C: r"\\", 0x2F: r"\/", 8: "b", 12: "f", 10: "n", 13: "r", 9: "t"}

_DATE = (
    r"\d{4}-((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8]))"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
# The offset may be left out, as pydantic leaves it out: to force one would be to invent a time zone.
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_AMOUNT = r"\d+([.,]\d+)?"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_DOMAIN_LABEL = r"[a-zA-Z0-9\x80-\u{10ffff}-]+"
_MAILBOX_WORD = r"[\w!#$%&'*+/=?^`{|}~\x80-\u{10ffff}-]+"
_WORDS = rf"({_HEX}{{1,4}}:)"


def _uuid(version: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{_HEX}{{4}}-{_HEX}{{12}}"


def _ipv6() -> str:
    def tail(words: int) -> str:
        dotted = f"|{_WORDS}{{0,{words - 2}}}{_IPV4}" if words > 1 else ""
        return f"({_WORDS}{{0,{words - 1}}}{_HEX}{{1,4}}{dotted})?" if words else ""

    shortened = [f"{_WORDS}{{{before}}}:{tail(7 - before)}" for before in range(1, 8)]
    return "|".join([f"{_WORDS}{{7}}{_HEX}{{1,4}}", f"{_WORDS}{{6}}{_IPV4}", f"::{tail(7)}", *shortened])


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})[Tt ]{_TIME}",
    "duration": rf"-?P(({_AMOUNT}[YMWD]){{1,4}}(T({_AMOUNT}[HMS]){{1,3}})?|T({_AMOUNT}[HMS]){{1,3}})",
    "uuid": _uuid(_HEX),
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "hostname": rf"{_LABEL}(\.{_LABEL})*\.?",
    "email": rf'({_MAILBOX_WORD}(\.{_MAILBOX_WORD})*|"([^"\\]|\\.)*")'
    rf"@({_DOMAIN_LABEL}(\.{_DOMAIN_LABEL})*|\[[\w:.]+\])",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[^\x00-\x20]*",
}


class Spelling:
    """Terminals for text as it is, which is how some styles of call write a string."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._known: dict[Ranges, str] = {}

    def characters(self, ranges: Ranges) -> str:
        if ranges not in self._known:
            self._known[ranges] = self._spell(ranges)
        return self._known[ranges]

    def of_length(self, least: int = 0, most: int | None = None) -> str:
        return self._lark.terminal(repeat(self.characters(EVERYTHING), least, most))

    def matching(self, pattern: str, whole: bool) -> tuple[str, bool]:
        return translate(self._lark, self.characters, pattern, whole)

    def one_of(self, texts: Sequence[str]) -> str:
        return self._lark.terminal(either(map(quote, texts)))

    def _spell(self, ranges: Ranges) -> str:
        return self._lark.characters(ranges)


class JsonSpelling(Spelling):
    """Terminals for what stands between a JSON string's quotes. A surrogate pair is one character."""

    def one_of(self, texts: Sequence[str]) -> str:
        few = sum(map(len, texts)) <= _MAX_ESCAPED
        return self._lark.terminal(either(self._literal(text, few) for text in texts))

    def _literal(self, text: str, every_escape: bool) -> str:
        self._lark.spend(3 * len(text))
        parts = []
        for letter in text:
            if not every_escape and letter.isascii() and (letter.isalnum() or letter in " _-."):
                parts.append(f'"{letter}"')
            else:
                parts.append(self.characters(((ord(letter), ord(letter)),)))
        return _fused(parts)

    def _spell(self, ranges: Ranges) -> str:
        return self._lark.terminal(_json_characters(ranges))


def _fused(parts: list[str]) -> str:
    """Joins names and literals, with neighbouring literals as one."""
    fused: list[str] = []
    for part in parts:
        if fused and part[0] == '"' == fused[-1][0] and len(fused[-1]) < 1000:
            fused[-1] = fused[-1][:-1] + part[1:]
        else:
            fused.append(part)
    return " ".join(fused) or '""'


@lru_cache(maxsize=1024)
def _json_characters(ranges: Ranges) -> str:
    escapes = [short for code, short in _SHORT_ESCAPES.items() if intersection(ranges, ((code, code),))]
    if basic := intersection(ranges, ((0, 0xD7FF), (0xE000, 0xFFFF))):
        escapes.append("u" + _hexadecimal(basic, 4))
    lows: dict[Ranges, list[tuple[int, int]]] = {}  # the high surrogates that each set of low ones may follow
    for span, inner in _split(intersection(ranges, ((0x10000, 0x10FFFF),)), 0x400):
        pairs = tuple((0xDC00 + low, 0xDC00 + high) for low, high in inner)
        lows.setdefault(pairs, []).append((0xD7C0 + span[0], 0xD7C0 + span[1]))
    escapes += [rf"u{_hexadecimal(tuple(highs), 4)}\\u{_hexadecimal(low, 4)}" for low, highs in lows.items()]
    if not escapes:
        return NOTHING
    plain = intersection(ranges, _UNESCAPED)
    return f"/{character_class(plain) + '|' if plain else ''}\\\\({'|'.join(escapes)})/"


def _split(ranges: Ranges, size: int) -> list[tuple[tuple[int, int], Ranges]]:
    """Cuts ranges into blocks of `size`. Gives runs of block numbers, each with the ranges inside such a block."""
    partial: dict[int, list[tuple[int, int]]] = {}
    runs: list[tuple[tuple[int, int], Ranges]] = []
    for low, high in ranges:
        first_whole = -(-low // size)
        last_whole = (high + 1) // size - 1
        if first_whole <= last_whole:
            runs.append(((first_whole, last_whole), ((0, size - 1),)))
        for block in {low // size, high // size}:
            if not first_whole <= block <= last_whole:
                start = block * size
                partial.setdefault(block, []).append((max(low - start, 0), min(high - start, size - 1)))
    return sorted(runs + [((block, block), tuple(inner)) for block, inner in partial.items()])


def _hexadecimal(ranges: Ranges, width: int) -> str:
    """Gives a regex for these numbers in `width` hexadecimal digits of either case."""
    if not width:
        return ""
    options = []
    for (first, last), inner in _split(ranges, 16 ** (width - 1)):
        digits = "".join(dict.fromkeys("".join(f"{digit:x}{digit:X}" for digit in range(first, last + 1))))
        options.append(f"[{digits}]{_hexadecimal(inner, width - 1)}")
    return options[0] if len(options) == 1 else f"({'|'.join(options)})"
