"""Translates GBNF, llama.cpp's notation for grammars.

GBNF has no lexer, and llguidance's is greedy. Two translations are exact: a grammar with no recursion becomes one
terminal, and any other has a terminal for each single character.
"""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from hotset.text.grammar.lark import EVERYTHING, LAST_CODE_POINT, GrammarError, Lark, complement, either, repeat, union

MAX_NESTING = 64

_SPACE = re.compile(r"(?:\s+|#[^\r\n]*)*+")
_HEAD = re.compile(r"([\w-]++)\s*+::=")
_NAME = re.compile(r"[\w-]+")
_COUNT = re.compile(r"[*+?]|\{\s*([0-9]{1,12})\s*(,\s*([0-9]{1,12})?\s*)?\}")
_CHARACTER = re.compile(r"\\x([0-9a-fA-F]{2})|\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|\\([tnr\\\"\[\]-])|([^\\])")
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,9})\]>|<[^>]+>)")
_OWN_NAME = re.compile(r"\bg[0-9]+\b")


def translate(lark: Lark, source: str, tags: Mapping[str, int]) -> str:
    """Gives the name of the root. `tags` has the tokens that the grammar may name."""
    return _Translator(lark, source, tags).root()


class _Translator:
    def __init__(self, lark: Lark, source: str, tags: Mapping[str, int]) -> None:
        self._lark = lark
        self._source = source.removeprefix("\ufeff")
        self._tags = tags
        self._at = 0
        self._names: dict[str, str] = {}  # ours, by the grammar's
        self._bodies: dict[str, str] = {}  # by our name
        self._optional: dict[str, str] = {}  # what each group that is `x?` holds
        self._has_tokens = False

    def root(self) -> str:
        while self._skip():
            if not (head := self._match(_HEAD)):
                raise self._fault("a rule like name ::= ...")
            name = self._name(head[1])
            self._bodies[name] = self._as_loop(name, self._branches(0))
        root = self._name("root")
        for name, ours in self._names.items():
            if ours not in self._bodies:
                raise GrammarError(f"it has no rule {name!r:.60}")
        uses = {root: _OWN_NAME.findall(self._bodies[root])}
        pending = list(uses[root])
        while pending:
            if (name := pending.pop()) not in uses:
                uses[name] = _OWN_NAME.findall(self._bodies[name])
                pending += uses[name]
        case = str if self._has_tokens or _is_recursive(uses) else str.upper
        for name in uses:
            self._lark.define(case(name), case(self._bodies[name]))
        return case(root)

    def _name(self, name: str) -> str:
        if name not in self._names:
            self._names[name] = self._lark.reserve("g")
        return self._names[name]

    def _group(self, body: str) -> str:
        """Gives brackets a name, since llguidance nests few of them."""
        name = self._lark.reserve("g")
        self._bodies[name] = body
        return name

    def _fault(self, expected: str) -> GrammarError:
        line = self._source.count("\n", 0, self._at) + 1
        return GrammarError(f"line {line} should have {expected} at {self._source[self._at : self._at + 20]!r}")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._source, self._at):
            self._at = match.end()
        return match

    def _skip(self) -> str:
        """Skips white space and comments, and gives the next character if there is one."""
        self._match(_SPACE)
        return self._source[self._at : self._at + 1]

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _branches(self, depth: int) -> list[list[str]]:
        if depth > MAX_NESTING:
            raise GrammarError(f"its brackets are nested more than {MAX_NESTING} deep")
        branches: list[list[str]] = [[]]
        while self._skip() not in ("", ")") and not _HEAD.match(self._source, self._at):
            self._lark.spend(10)
            if self._take("|"):
                branches.append([])
            elif branches[-1] and (count := self._match(_COUNT)):
                inner = branches[-1].pop()
                branches[-1].append(self._group(repeat(self._group(inner), *self._bounds(count))))
                if count[0] == "?":
                    self._optional[branches[-1][-1]] = inner
            else:
                branches[-1].append(self._atom(depth))
        return branches

    def _as_loop(self, name: str, branches: list[list[str]]) -> str:
        """Writes a rule that ends in itself as a loop. Otherwise each mask would be slower than the last."""
        again = [one[:-1] for one in branches if one and name in (one[-1], self._optional.get(one[-1]))]
        last = [one for one in branches if one[-1:] != [name]]
        last = [one[:-1] if one and self._optional.get(one[-1]) == name else one for one in last]
        return f"{_choice(again)}* {_choice(last)}" if again and last else _choice(branches)

    def _bounds(self, count: re.Match[str]) -> tuple[int, int | None]:
        if count[1] is None:
            return int(count[0] == "+"), 1 if count[0] == "?" else None
        most = count[3] if count[2] else count[1]
        if most is not None and int(most) < int(count[1]):
            raise GrammarError(f"the count {count[0]!r} runs backwards")
        return int(count[1]), None if most is None else int(most)

    def _atom(self, depth: int) -> str:
        if self._take('"'):
            letters = []
            while not self._take('"'):
                code = self._character()
                letters.append(self._lark.characters(((code, code),)))
            return " ".join(letters) or '""'
        if self._take("["):
            return self._class()
        if self._take("."):
            return self._lark.characters(EVERYTHING)
        if self._take("("):
            body = _choice(self._branches(depth + 1))
            if not self._take(")"):
                raise self._fault("a )")
            return self._group(body)
        if token := self._match(_TOKEN):
            if token[3] is None and token[2] not in self._tags:
                raise GrammarError(f"the model has no token {token[2]!r:.60}")
            self._has_tokens = True
            return f"<[{'^' * len(token[1])}{token[3] or self._tags[token[2]]}]>"
        if name := self._match(_NAME):
            return self._name(name[0])
        raise self._fault("a name, a string, a class or a bracket")

    def _class(self) -> str:
        negated = self._take("^")
        spans = []
        while not self._take("]"):
            low = high = self._character()
            if not self._source.startswith("-]", self._at) and self._take("-"):
                high = self._character()
            if low <= high:
                spans.append((low, high))
        return self._lark.characters(complement(union(spans)) if negated else union(spans))

    def _character(self) -> int:
        self._lark.spend(10)
        if not (match := self._match(_CHARACTER)):
            raise self._fault("a character, a known escape, or the end of the string or class")
        if digits := match[1] or match[2] or match[3]:
            return min(int(digits, 16), LAST_CODE_POINT)
        return ord(match[5] or {"t": "\t", "n": "\n", "r": "\r"}.get(match[4], match[4]))


def _choice(branches: list[list[str]]) -> str:
    return either(" ".join(branch) or '""' for branch in branches)


def _is_recursive(uses: Mapping[str, list[str]]) -> bool:
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False
