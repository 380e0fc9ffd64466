"""Compiles what a request demands of its reply, lets go of what cannot be enforced, and says so."""

import json
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import llguidance

from hotset.host.errors import HotsetError
from hotset.text.conversation.schema import Pattern, Schema, check_limits
from hotset.text.conversation.style import Style
from hotset.text.conversation.tools import Tool
from hotset.text.grammar import trial
from hotset.text.grammar.lark import GrammarError, TooLargeError
from hotset.text.grammar.rules import Rules, Source
from hotset.text.tokens.tokenizer import Tokenizer, without_surrogates

log = logging.getLogger(__name__)

MAX_PATTERN = 500_000  # characters

_ANY_OBJECT: Schema = {"type": "object"}
_SAFE_LINES = 400  # a grammar of ours within both bounds is too small to need a trial
_SAFE_CHARACTERS = 30_000
_SORTING_SECONDS = 20  # to find the tools whose schemas cannot be used
_MAX_LOGGED = 8  # keywords of one schema
_PATTERN_NAMES = {"gbnf": "GBNF grammar", "lark": "Lark grammar", "regex": "regex", "choice": "list of choices"}


@dataclass(frozen=True)
class Demand:
    tools: Sequence[Tool]  # that may be called
    must_call: bool
    parallel: bool
    schema: Schema | None  # of the answer
    strict: bool = False  # refuse the answer's schema if a keyword of it cannot be enforced
    pattern: Pattern | None = None  # of the answer, in place of a schema

    @property
    def binding(self) -> bool:
        """Whether free text is ruled out."""
        return self.must_call or self.schema is not None or self.pattern is not None


class _Vocabulary:
    """A tokenizer as llguidance wants to see it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted({*tokenizer.tags.values(), *tokenizer.end_tokens})
        special = set(self.special_token_ids)
        self._bytes = {
            piece[0]: index for index, piece in enumerate(self.tokens) if len(piece) == 1 and index not in special
        }

    def __call__(self, text: bytes) -> list[int]:
        """Ids for exactly these bytes, with no space put first and nothing normalised."""
        lead = "\n" if self._tokenizer.space_prefix else ""
        ids = self._tokenizer.encode(lead + text.decode(errors="replace"))
        for skip in range(3):
            if b"".join(self.tokens[token] for token in ids[skip:]) == text:
                return ids[skip:]
        return [self._bytes[byte] for byte in text if byte in self._bytes]


class Compiler:
    """Compiles and caches one model's grammars.

    Its tables take a moment to build, and an agent sends the same tools with every request.
    """

    def __init__(self, tokenizer: Tokenizer, style: Style) -> None:
        if not tokenizer.end_tokens:
            raise HotsetError("This model has no end token, so its replies cannot be held to a format or to tools.")
        self.tokenizer = tokenizer
        self.style = style
        self.spell = _Vocabulary(tokenizer)
        try:
            wrapper = llguidance.TokenizerWrapper(self.spell)
            self._table = llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))
        except ValueError as error:
            raise HotsetError(f"This model's vocabulary cannot be held to a format or to tools: {error}") from error
        self._cached = lru_cache(maxsize=16)(self._compile)
        self._warn = lru_cache(maxsize=1024)(lambda message: log.warning("%s", message))

    def matcher(self, demand: Demand, raw: bool = False) -> llguidance.LLMatcher:
        """Gives a fresh matcher. With `raw` it is for the bare answer, with nothing of the model's style around it."""
        tools = [Source(tool.name, tool.parameters, tool.strict) for tool in demand.tools]
        answer = None if demand.schema is None else Source(None, demand.schema, demand.strict)
        if answer and demand.pattern:
            raise HotsetError("The request has both a JSON schema and a grammar for its answer. Send one of them.")
        for source in filter(None, (*tools, answer)):
            check_limits(source.schema, _subject(source.name))
        pattern = demand.pattern and _checked(demand.pattern)
        key = [list(map(vars, tools)), answer and vars(answer), pattern and vars(pattern)]
        try:
            text = without_surrogates(json.dumps(key, ensure_ascii=False, default=dict))
        except (TypeError, ValueError, RecursionError) as error:
            raise HotsetError("A schema is nested too deep, or holds what JSON cannot. Send plain JSON.") from error
        # Copies of a matcher share a lexer, whose limits one reply could use up for all. So only the text is kept.
        return self._new_matcher(self._cached(text, demand.parallel, not demand.must_call, raw))

    def _new_matcher(self, grammar: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._table, grammar, log_level=0, limits=trial.limits())

    def _compile(self, key: str, parallel: bool, may_answer: bool, raw: bool) -> str:
        """Tries everything together, and only if that fails looks for the part to blame."""
        listed, schema, pattern = json.loads(key)
        tools = [Source(**tool) for tool in listed]
        answer = Source(**schema) if schema else Pattern(**pattern) if pattern else None
        style = Style("json") if raw else self.style

        def attempt() -> str:
            return self._build(style, tools, parallel, answer, may_answer)

        if tools:
            try:
                return attempt()
            except GrammarError:
                pass
        if answer and may_answer:
            answer, grammar = self._usable_answer(style, answer)
            if not tools:
                return grammar
        deadline = time.monotonic() + _SORTING_SECONDS
        for index, tool in enumerate(tools):
            if time.monotonic() > deadline:
                raise HotsetError(f"The tools' schemas take over {_SORTING_SECONDS} s to compile. Send fewer of them.")
            tools[index] = self._usable_tool(tool)
        try:
            return attempt()
        except GrammarError as error:
            if any(not tool.strict for tool in tools):
                self._warn(f"The tools' schemas are not enforced, since together {error}.")
        tools = [tool if tool.strict else replace(tool, schema=_ANY_OBJECT) for tool in tools]
        try:
            return attempt()
        except GrammarError as error:
            raise HotsetError(f"The tools cannot be enforced: {error}. Send fewer of them.") from error

    def _usable_answer(self, style: Style, answer: Source | Pattern) -> tuple[Source | Pattern, str]:
        try:
            return answer, self._build(style, [], parallel=False, answer=answer, may_answer=True)
        except GrammarError as error:
            if isinstance(answer, Pattern):
                raise HotsetError(f"The {_PATTERN_NAMES[answer.kind]} cannot be used: {error}. Change it.") from error
            if not isinstance(error, TooLargeError) or answer.loose:
                raise HotsetError(f"{_subject(None)} cannot be used: {error}. Change it.") from error
        return self._usable_answer(style, replace(answer, loose=True))

    def _usable_tool(self, tool: Source) -> Source:
        try:
            self._build(self.style, [tool], parallel=False, answer=None, may_answer=False)
        except GrammarError as error:
            if isinstance(error, TooLargeError) and not tool.loose:
                return self._usable_tool(replace(tool, loose=True))
            if tool.strict:
                raise HotsetError(f"{_subject(tool.name)} cannot be used: {error}. Change it.") from error
            self._warn(f"{_subject(tool.name)} is not enforced: {error}.")
            return replace(tool, schema=_ANY_OBJECT)
        return tool

    def _build(
        self, style: Style, tools: list[Source], parallel: bool, answer: Source | Pattern | None, may_answer: bool
    ) -> str:
        """Gives the text of a grammar that is known to compile."""
        rules = Rules(style, self.tokenizer.tags)
        try:
            text = rules.reply(tools, parallel, answer, may_answer)
        except RecursionError as error:
            raise GrammarError("it is nested too deep") from error
        foreign = isinstance(answer, Pattern) and answer.kind == "lark"
        if (foreign or len(text) > _SAFE_CHARACTERS or text.count("\n") > _SAFE_LINES) and not trial.survives(text):
            raise TooLargeError(
                f"it is too deep, or takes over {trial.SECONDS} s or {trial.MEMORY >> 20} MiB to compile"
            )
        matcher = self._new_matcher(text)
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a grammar that allows nothing
        if matcher.is_error():
            raise TooLargeError(cause(matcher))
        for source in (*tools, answer):
            if isinstance(source, Source):
                self._report(source, rules.let_go.get(source.name, {}))
        return text

    def _report(self, source: Source, let_go: dict[tuple[str, str], bool]) -> None:
        for (keyword, place), matters in let_go.items():
            if matters and source.strict:
                raise HotsetError(
                    f"{_subject(source.name)} is strict, but `{keyword}` at {place!r} cannot be enforced. "
                    "Remove it, or set strict to false."
                )
        if let_go:
            named = [f"`{keyword}` at {place!r}" for keyword, place in list(let_go)[:_MAX_LOGGED]]
            more = f" and {len(let_go) - len(named)} more" if len(let_go) > len(named) else ""
            self._warn(f"{_subject(source.name)} is enforced except for {', '.join(named)}{more}.")


def _subject(tool: str | None) -> str:
    return "The response format's JSON schema" if tool is None else f"The schema of the tool {tool!r:.80}"


def _checked(pattern: Pattern) -> Pattern:
    if pattern.kind not in _PATTERN_NAMES:
        raise HotsetError(f"A pattern's kind is {pattern.kind!r:.40}. Use one of {', '.join(_PATTERN_NAMES)}.")
    name = _PATTERN_NAMES[pattern.kind]
    texts = pattern.source if pattern.kind == "choice" else (pattern.source,)
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
        raise HotsetError(f"The {name} must be {'one or more strings' if pattern.kind == 'choice' else 'a string'}.")
    if sum(map(len, texts)) + len(texts) > MAX_PATTERN:
        raise HotsetError(f"The {name} has more than {MAX_PATTERN:,} characters. Send a smaller one.")
    return pattern


def cause(matcher: llguidance.LLMatcher) -> str:
    """Gives the error without its place in the grammar's text, which the user never sees."""
    first, *rest = matcher.get_error().strip().splitlines()
    lines = [re.sub(r"at \d+\(\d+\): ", "", first), *(line[7:] for line in rest if line.startswith("error: "))]
    return " ".join(lines)[:300].rstrip(".")
