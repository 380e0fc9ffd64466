"""Which tokens may come next, when a reply must be JSON or must call tools correctly. Reasoning stays free."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Protocol, Self

import llguidance
import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError
from hotset.text.reply import Opening, ReplyParser
from hotset.text.rules import ANY_OBJECT, Rules
from hotset.text.schema import Pattern
from hotset.text.style import (
    CALL,
    CHANNEL,
    END,
    END_THINK,
    FUNCTION,
    HARMONY,
    MESSAGE,
    START,
    THINK,
    Scanner,
    Style,
    Tag,
)
from hotset.text.tokenizer import Tokenizer, without_surrogates
from hotset.text.tools import Schema, Tool

Mask = NDArray[np.uint32]  # [ceil(vocabulary / 32)], a row of Window.masks

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Constraint(Protocol):
    """One reply's state. Ask for `mask()` before each token, and `accept` each token that is kept."""

    @property
    def breach(self) -> str | None:
        """Why the reply is not of the form that was demanded, if it is not."""

    def mask(self) -> Mask | None:
        """None when nothing is forbidden."""

    def accept(self, token: int) -> None: ...

    def fork(self) -> Self: ...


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
        self._bytes = {piece[0]: at for at, piece in enumerate(self.tokens) if len(piece) == 1 and at not in special}

    def __call__(self, text: bytes) -> list[int]:
        """Ids for exactly these bytes, with no space put first and nothing normalised."""
        lead = "\n" if self._tokenizer.space_prefix else ""
        ids = self._tokenizer.encode(lead + text.decode(errors="replace"))
        for skip in range(3):
            if b"".join(self.tokens[token] for token in ids[skip:]) == text:
                return ids[skip:]
        return [self._bytes[byte] for byte in text if byte in self._bytes]


class Compiler:
    """One for a model. Its tables take a moment to build, and an agent sends the same tools with every request."""

    def __init__(self, tokenizer: Tokenizer, style: Style) -> None:
        if not tokenizer.end_tokens:
            raise HotsetError("This model has no end token, so its replies cannot be held to a format or to tools.")
        self.tokenizer, self.style = tokenizer, style
        self.spell = _Vocabulary(tokenizer)
        try:
            wrapper = llguidance.TokenizerWrapper(self.spell)
            self._table = llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))
        except ValueError as error:
            raise HotsetError(f"This model's vocabulary cannot be held to a format or to tools: {error}") from error
        self._compile = lru_cache(maxsize=16)(self._new_matcher)

    def matcher(self, demand: Demand) -> llguidance.LLMatcher:
        matcher = self._try(demand)
        if matcher.is_error() and demand.schema is not None:
            alone = self._try(Demand((), False, False, demand.schema))
            if alone.is_error():
                raise HotsetError(f"The response format's JSON schema cannot be used: {_cause(alone)}. Simplify it.")
        if matcher.is_error():
            matcher = self._try(replace(demand, tools=[self._usable(tool) for tool in demand.tools]))
        if matcher.is_error():  # too much together
            matcher = self._try(replace(demand, tools=[replace(tool, parameters=ANY_OBJECT) for tool in demand.tools]))
        if matcher.is_error():
            raise HotsetError(f"The tools cannot be enforced: {_cause(matcher)}. Send fewer of them.")
        return matcher.deep_copy()

    def _usable(self, tool: Tool) -> Tool:
        text = self._text(Demand([tool], True, False, None))
        return (
            replace(tool, parameters=ANY_OBJECT) if llguidance.LLMatcher.validate_grammar(text, self._table) else tool
        )

    def _try(self, demand: Demand) -> llguidance.LLMatcher:
        return self._compile(self._text(demand))

    def _text(self, demand: Demand) -> str:
        rules = Rules(self.style, self.tokenizer.tags)
        return without_surrogates(rules.reply(demand.tools, demand.parallel, demand.schema, not demand.must_call))

    def _new_matcher(self, text: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._table, text, log_level=0, limits=_LIMITS)


def _cause(matcher: llguidance.LLMatcher) -> str:
    """Without the place in the grammar's text, which the user never sees. A regex's fault comes lines later."""
    first, *rest = matcher.get_error().strip().splitlines()
    lines = [re.sub(r"\Aat \d+\(\d+\): ", "", first), *(line[7:] for line in rest if line.startswith("error: "))]
    return " ".join(lines)[:300].rstrip(".")


class _Phase(Enum):
    UNDECIDED = auto()  # the model may yet open a think block
    THINKING = auto()
    FREE = auto()  # until a call opens, or in Harmony until the message ends
    BOUND = auto()
    OFF = auto()


class Grammar:
    """If a token breaks it, or llguidance reaches a limit, `error` says so and nothing more is forbidden."""

    def __init__(self, compiler: Compiler, demand: Demand, opening: Opening, answer: str = "") -> None:
        """`answer` is the supplied beginning of the answer."""
        self.error: str | None = None
        self._compiler, self._demand = compiler, demand
        self._tokenizer, self._style = compiler.tokenizer, compiler.style
        self._harmony = self._style.kind == "harmony"
        self._matcher = compiler.matcher(demand)
        self._scanner = Scanner(self._tokenizer, self._style, calls=bool(demand.tools), starts_text=False)
        self._phase = _Phase.BOUND if demand.binding and not self._harmony else _Phase.FREE
        if opening.thinking and not self._harmony:
            self._phase = _Phase.THINKING
        elif opening is Opening.FRESH and self._harmony:
            self._bind(Tag(START), "assistant")
        elif opening is Opening.FRESH and (self._style.thinks or not demand.binding):
            self._phase = _Phase.UNDECIDED
        elif opening is Opening.MID_ANSWER and demand.schema is not None and not demand.must_call:
            header = (Tag(START), "assistant", Tag(CHANNEL), "final", Tag(MESSAGE)) if self._harmony else ()
            self._bind(*header, answer)
            if self.error:
                raise HotsetError("The last assistant message does not begin as the response format asks. Remove it.")

    @classmethod
    def raw(
        cls, compiler: Compiler, schema: Schema | None = None, pattern: Pattern | None = None, strict: bool = False
    ) -> Self:
        """Makes the grammar of a raw completion, which has no reasoning and no calls."""
        return cls(compiler, Demand((), False, False, schema, strict, pattern), Opening.ANSWER)

    @property
    def breach(self) -> str | None:
        return self.error if self._demand.binding else None

    def mask(self) -> Mask | None:
        binding = self._demand.binding
        if self._phase is _Phase.OFF or not (binding or self._phase is _Phase.BOUND):
            return None
        if self._phase in (_Phase.THINKING, _Phase.FREE):
            return self._unfinished
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: self._words].copy()
        if self._matcher.is_error():
            self._give_up()
            return None
        if self._phase is _Phase.UNDECIDED and THINK in self._tokenizer.tags:
            mask |= _bits([self._tokenizer.tags[THINK]], self._tokenizer.size)
        return mask

    def accept(self, token: int) -> None:
        tags = self._tokenizer.tags
        if token in self._tokenizer.end_tokens:
            self._phase = _Phase.OFF
        elif self._phase is _Phase.BOUND or (
            self._phase is _Phase.UNDECIDED and self._demand.binding and token != tags.get(THINK)
        ):
            waiting = self._phase is _Phase.UNDECIDED and self._tokenizer.piece(token).isspace()
            self._consume([token])
            if waiting and self._phase is _Phase.BOUND:  # GLM breaks the line before it thinks
                self._phase = _Phase.UNDECIDED
            if self._harmony and token == tags[MESSAGE] and self._phase is _Phase.BOUND and self._matcher.is_stopped():
                self._phase = _Phase.FREE
        elif self._phase is not _Phase.OFF:
            self._watch(self._scanner.push(token))

    def fork(self) -> Self:
        """A copy that can be told of drafts."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._scanner = copy.deepcopy(self._scanner, {id(self._tokenizer): self._tokenizer})
        return other

    def _watch(self, parts: list[str]) -> None:
        """Follows free text to where the grammar starts, which may be inside a token."""
        for at, part in enumerate(parts):
            tag = part if isinstance(part, Tag) else None
            if self._harmony:
                if tag == END:
                    self._bind()
            elif self._phase is _Phase.THINKING:
                if tag == END_THINK and self._demand.binding:
                    return self._bind(*parts[at + 1 :])
                self._phase = _Phase.FREE if tag == END_THINK else _Phase.THINKING
            elif tag == THINK and self._phase is _Phase.UNDECIDED:
                self._phase = _Phase.THINKING
            elif tag in self._style.openers:
                opener = [Tag(CALL), "\n", FUNCTION] if tag == FUNCTION else [Tag(self._style.openers[0])]
                return self._bind(*opener, *parts[at + 1 :], *self._scanner.finish())
            elif part.strip():
                self._phase = _Phase.FREE
        return None

    def _bind(self, *parts: str) -> None:
        """Starts the grammar, which these parts have already begun."""
        self._matcher.reset()
        ids: list[int] = []
        for part in parts:
            is_token = isinstance(part, Tag) and part in self._tokenizer.tags
            ids += [self._tokenizer.tags[part]] if is_token else self._compiler.spell(without_surrogates(part).encode())
        self._consume(ids)

    def _consume(self, ids: list[int]) -> None:
        self._phase = _Phase.BOUND
        if not self._matcher.consume_tokens(ids):
            self._give_up()

    def _give_up(self) -> None:
        self._phase, self.error = _Phase.OFF, _cause(self._matcher)

    @property
    def _words(self) -> int:
        return -(-self._tokenizer.size // 32)

    @cached_property
    def _unfinished(self) -> Mask:
        """Reasoning may not end the turn, or hold the call, while an answer is owed."""
        tags = self._tokenizer.tags
        names = set(HARMONY) - {END} if self._harmony else self._style.openers
        return _all_but(
            [*self._tokenizer.end_tokens, *(tags[name] for name in names if name in tags)], self._tokenizer.size
        )


class NoCalls:
    """For when tools are in the prompt but may not be called: it forbids the opening tokens."""

    breach = None

    def __init__(self, openers: Sequence[int], size: int) -> None:
        self._mask = _all_but(openers, size)

    def mask(self) -> Mask | None:
        return self._mask

    def accept(self, token: int) -> None:
        """Every position has the same mask."""

    def fork(self) -> Self:
        return self


class Budget:
    """Closes the reasoning once it has had its tokens, and otherwise leaves the reply to `inner`."""

    def __init__(
        self, inner: Constraint | None, parser: ReplyParser, tokens: int, closer: list[int], tokenizer: Tokenizer
    ) -> None:
        """The parser is for this alone."""
        self._inner, self._parser, self._tokens, self._closer = inner, parser, tokens, closer
        self._tokenizer = tokenizer
        self._written = 0  # of the closer

    @property
    def breach(self) -> str | None:
        return self._inner.breach if self._inner else None

    def mask(self) -> Mask | None:
        if self._spent:
            return _bits([self._closer[self._written]], self._tokenizer.size)
        return self._inner.mask() if self._inner else None

    def accept(self, token: int) -> None:
        if self._spent:
            self._written = (self._written + 1) % len(self._closer)
        self._parser.push(token)
        if self._inner:
            self._inner.accept(token)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._inner = self._inner.fork() if self._inner else None
        other._parser = copy.deepcopy(self._parser, {id(self._tokenizer): self._tokenizer})
        return other

    @property
    def _spent(self) -> bool:
        return self._parser.thinking and self._parser.reasoning_tokens >= self._tokens


def _bits(tokens: Sequence[int], size: int) -> Mask:
    allowed = np.zeros(-(-size // 32) * 32, bool)
    allowed[[token for token in tokens if token < size]] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def _all_but(tokens: Sequence[int], size: int) -> Mask:
    mask = ~_bits(tokens, size)
    mask[-1] &= np.uint32(0xFFFFFFFF >> (-size % 32))
    return mask
