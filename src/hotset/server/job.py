"""What every API is translated to, and what turns the engine's events back into that API's reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import pydantic

from hotset.engine.config import Sampling
from hotset.engine.events import Event, Progress, Result
from hotset.engine.request import Request
from hotset.llm import LLM
from hotset.server.body import Fields
from hotset.server.errors import ApiError
from hotset.server.wire import Json
from hotset.text.chat import ChatRequest
from hotset.text.tools import Schema

Frames = Iterator[Json | str]


class Reply(ABC):
    """Is told of every event, streamed or not. Each frame must be encoded before the next is taken."""

    def __init__(self, llm: LLM) -> None:
        self.model = llm.model.name

    @abstractmethod
    def start(self, progress: Progress) -> Frames: ...

    @abstractmethod
    def add(self, choice: int, event: Event) -> Frames: ...

    @abstractmethod
    def ping(self) -> Frames:
        """Something that a client's idle timer counts, which a comment is not."""

    @abstractmethod
    def finish(self, results: Sequence[Result]) -> Frames: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Frames: ...

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Json:
        """The unstreamed reply, after `finish`."""

    def streams_refusal(self, error: ApiError) -> bool:
        """Whether a client that asked for a stream wants this refusal as an event, and not as a status."""
        return False


@dataclass(frozen=True)
class Job:
    prompts: Sequence[str | list[int] | ChatRequest]  # one a choice
    reply: Reply
    sampling: Json = field(default_factory=dict)
    logprobs: int | None = None

    def submit(self, llm: LLM, post: Callable[[int, Event], object]) -> Iterator[Request]:
        """Starts the choices in order. `post` gets each one's index and events. If this raises, cancel the rest."""
        seed = llm.sampling.updated(self.sampling).seed
        for choice, prompt in enumerate(self.prompts):
            sampling = self.sampling | {"seed": None if seed is None else (seed + choice) % 2**64}
            yield llm.submit(prompt, partial(post, choice), logprobs=self.logprobs, **sampling)


@dataclass(frozen=True)
class Served:
    """The model, with what the APIs keep between requests. One for a server."""

    llm: LLM
    parse_special: bool = True  # whether a raw prompt may spell control tokens, unless its request says


class Body(Fields):
    """What all the APIs take. The engine checks the sampling settings, so they pass through as they are."""

    stream: bool = False
    chat_template_kwargs: Json | None = None
    max_tokens: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    repeat_penalty: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    seed: Any = None
    stop: Any = None

    @abstractmethod
    def job(self, llm: LLM) -> Job: ...

    def translate(self, served: Served) -> Job:
        """Turns the request into a job, or refuses it. It may be slow, so keep it off the event loop."""
        return self.job(served.llm)

    def sampling(self, **renamed: Any) -> Json:
        """`renamed` are the settings for which this API has a name of its own."""
        renamed["repeat_penalty"] = self.repetition_penalty
        values = {name: getattr(self, name, None) for name in Sampling.options()}
        values |= {name: value for name, value in renamed.items() if value is not None}
        # Users of other local servers write -1 for no limit and for a fresh seed.
        return values | {name: None for name in ("max_tokens", "seed") if values[name] == -1}


class Format(Fields):
    """Of the answer. Chat completions nest the schema one level further than the other APIs."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}  # noqa: RUF012  pydantic copies it
    given: Json | None = pydantic.Field(default=None, alias="schema")

    def demanded(self) -> Schema | None:
        if self.type == "text":
            return None
        schema: Schema | None = self.json_schema.get("schema", self.given)
        if schema is None and self.type == "json_schema":
            raise ApiError(400, 'The format is json_schema, but it has no "schema". Add one, or use json_object.')
        return {"type": "object"} if schema is None else schema
