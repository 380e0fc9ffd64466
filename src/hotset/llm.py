"""The public class: text in, events out."""

import logging
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hotset.engine.config import Sampling, recommended_sampling, split_options
from hotset.engine.engine import Engine
from hotset.engine.errors import PromptTooLongError
from hotset.engine.events import Event, Grammar, Result, Sink
from hotset.engine.loading import devices
from hotset.engine.loading.calibration import calibrated
from hotset.engine.options import checked, switch, whole
from hotset.engine.requests.endings import hold_endings
from hotset.engine.requests.request import Request
from hotset.engine.stream import Stream
from hotset.experts.trace import check_traceable, with_routing_kept
from hotset.host.errors import HotsetError
from hotset.models import locate_model
from hotset.text.chat import Chat, ChatRequest, PreparedChat
from hotset.text.prompts.template import ChatTemplate
from hotset.text.replies.parts import PlainReader, Reader
from hotset.text.tokens.tokenizer import MAX_CHARACTERS, Tokenizer
from hotset.weights.gguf import ModelFile
from hotset.weights.locate import DEFAULT_MODEL

log = logging.getLogger(__name__)

Ids = Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]
Choice = tuple[Sink, Reader, Grammar | None]

MAX_LOGPROBS = 100


class LLM:
    """A loaded model. It is thread-safe, and requests that overlap share each pass over the weights.

    `model` is a GGUF file, a Hugging Face folder, `org/repo` or `org/repo:QUANT`. The keywords are the command line's
    flags, such as `device="cpu"` or `expert_cache="4G"`. Sampling ones, such as `temperature`, are the calls' defaults.
    `first_prompt` is anything that `stream` takes. If it cannot be answered, it is refused before any weight is read.
    `first_prompt_special` is that call's `special`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        first_prompt: str | Ids | Messages | None = None,
        first_prompt_special: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise HotsetError(f"The model must be a path or a hub name, not {type(model).__name__}.")
        self.config, sampling = split_options(options)
        self._label = os.fspath(model)
        self._file = ModelFile.open(locate_model(self._label, progress=True))
        self.model = devices.plan_model(self._label, self._file, self.config)
        if self.config.trace_routing:
            check_traceable(self.config.trace_routing, self.model.plan)
            self.model = replace(self.model, plan=with_routing_kept(self.model.plan))
        if (sample := self.model.plan.sample) is None:
            raise HotsetError(f"{self._label}: this model has no output head. Use one that generates text.")
        self.sampling = recommended_sampling(self._file.metadata).updated(sampling)
        self.device = devices.choose_device(self._label, self.model, self.config)
        self.config = calibrated(self.config, options, self._file, self.device)
        self.context = self.device.memory.limits.context
        if self.context > self.model.context:
            log.warning("--ctx %d is past the %d tokens that the model is made for.", self.context, self.model.context)
        self.tokenizer = Tokenizer(self._file)
        if self.config.chat_template is not None:
            _ = self.chats  # a broken template is refused before the weights are read
        if first_prompt is not None:
            prompt = _chat_request(first_prompt, {}) if _is_chat(first_prompt) else first_prompt
            self._prompt_ids(prompt, first_prompt_special)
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
    def chats(self) -> Chat:
        vet = partial(_refuse_huge, self._label, self.tokenizer, self.context)
        vet_count = partial(_refuse_too_many, self._label, self.context)
        return Chat(ChatTemplate(self._file, self.tokenizer, self.config.chat_template), vet, vet_count)

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """Returns a text's ids, and adds none. Text that spells a control token stays text, unless `special`."""
        if not isinstance(text, str):
            raise HotsetError(f"tokenize takes a string, not {type(text).__name__}.")
        return self.tokenizer.encode(text, checked("special", special, switch))

    def logits(self, ids: Ids) -> NDArray[np.float32]:
        """[len(ids), vocabulary]: row i scores the token that follows ids[i]. All are computed afresh."""
        prompt = self._checked_ids(ids)
        try:
            scores = np.empty((len(prompt), self.model.vocabulary), np.float32)
        except MemoryError:
            raise HotsetError(f"The logits of {len(prompt)} tokens do not fit in RAM. Pass fewer.") from None
        self._stream(prompt, {"max_tokens": 0, "temperature": 0}, scores=scores).result()
        return scores

    def generate(self, prompt: str | Ids, *, special: bool = False, **sampling: Any) -> Result:
        """Continue a prompt, with no template. A string gets the BOS token if the model asks for it.

        With `special`, control tokens are read in the prompt, shown in the reply, and matched by stop strings.
        """
        return self._stream(prompt, sampling, special=special).result()

    def chat(self, messages: Messages, **options: Any) -> Result:
        """Answer messages such as `[{"role": "user", "content": "Hi"}]`, through the chat template.

        Besides sampling, the options are `tools`, `tool_choice`, `parallel_tool_calls`, `schema`, `reasoning`,
        `reasoning_budget`, `chat_template_kwargs` and `prefill`.
        """
        return self._stream(_chat_request(messages, options), options).result()

    def stream(self, prompt: str | Ids | Messages, *, special: bool = False, **options: Any) -> Stream:
        """`generate`, or `chat` if given messages, as events with `text` and `tokens`. The last has the `result`."""
        return self._stream(_chat_request(prompt, options) if _is_chat(prompt) else prompt, options, special=special)

    def submit(
        self,
        prompt: str | Ids | ChatRequest,
        sink: Sink,
        *,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        special: bool = False,
        **sampling: Any,
    ) -> Request:
        """`generate` or `chat` without waiting, for the server. A chat brings its own grammar.

        `logprobs` is how many of the likeliest tokens to report.
        Either this raises, or `sink` gets events on the engine's thread: progress, then tokens, and one that is `last`.
        """
        return self.submit_choices(prompt, [sink], grammar=grammar, logprobs=logprobs, special=special, **sampling)[0]

    def submit_choices(
        self,
        prompt: str | Ids | ChatRequest,
        sinks: Sequence[Sink],
        *,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        special: bool = False,
        show_special: bool | None = None,
        **sampling: Any,
    ) -> list[Request]:
        """`submit` for several replies to one prompt, which is prepared once. It starts them all or none.

        Each takes the seed after the last one's. `show_special` overrides `special` for the reply's text.
        """
        if len(sinks) > (most := self.config.parallel + self.config.max_queue):
            raise HotsetError(
                f"{len(sinks)} replies were asked for at once, and only {most} requests may be open. "
                "Ask for fewer, or raise --max-queue."
            )
        count = None if logprobs is None else checked("logprobs", logprobs, whole(0, MAX_LOGPROBS))
        return self._start(prompt, sinks, sampling, grammar, special, show_special, logprobs=count)

    def close(self) -> None:
        """Release threads and memory. Open requests end with an error."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, prompt: Any, options: Mapping[str, Any], **extras: Any) -> Stream:
        return Stream(lambda sink: self._start(prompt, [sink], options, **extras)[0])

    def _start(
        self,
        prompt: Any,
        sinks: Sequence[Sink],
        options: Mapping[str, Any],
        grammar: Grammar | None = None,
        special: bool = False,
        show_special: bool | None = None,
        **extras: Any,
    ) -> list[Request]:
        sampling = self.sampling.updated(options)
        self._check_range("logit_bias", list(sampling.logit_bias or ()))
        self._check_range("stop_token_ids", sampling.stop_token_ids)
        if isinstance(prompt, ChatRequest):
            chat = self.chats.prepare(prompt, sampling.stop)
            ids, choices = self._checked_ids(chat.prompt), self._chat_choices(chat, sinks, sampling)
        else:
            ids = self._prompt_ids(prompt, special)
            choices = self._raw_choices(grammar, sinks, sampling, special if show_special is None else show_special)
        requests = []
        for index, (sink, reader, rules) in enumerate(choices):
            own = sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + index)
            held = hold_endings(rules, sampling, self.tokenizer.end_tokens, self.model.vocabulary)
            requests.append(
                Request(ids, own, self.context, self.tokenizer, sink, reader=reader, grammar=held, **extras)
            )
        self.engine.submit(*requests)
        return requests

    def _chat_choices(self, first: PreparedChat, sinks: Sequence[Sink], sampling: Sampling) -> Iterator[Choice]:
        cuts = set(sampling.stop_token_ids) - self.tokenizer.end_tokens
        for index, sink in enumerate(sinks):
            chat = first.again() if index else first
            yield partial(_watch_chat, chat, cuts, sink), chat.parser, chat.grammar

    def _raw_choices(
        self, grammar: Grammar | None, sinks: Sequence[Sink], sampling: Sampling, special: bool
    ) -> Iterator[Choice]:
        for index, sink in enumerate(sinks):
            own = grammar.fork() if grammar and index else grammar
            yield partial(_watch_grammar, own, sink), PlainReader(self.tokenizer, sampling.stop, special), own

    def _prompt_ids(self, prompt: Any, special: bool) -> list[int]:
        if isinstance(prompt, ChatRequest):
            prompt = self.chats.prompt(prompt)
        elif isinstance(prompt, str):
            _refuse_huge(self._label, self.tokenizer, self.context, prompt)
            prompt, bos = self.tokenize(prompt, special=special), self.tokenizer.bos
            if prompt and self.tokenizer.add_bos and bos is not None and prompt[0] != bos:
                prompt = [bos, *prompt]
        return self._checked_ids(prompt)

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
        _refuse_too_many(self._label, self.context, len(ids))
        self._check_range("The prompt", ids)
        return list(map(int, ids))

    def _check_range(self, what: str, ids: Sequence[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.model.vocabulary:
                raise HotsetError(
                    f"{what} has the token id {token}, and those of {self._label} run from 0 to "
                    f"{self.model.vocabulary - 1}. Use this model's own tokenizer."
                )


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _chat_request(messages: Any, options: dict[str, Any]) -> ChatRequest:
    """Takes its own options out of `options`."""
    if not _is_chat(messages):
        raise HotsetError('A chat needs a list of messages, such as [{"role": "user", "content": "Hi"}].')
    own = {entry.name: options.pop(entry.name) for entry in fields(ChatRequest) if entry.name in options}
    return ChatRequest(**own | {"messages": messages})


def _watch_grammar(grammar: Grammar | None, sink: Sink, event: Event) -> None:
    """Passes an event on, or an error in place of a reply that has broken its grammar."""
    if event.result is not None and (breach := getattr(grammar, "breach", None)):
        event = Event(error=HotsetError(f"The reply could not be held to the schema: {breach}. Simplify it."))
    sink(event)


def _watch_chat(chat: PreparedChat, cuts: Set[int], sink: Sink, event: Event) -> None:
    """Passes an event on. A whole reply is remembered first, since its echo may arrive at once."""
    result = event.result
    if result is not None and not (chat.grammar and chat.grammar.breach):
        cut = result.stop_string is not None or not cuts.isdisjoint(result.tokens[-1:])
        try:
            if result.finish_reason != "cancelled" and not cut:
                chat.remember(result.message, result.tokens)
        except Exception:  # it costs only the next turn's cached tokens
            log.exception("A reply could not be remembered")
    _watch_grammar(chat.grammar, sink, event)


def _refuse_too_many(label: str, context: int, tokens: int) -> None:
    if tokens > context:
        raise PromptTooLongError(label, tokens, context)


def _refuse_huge(label: str, tokenizer: Tokenizer, context: int, text: str) -> None:
    """Tokenising megabytes takes seconds. If a text's beginning overflows the context, the total is an estimate."""
    sample = min(max(1 << 19, 8 * context), MAX_CHARACTERS)
    if len(text) > 2 * sample or len(text) > MAX_CHARACTERS:
        count = len(tokenizer.encode(text[:sample], special=True))
        if count > context + 64:  # the cut may have split a word
            raise PromptTooLongError(label, count * len(text) // sample, context)
