"""OpenAI's `/v1/completions`."""

from array import array
from collections.abc import Sequence
from typing import Any, Literal

import pydantic

from hotset.engine.events import Event, Progress, Result
from hotset.llm import LLM
from hotset.server.apis.common.job import Frames, Job, Raw, Served
from hotset.server.apis.openai.choices import MAX_CHOICES, Choices, ChoicesBody
from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.fields import unsupported
from hotset.server.protocol.wire import Json, LazyList
from hotset.text.replies.parts import Text

MAX_PROMPT_STRINGS = 1024  # among the token ids of one prompt


class CompletionBody(ChoicesBody):
    prompt: Any
    logprobs: int | bool | None = None
    suffix: str = ""
    parse_special: bool | None = None
    skip_special_tokens: bool = True
    preserved_tokens: list[str] | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = pydantic.Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"

    def job(self, served: Served) -> Job:
        llm = served.llm
        logprobs = {True: 0, False: None}[self.logprobs] if isinstance(self.logprobs, bool) else self.logprobs
        logprobs = self.n_probs or logprobs
        if self.suffix:
            raise unsupported("suffix", "each model marks a gap in its own way. Write its control tokens in the prompt")
        if self.preserved_tokens and self.skip_special_tokens:
            raise unsupported(
                "preserved_tokens", "control tokens are shown all or none. Use skip_special_tokens: false"
            )
        if self.echo and logprobs is not None:
            raise ApiError(400, "A prompt's own logprobs are not reported. Leave out echo or logprobs.")
        special = served.parse_special if self.parse_special is None else self.parse_special
        prompts = [self._fitted(prompt, llm, special) for prompt in self._prompts()]
        count = len(prompts) * self.choices
        max_open = llm.config.parallel + llm.config.max_queue
        if count > max_open:
            cause = f"The prompts and n make {count} choices, and only {max_open} requests may be open."
            raise ApiError(400, f"{cause} Send several requests, or raise --max-queue.")
        reply = Completion(llm, self, prompts, logprobs is not None)
        raw = Raw(special=special, show_special=not self.skip_special_tokens, form=self.form())
        return Job(prompts, reply, self.sampling(llm), logprobs, self.choices, raw)

    def _prompts(self) -> list[Any]:
        """Reads the `prompt` field. A list with a token id in it is one prompt, and any other list is several."""
        several = isinstance(self.prompt, list) and self.prompt and int not in set(map(type, self.prompt))
        prompts: list[Any] = self.prompt if several else [self.prompt]
        if len(prompts) * self.choices > MAX_CHOICES:
            raise ApiError(400, f"The prompts and n make more than {MAX_CHOICES} choices. Send several requests.")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError(400, "prompt must be a string, a list of token ids, or a list of either.")
        return prompts

    def _fitted(self, prompt: str | list[Any], llm: LLM, special: bool) -> str | list[int]:
        """Tokenises a prompt here if its request wants more than the engine would do with it."""
        limit = llm.context - 1 if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        if isinstance(prompt, str) and self.add_special_tokens and not limit:
            return prompt
        pieces = [prompt] if isinstance(prompt, str) else prompt
        if sum(isinstance(piece, str) for piece in pieces) > MAX_PROMPT_STRINGS:
            raise ApiError(400, f"prompt mixes more than {MAX_PROMPT_STRINGS} strings with token ids. Join them.")
        ids: list[int] = []
        for piece in pieces:
            ids += llm.tokenize(piece, special=special) if isinstance(piece, str) else [piece]
        bos = llm.tokenizer.bos
        wants_bos = self.add_special_tokens and llm.tokenizer.add_bos and ids and isinstance(pieces[0], str)
        start = [bos] if wants_bos and bos is not None and ids[0] != bos else []
        if limit and (excess := len(start) + len(ids) - limit) > 0:
            ids = ids[excess:] if self.truncation_side == "left" else ids[:-excess]
        return start + ids


def _as_text(prompt: str | list[Any], llm: LLM, special: bool) -> str:
    """Decodes a prompt to be echoed. One that the engine is about to refuse gives nothing."""
    if isinstance(prompt, str):
        return prompt
    if len(prompt) > llm.context or set(map(type, prompt)) != {int}:
        return ""
    return llm.tokenizer.decode(prompt, special)


class Completion(Choices):
    ID = "cmpl-"
    CHUNK = "text_completion"
    WHOLE = "text_completion"

    def __init__(self, llm: LLM, body: CompletionBody, prompts: list[Any], logprobs: bool) -> None:
        super().__init__(llm, body, len(prompts))
        self._logprobs = logprobs
        self._echoed = [_as_text(prompt, llm, not body.skip_special_tokens) if body.echo else "" for prompt in prompts]
        self._offsets = [array("q") for _ in self._ledgers]  # in the reply's text, of each token shown
        self._shown = [0] * len(self._ledgers)  # characters

    def start(self, progress: Progress) -> Frames:
        for index in range(len(self._ledgers)):
            text = self._echoed[index // self._n]
            fields = self._prompt_fields(index)
            if text or fields:
                yield self._chunk(index, {"text": text, **fields})

    def add(self, choice: int, event: Event) -> Frames:
        self._ledgers[choice].add(event)
        texts = [part for part in event.parts if isinstance(part, Text)]
        first = len(self._offsets[choice])
        if self._logprobs:
            for text in texts:
                self._place(choice, text)
        if event.parts or event.result or self._ids(event):
            columns = self._columns(choice, [text.span for text in texts], first)
            fields = {"text": event.text + self._stop_text(event.result), "logprobs": columns, **self._ids(event)}
            yield self._chunk(choice, fields, event.result)

    def ping(self) -> Frames:
        yield self._chunk(0, {"text": ""})

    def _choice(self, index: int, result: Result) -> Json:
        text = self._echoed[index // self._n] + result.text + self._stop_text(result)
        return {"text": text, "logprobs": self._columns(index, self._spans[index], 0), **self._prompt_fields(index)}

    def _place(self, choice: int, text: Text) -> None:
        """Notes each token's offset in the reply. Those that share a character all point at it."""
        ledger = self._ledgers[choice]
        before = b""
        for position in ledger.positions([text.span]):
            offset = min(len(before.decode(errors="ignore")), len(text.text))
            self._offsets[choice].append(self._shown[choice] + offset)
            before += ledger.piece(position)
        self._shown[choice] += len(text.text)
        self._spans[choice].append(text.span)

    def _columns(self, choice: int, spans: Sequence[range], first: int) -> Json | None:
        if not self._logprobs:
            return None
        return self._ledgers[choice].columns(spans) | {"text_offset": LazyList(self._offsets[choice][first:].tolist)}
