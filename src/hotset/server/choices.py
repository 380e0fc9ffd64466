"""What OpenAI's two kinds of completion share: a list of choices, streamed as chunks."""

import time
from abc import abstractmethod
from collections.abc import Sequence

import pydantic

from hotset.engine.events import Result
from hotset.llm import LLM
from hotset.server.body import Fields
from hotset.server.errors import ApiError
from hotset.server.job import Body, Frames, Reply
from hotset.server.logprobs import Ledger
from hotset.server.wire import Json, new_id

MAX_CHOICES = 16


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(Body):
    n: int = pydantic.Field(default=1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()


class Choices(Reply):
    ID: str
    CHUNK: str
    WHOLE: str

    def __init__(self, llm: LLM, body: ChoicesBody, count: int) -> None:
        super().__init__(llm)
        self._n, self._include_usage = body.n, body.stream_options.include_usage
        self._head = {"id": new_id(self.ID), "object": self.CHUNK, "created": int(time.time()), "model": self.model}
        self._ledgers = [Ledger(llm.tokenizer) for _ in range(count)]

    @abstractmethod
    def _choice(self, index: int, result: Result) -> Json:
        """Its own fields of an unstreamed choice."""

    def finish(self, results: Sequence[Result]) -> Frames:
        if self._include_usage:
            yield self._head | {"choices": [], "usage": self._usage(results), "timings": results[0].stats}
        yield "[DONE]"

    def fail(self, error: ApiError) -> Frames:
        yield error.for_openai()

    def whole(self, results: Sequence[Result]) -> Json:
        choices = [
            {"index": index, **self._choice(index, result), "finish_reason": result.finish_reason}
            for index, result in enumerate(results)
        ]
        usage = self._usage(results)
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": usage, "timings": results[0].stats}

    def _chunk(self, index: int, fields: Json, result: Result | None = None) -> Json:
        choice = {"index": index, "logprobs": None, **fields, "finish_reason": result and result.finish_reason}
        return self._head | {"choices": [choice]} | ({"timings": result.stats} if result else {})

    def _usage(self, results: Sequence[Result]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompt, cached = (
            sum(one.stats[key] for one in results[:: self._n]) for key in ("prompt_tokens", "cached_tokens")
        )
        generated, reasoning = (
            sum(one.stats[key] for one in results) for key in ("generated_tokens", "reasoning_tokens")
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
