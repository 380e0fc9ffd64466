"""The public class: text in, events out."""

import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from hotset.engine import devices
from hotset.engine.config import recommended_sampling, split_options
from hotset.engine.engine import Engine
from hotset.engine.errors import PromptTooLongError
from hotset.engine.events import Grammar, Result, Sink
from hotset.engine.options import checked, whole
from hotset.engine.request import Request
from hotset.engine.stream import Stream
from hotset.host.errors import HotsetError
from hotset.models import FAMILIES
from hotset.text.tokenizer import Tokenizer
from hotset.weights.gguf import ModelFile
from hotset.weights.locate import DEFAULT_MODEL, locate

if TYPE_CHECKING:
    from hotset.text.template import ChatTemplate

log = logging.getLogger(__name__)

Ids = Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]

MAX_LOGPROBS = 100


class LLM:
    """A loaded model. It is thread-safe, and requests that overlap share each pass over the weights.

    `model` is a GGUF file, a Hugging Face folder, `org/repo` or `org/repo:QUANT`. The keywords are the command line's
    flags, such as `device="cpu"` or `expert_cache="4G"`. Sampling ones, such as `temperature`, are the calls' defaults.
    `first_prompt` is anything that `stream` takes. If it cannot be answered, it is refused before any weight is read.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        first_prompt: str | Ids | Messages | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise HotsetError(f"The model must be a path or a hub name, not {type(model).__name__}.")
        self.config, sampling = split_options(options)
        self._label = os.fspath(model)
        self._file = ModelFile.open(locate(self._label, families=FAMILIES, progress=True))
        self.model = devices.plan_model(self._label, self._file, self.config)
        if (sample := self.model.plan.sample) is None:
            raise HotsetError(f"{self._label}: this model has no output head. Use one that generates text.")
        self.sampling = recommended_sampling(self._file.metadata).updated(sampling)
        self.device = devices.choose_device(self._label, self.model, self.config)
        self.context = self.device.memory.limits.context
        if self.context > self.model.context:
            log.warning("--ctx %d is past the %d tokens that the model is made for.", self.context, self.model.context)
        self.tokenizer = Tokenizer(self._file)
        if self.config.chat_template is not None:
            _ = self.template  # a broken one is refused before the weights are read
        if first_prompt is not None:
            self._any_ids(first_prompt)
        self.engine = Engine(
            partial(devices.open_backend, self.model.plan, self.device, self.config),
            self.model.plan,
            sample.logits,
            self.device.memory.limits,
            self.config,
            {"device": self.device.name, "isa": self.device.isa},
        )
        weakref.finalize(self, self.engine.close)

    @cached_property
    def template(self) -> "ChatTemplate":
        from hotset.text.template import ChatTemplate

        return ChatTemplate(self._file, self.tokenizer, self.config.chat_template)

    def tokenize(self, text: str) -> list[int]:
        """Adds nothing, and text that spells a control token stays text."""
        if not isinstance(text, str):
            raise HotsetError(f"tokenize takes a string, not {type(text).__name__}.")
        return self.tokenizer.encode(text)

    def logits(self, ids: Ids) -> NDArray[np.float32]:
        """[len(ids), vocabulary]: row i scores the token that follows ids[i]. All are computed afresh."""
        prompt = self._checked_ids(ids)
        try:
            scores = np.empty((len(prompt), self.model.vocabulary), np.float32)
        except MemoryError:
            raise HotsetError(f"The logits of {len(prompt)} tokens do not fit in RAM. Pass fewer.") from None
        self._stream(prompt, {"max_tokens": 0, "temperature": 0}, scores=scores).result()
        return scores

    def generate(self, prompt: str | Ids, **sampling: Any) -> Result:
        """Continue a prompt, with no template. A string gets the BOS token if the model asks for it."""
        return self._stream(self._text_ids(prompt), sampling).result()

    def chat(self, messages: Messages, **sampling: Any) -> Result:
        """Answer messages such as `[{"role": "user", "content": "Hi"}]`, through the chat template."""
        return self._stream(self._chat_ids(messages), sampling, chat=True).result()

    def stream(self, prompt: str | Ids | Messages, **sampling: Any) -> Stream:
        """`generate`, or `chat` if given messages, as events with `text` and `tokens`. The last has the `result`."""
        ids, chat = self._any_ids(prompt)
        return self._stream(ids, sampling, chat=chat)

    def submit(
        self,
        prompt: str | Ids,
        sink: Sink,
        *,
        chat: bool = False,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        **sampling: Any,
    ) -> Request:
        """`generate` without waiting, for the server.

        `chat` says that the ids came from the template, so the reply starts a text and does not continue one.
        `logprobs` is how many of the likeliest tokens to report.
        Either this raises, or `sink` gets events on the engine's thread: progress, then tokens, and one that is `last`.
        """
        count = None if logprobs is None else checked("logprobs", logprobs, whole(0, MAX_LOGPROBS))
        return self._start(self._text_ids(prompt), sink, sampling, chat=chat, grammar=grammar, logprobs=count)

    def close(self) -> None:
        """Release threads and memory. Open requests end with an error."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, prompt: list[int], options: Mapping[str, Any], **extras: Any) -> Stream:
        return Stream(lambda sink: self._start(prompt, sink, options, **extras))

    def _start(self, prompt: list[int], sink: Sink, options: Mapping[str, Any], **extras: Any) -> Request:
        sampling = self.sampling.updated(options)
        self._check_range("logit_bias", list(sampling.logit_bias or ()))
        request = Request(prompt, sampling, self.context, self.tokenizer, sink, **extras)
        self.engine.submit(request)
        return request

    def _any_ids(self, prompt: Any) -> tuple[list[int], bool]:
        """The ids, and whether they came from messages."""
        chat = isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
        return self._chat_ids(prompt) if chat else self._text_ids(prompt), chat

    def _chat_ids(self, messages: Any) -> list[int]:
        if not isinstance(messages, list | tuple) or not messages or not all(isinstance(m, Mapping) for m in messages):
            raise HotsetError('A chat needs a list of messages, such as [{"role": "user", "content": "Hi"}].')
        return self._checked_ids(self.template.encode(messages))

    def _text_ids(self, prompt: Any) -> list[int]:
        if not isinstance(prompt, str):
            return self._checked_ids(prompt)
        ids, bos = self.tokenizer.encode(prompt), self.tokenizer.bos
        return self._checked_ids([bos, *ids] if ids and self.tokenizer.add_bos and bos is not None else ids)

    def _checked_ids(self, prompt: Any) -> list[int]:
        ids = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(ids, list | tuple | range) or not all(
            issubclass(kind, int | np.integer) and kind is not bool for kind in set(map(type, ids))
        ):
            raise HotsetError(
                "Token ids must be a flat list of whole numbers. Pass text to generate, or messages to chat."
            )
        if not ids:
            raise HotsetError("The prompt is empty. Give at least one token.")
        if len(ids) > self.context:
            raise PromptTooLongError(self._label, len(ids), self.context)
        self._check_range("The prompt", ids)
        return list(map(int, ids))

    def _check_range(self, what: str, ids: Sequence[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.model.vocabulary:
                raise HotsetError(
                    f"{what} has the token id {token}, and those of {self._label} run from 0 to "
                    f"{self.model.vocabulary - 1}. Use this model's own tokenizer."
                )
