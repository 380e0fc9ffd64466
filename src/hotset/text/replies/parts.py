"""What a reply is made of, and how the engine reads one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from hotset.text.tokens.stream import TextStream
from hotset.text.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str
    span: range = field(default=range(0), compare=False)  # positions in the reply of the tokens that it stands for


@dataclass(frozen=True)
class Call:
    """A tool call. It is sent whole, once it has been read, so `arguments` is always a valid JSON object."""

    index: int
    id: str
    name: str
    arguments: str

    def as_listed(self) -> dict[str, Any]:
        """Gives the call as an entry of a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


Part = Reasoning | Text | Call


def joined(parts: Sequence[Part], kind: type[Reasoning] | type[Text]) -> str:
    return "".join(part.text for part in parts if isinstance(part, kind))


class Reader(Protocol):
    """Turns a reply's tokens into its parts.

    Push every generated token, the end token too, until there is a `stop_string`. Then call `finish()`.
    """

    stop_string: str | None
    reasoning_tokens: int

    def push(self, token: int) -> list[Part]: ...

    def finish(self) -> list[Part]: ...


class PlainReader:
    """Reads a completion, all of which is text.

    If `special`, control tokens are text like any other, except that the one that ends the reply is not shown.
    """

    reasoning_tokens = 0

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], special: bool = False) -> None:
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._special = special
        self._stream = TextStream(tokenizer, stop, special=special)
        self._held_end: int | None = None  # an end token, which is shown if the reply goes on after all
        self._tokens_read = 0
        self._tokens_shown = 0

    def push(self, token: int) -> list[Part]:
        parts = [] if self._held_end is None else self._read(self._held_end)
        self._held_end = None
        ends = token in self._tokenizer.end_tokens
        if ends and not (self._special and self._stream.stops_at(token)):
            self._held_end = token
            return parts
        return parts + self._read(token)

    def finish(self) -> list[Part]:
        return self._show(self._stream.finish())

    def _read(self, token: int) -> list[Part]:
        self._tokens_read += 1
        if token in self._tokenizer.end_tokens and not self._special:
            return []
        return self._show(self._stream.push(token))

    def _show(self, text: str) -> list[Part]:
        self.stop_string = self._stream.stop_string
        if not text:
            return []
        span = range(self._tokens_shown, self._tokens_read)
        self._tokens_shown = self._tokens_read
        return [Text(text, span)]
