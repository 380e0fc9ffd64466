"""What passes between a request's owner and the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from hotset.host.errors import HotsetError
from hotset.text.grammar.masks import Mask
from hotset.text.replies.parts import Call, Part, Reasoning, Text, joined


@dataclass(frozen=True)
class Result:
    """A whole reply. `tokens` includes the one that ended it, whose text `text` leaves out."""

    text: str
    tokens: list[int]
    finish_reason: str  # stop, length, tool_calls or cancelled
    stats: dict[str, Any]
    stop_string: str | None = None  # the one that ended it, if any did
    reasoning: str = ""
    tool_calls: list[Call] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next of a chat's messages."""
        calls = [call.as_listed() for call in self.tool_calls]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


class Progress(NamedTuple):
    """How much of the prompt is in the KV cache, in tokens."""

    done: int
    total: int
    cached: int  # the part of `done` that was not computed


class Logprobs(NamedTuple):
    """A token's log-probabilities: natural logarithms, before any penalty, mask or temperature."""

    chosen: float
    top: list[tuple[int, float]]  # ids, likeliest first


@dataclass(slots=True)
class Event:
    """One step's part of a reply, which may be several tokens. Only the last has `result` or `error`."""

    parts: list[Part] = field(default_factory=list)  # lag the tokens while a character, stop or call is incomplete
    tokens: list[int] = field(default_factory=list)
    result: Result | None = None
    error: HotsetError | None = None
    logprobs: list[Logprobs] | None = None  # one a token, if asked for
    progress: Progress | None = None

    @property
    def text(self) -> str:
        return joined(self.parts, Text)

    @property
    def reasoning(self) -> str:
        return joined(self.parts, Reasoning)

    @property
    def last(self) -> bool:
        return self.result is not None or self.error is not None


# Called on the engine's thread between steps. It must be quick, and start no thread: that would inherit one CPU.
Sink = Callable[[Event], object]


class Grammar(Protocol):
    """Limits what may be drawn. Called on the engine's thread; an exception fails this request alone."""

    def mask(self) -> Mask | None:
        """Returns ceil(vocabulary / 32) words, where bit t % 32 of word t // 32 allows token t. None allows all."""

    def accept(self, token: int) -> object:
        """Takes in each token that is drawn, the end token too."""

    def fork(self) -> "Grammar":
        """Returns a copy, which can accept drafts without changing this one."""
