"""JSON as models get it wrong, made valid in one pass. What was valid keeps its spelling, so no number is rounded."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn

MAX_DEPTH = 100  # clients' parsers give up at 128 and beyond


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError("a number is too large for a double")
    return value


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite)
_TOKEN = re.compile(
    r"""(?P<space>[ \t\r\n]++)
    |(?P<quote>"{3}|'{3}|"|')(?P<string>(?:[^"'\\]++|\\.|(?!(?P=quote))["'])*+)(?P=quote)
    |(?P<number>[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?)
    |(?P<word>[Tt]rue|[Ff]alse|null|None)
    |[][{}(),:]""",
    re.VERBOSE | re.DOTALL,
)
_IN_STRING = re.compile(
    r"""(?P<pair>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})
    |(?P<half>\\u[dD][89a-fA-F][0-9a-fA-F]{2})
    |(?P<code>\\x[0-9a-fA-F]{2}|\\U[0-9a-fA-F]{8})
    |\\.|["\x00-\x1f]""",
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_SPACE = re.compile(r"[ \t\r\n]*+")
_ONLY_CLOSERS = re.compile(r"[]}\s]*+\Z")
_GAP = re.compile(r"[ \t\r\n,:]*+")


def load(text: str) -> Any:
    """Gives the value of strict JSON. Raises ValueError for anything else, and for numbers that Python cannot hold."""
    try:
        return _DECODER.decode(text)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def repair(text: str, start: int = 0, close: bool = False) -> tuple[str, int]:
    """Gives valid JSON for the value at `start`, and where that value ends. Raises ValueError if there is none.

    It takes Python's literals, trailing commas, and raw line breaks and stray backslashes in strings. If `close`,
    brackets that are still open at the end of the text are closed.
    """
    out: list[str] = []
    brackets: list[tuple[str, int]] = []  # the closer that is due, and the place of its opener in `out`
    offset = _skip(_SPACE, text, start)
    while brackets or not out:
        token = _TOKEN.match(text, offset)
        if token is None or (token[0] in _CLOSERS.values() and not (brackets and token[0] == brackets[-1][0])):
            if not (close and brackets and _ONLY_CLOSERS.match(text, offset)):
                raise ValueError("neither JSON nor Python")
            out += [closer for closer, _ in reversed(brackets)]
            offset = len(text)
            break
        offset = token.end()
        if token[0] in _CLOSERS:
            if len(brackets) == MAX_DEPTH:
                raise ValueError("nested too deeply")
            brackets.append((_CLOSERS[token[0]], len(out)))
            out.append(token[0].replace("(", "["))
        elif token[0] in _CLOSERS.values():
            _close(out, *brackets.pop())
        else:
            out.append(_scalar(token))
    load(repaired := "".join(out))
    return repaired, offset


def _close(out: list[str], closer: str, opened: int) -> None:
    last = len(out) - 1 - out[-1].isspace()
    if out[last] == ",":
        out[last] = ""
    elif closer == ")" and len(load("".join(out[opened:]) + "]")) == 1:
        raise ValueError("brackets around one value make no tuple")
    out.append(closer.replace(")", "]"))


def _scalar(token: re.Match[str]) -> str:
    if token["quote"]:
        return '"' + _IN_STRING.sub(_escape, token["string"]) + '"'
    if token["number"]:  # Python also writes +1, .5 and 5.
        return re.sub(r"(?<![0-9])\.", "0.", re.sub(r"\.(?![0-9])", ".0", token[0].removeprefix("+")))
    return _WORDS.get(token[0], token[0])


def _escape(match: re.Match[str]) -> str:
    written = match[0]
    if match["half"]:
        return "\ufffd"
    if match["code"]:
        code = int.from_bytes(bytes.fromhex(written[2:]))
        if code > 0x10FFFF or 0xD800 <= code < 0xE000:
            return "\ufffd"
        written = chr(code)
    elif written == "\\'":
        return "'"
    elif match["pair"] or (len(written) == 2 and written[1] in '"\\/bfnrtuU'):  # a bad \u or \U is refused later
        return written
    return json.dumps(written, ensure_ascii=False)[1:-1]


def children(text: str) -> Iterator[str]:
    """Yields the text of each item of a valid JSON list, or of an object's keys and values by turns."""
    offset = _skip(_GAP, text, 1)
    while offset < len(text) - 1:
        end = _DECODER.raw_decode(text, offset)[1]
        yield text[offset:end]
        offset = _skip(_GAP, text, end)


def _skip(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset
