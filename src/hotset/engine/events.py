"""What passes between a request's owner and the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError


@dataclass(frozen=True)
class Result:
    """A whole reply. `tokens` includes the one that ended it, whose text `text` leaves out."""

    text: str
    tokens: list[int]
    finish_reason: str  # stop, length or cancelled
    stats: dict[str, Any]
    stop_string: str | None = None  # the one that ended it, if any did


class Progress(NamedTuple):
    """How much of the prompt is in the KV pool, in tokens."""

    done: int
    total: int
    cached: int  # the part of `done` that was not computed


class Logprobs(NamedTuple):
    """Natural logarithms, from the model's logits before any penalty, mask or temperature."""

    chosen: float
    top: list[tuple[int, float]]  # ids, likeliest first


@dataclass(slots=True)
class Event:
    """One round's part of a reply, which may be several tokens. Only the last has `result` or `error`."""

    text: str = ""  # may lag behind the tokens, while a character or a stop string is incomplete
    tokens: list[int] = field(default_factory=list)
    result: Result | None = None
    error: HotsetError | None = None
    logprobs: list[Logprobs] | None = None  # one a token, if asked for
    progress: Progress | None = None

    @property
    def last(self) -> bool:
        return self.result is not None or self.error is not None


# Called on the engine's thread between rounds. It must be quick, and start no thread: that would inherit one CPU.
Sink = Callable[[Event], object]


class Grammar(Protocol):
    """Limits what may be drawn. Called on the engine's thread; an exception fails this request alone."""

    def mask(self) -> NDArray[np.uint32] | None:
        """[ceil(vocabulary / 32)] words, where bit t % 32 of word t // 32 allows token t. None allows all."""

    def accept(self, token: int) -> object:
        """Told of every token that is drawn, the end token too."""

    def fork(self) -> "Grammar":
        """One in the same state, that can be told of drafts without changing this one."""
