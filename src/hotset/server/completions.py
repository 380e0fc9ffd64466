"""OpenAI's `/v1/completions`."""

from typing import Any

from hotset.engine.events import Event, Progress, Result
from hotset.llm import LLM
from hotset.server.choices import MAX_CHOICES, Choices, ChoicesBody
from hotset.server.errors import ApiError
from hotset.server.job import Frames, Job
from hotset.server.wire import Json
from hotset.text.parts import Text


class CompletionBody(ChoicesBody):
    prompt: Any
    logprobs: int | bool | None = None
    echo: bool = False
    suffix: str = ""

    def job(self, llm: LLM) -> Job:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"The prompts and n make more than {MAX_CHOICES} choices. Send several requests.")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError(400, "prompt must be a string, a list of token ids, or a list of either.")
        logprobs = {True: 0, False: None}[self.logprobs] if isinstance(self.logprobs, bool) else self.logprobs
        if self.suffix:
            raise ApiError(400, "suffix is not supported. Leave it out.")
        if self.echo and logprobs is not None:
            raise ApiError(400, "A prompt's own logprobs are not reported. Leave out echo or logprobs.")
        prompts = [prompt for prompt in prompts for _ in range(self.n)]
        return Job(prompts, Completion(llm, self, prompts, logprobs is not None), self.sampling(), logprobs)


class Completion(Choices):
    ID, CHUNK, WHOLE = "cmpl-", "text_completion", "text_completion"

    def __init__(self, llm: LLM, body: CompletionBody, prompts: list[Any], logprobs: bool) -> None:
        super().__init__(llm, body, len(prompts))
        self._tokenizer, self._logprobs = llm.tokenizer, logprobs
        self._echoed = prompts if body.echo else [""] * len(prompts)
        self._entries: list[list[Json]] = [[] for _ in prompts]
        self._shown = [0] * len(prompts)  # characters

    def start(self, progress: Progress) -> Frames:
        self._echoed = [one if isinstance(one, str) else self._tokenizer.decode(one) for one in self._echoed]
        for index, text in enumerate(self._echoed):
            if text:
                yield self._chunk(index, {"text": text})

    def add(self, choice: int, event: Event) -> Frames:
        self._ledgers[choice].add(event)
        entries = [one for part in event.parts if isinstance(part, Text) for one in self._placed(choice, part)]
        self._entries[choice] += entries
        if event.parts or event.result:
            yield self._chunk(choice, {"text": event.text, "logprobs": self._columns(entries)}, event.result)

    def ping(self) -> Frames:
        yield self._chunk(0, {"text": ""})

    def _choice(self, index: int, result: Result) -> Json:
        return {"text": self._echoed[index] + result.text, "logprobs": self._columns(self._entries[index])}

    def _placed(self, choice: int, text: Text) -> list[Json]:
        """With each token's offset in the reply. Those that share a character all point at it."""
        entries, before = self._ledgers[choice].entries(text), b""
        for entry in entries:
            entry["offset"] = self._shown[choice] + min(len(before.decode(errors="ignore")), len(text.text))
            before += bytes(entry["bytes"])
        self._shown[choice] += len(text.text)
        return entries

    def _columns(self, entries: list[Json]) -> Json | None:
        if not self._logprobs:
            return None
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {one["token"]: one["logprob"] for one in (*entry["top_logprobs"], entry)} for entry in entries
            ],
            "text_offset": [entry["offset"] for entry in entries],
        }
