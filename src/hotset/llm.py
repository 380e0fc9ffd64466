"""The public class: text in, events out."""

import logging
import os
import weakref
from collections import abc
from collections.abc import Iterator, Mapping, Set
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hotset.engine.config import Reasoning, Sampling, recommended_sampling, split_options
from hotset.engine.engine import Engine
from hotset.engine.events import Event, Grammar, Result, Sink
from hotset.engine.loading import devices
from hotset.engine.loading.calibration import calibrated
from hotset.engine.loading.disk_cache import open_disk_cache
from hotset.engine.options import checked, switch, whole
from hotset.engine.requests.checks import PromptChecker
from hotset.engine.requests.endings import hold_endings
from hotset.engine.requests.output import Logits, LogitsSink, Output
from hotset.engine.requests.prompt import Prompt
from hotset.engine.requests.request import Request
from hotset.engine.requests.sequence import Sequence
from hotset.engine.requests.vision import Vision
from hotset.engine.stream import Stream
from hotset.experts.trace import check_traceable, with_routing_kept
from hotset.host.errors import HotsetError
from hotset.models import locate_model
from hotset.text.chat import Chat, ChatRequest, PreparedChat
from hotset.text.images.reader import ImageReader
from hotset.text.prompts.template import ChatTemplate
from hotset.text.replies.lines import LineLimits, LineReader
from hotset.text.replies.parts import PlainReader, Reader
from hotset.text.tokens.tokenizer import Tokenizer
from hotset.weights.gguf import ModelFile
from hotset.weights.locate import DEFAULT_MODEL

log = logging.getLogger(__name__)

Ids = abc.Sequence[int] | NDArray[np.integer]
Messages = abc.Sequence[Mapping[str, Any]]
Choice = tuple[Sink, Reader, Grammar | None]

MAX_LOGPROBS = 100


class LLM:
    """A loaded model. It is thread-safe, and requests that overlap share each pass over the weights.

    `model` is a GGUF file, a Hugging Face folder, `org/repo` or `org/repo:QUANT`. The keywords are the command line's
    flags, such as `device="cpu"` or `expert_cache="4G"`. Sampling ones, such as `temperature`, are the calls' defaults,
    and so are `reasoning` and `reasoning_budget`.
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
        self._reasoning = Reasoning().updated(Reasoning.among(options))
        self._label = os.fspath(model)
        self._file = ModelFile.open(locate_model(self._label, progress=True, tower=self.config.mmproj == "auto"))
        self.model = devices.plan_model(self._label, self._file, self.config)
        if self.config.trace_routing:
            check_traceable(self.config.trace_routing, self.model.plan)
            self.model = replace(self.model, plan=with_routing_kept(self.model.plan))
        sample = self.model.plan.sample
        if sample is None:
            raise HotsetError(f"{self._label}: this model has no output head. Use one that generates text.")
        self.sampling = recommended_sampling(self._file.metadata).updated(sampling)
        self.model, self.device = devices.place_model(self._label, self.model, self.config)
        self.config = calibrated(self.config, options, self._file, self.device)
        self.context = self.device.memory.limits.context
        if self.context > self.model.context:
            log.warning("--ctx %d is past the %d tokens that the model is made for.", self.context, self.model.context)
        self.tokenizer = Tokenizer(self._file)
        tower = self.model.tower
        self.vision = Vision(tower.layout, self.tokenizer, self.config.image_tokens) if tower else None
        self._checker = PromptChecker(self._label, self.tokenizer, self.context, self.model.vocabulary, self.vision)
        self._disk = open_disk_cache(
            self._file, self.model.plan, self.device, self.config, tower.plan if tower else None
        )
        if self.config.chat_template is not None:
            _ = self.chats  # a broken template is refused before the weights are read
        if first_prompt is not None:
            prompt = self.chats.prompt(_chat_request(first_prompt, {})) if _is_chat(first_prompt) else first_prompt
            self._to_prompt(prompt, special=first_prompt_special)
        self.engine = Engine(
            partial(devices.open_backend, self.model.plan, self.device, self.config),
            self.model.plan,
            sample.logits,
            self.device.memory.limits,
            self.config,
            {"device": self.device.name, "isa": self.device.isa},
            self._disk,
            tower,
        )
        weakref.finalize(self, self.engine.close)

    @cached_property
    def chats(self) -> Chat:
        image_tag = self.vision.layout.image_tag if self.vision else ""
        images = ImageReader(self.vision, self.context) if self.vision else None
        template = ChatTemplate(self._file, self.tokenizer, self.config.chat_template, image_tag)
        chats = Chat(template, self._checker.check_text_length, self._checker.check_length, self._disk, images)
        chats.defaults = self._reasoning.defaults()
        return chats

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """Returns a text's ids, and adds none. Text that spells a control token stays text, unless `special`."""
        if not isinstance(text, str):
            raise HotsetError(f"tokenize takes a string, not {type(text).__name__}.")
        return self.tokenizer.encode(text, checked("special", special, switch))

    def logits(self, ids: Ids) -> NDArray[np.float32]:
        """Computes [len(ids), vocabulary] logits afresh: row i scores the token that follows ids[i]."""
        prompt = self._checker.from_ids(ids)
        try:
            logits = np.empty((len(prompt.tokens), self.model.vocabulary), np.float32)
        except MemoryError:
            raise HotsetError(f"The logits of {len(prompt.tokens)} tokens do not fit in RAM. Pass fewer.") from None

        def fill(position: int, rows: Logits) -> None:
            logits[position : position + len(rows)] = rows

        self.scan_logits(ids, fill)
        return logits

    def scan_logits(self, ids: Ids, take: LogitsSink, *, start: int = 0) -> None:
        """Computes the rows of `logits` from `start` on, and keeps none: `take` gets a few at a time, in order.

        Its arguments are the first one's index and the rows. It runs on the engine's thread; this raises if it does.
        """
        prompt = self._checker.from_ids(ids)
        start = checked("start", start, whole(0, len(prompt.tokens) - 1))
        errors: list[Exception] = []

        def take_safely(position: int, rows: Logits) -> None:
            try:
                if not errors:
                    take(position, rows)
            except Exception as error:  # on the engine's thread it would end every request
                errors.append(error)

        Stream(partial(self._start_logits, prompt, start, take_safely)).result()
        if errors:
            raise errors[0]

    def generate(self, prompt: str | Ids, *, special: bool = False, **sampling: Any) -> Result:
        """Continues a prompt, with no template. A string gets the BOS token if the model asks for it.

        With `special`, control tokens are read in the prompt, shown in the reply, and matched by stop strings.
        """
        return self._stream(prompt, sampling, special=special).result()

    def chat(self, messages: Messages, **options: Any) -> Result:
        """Answers messages such as `[{"role": "user", "content": "Hi"}]`, through the chat template.

        An image is a content part such as `{"type": "image", "image": data}`, with a file's bytes or a PIL image.
        Besides sampling, the options are `tools`, `tool_choice`, `parallel_tool_calls`, `schema`, `reasoning`,
        `reasoning_budget`, `chat_template_kwargs` and `prefill`.
        """
        return self._stream(_chat_request(messages, options), options).result()

    def stream(self, prompt: str | Ids | Messages, *, special: bool = False, **options: Any) -> Stream:
        """Yields a reply as events with `text` and `tokens`. The last has the `result`.

        It works as `generate` does, or as `chat` if given messages.
        """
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
        """Starts a reply as `generate` or `chat` would, without waiting, for the server. A chat brings its own grammar.

        `logprobs` is how many of the likeliest tokens to report.
        Either this raises, or `sink` gets events on the engine's thread: progress, then tokens, and one that is `last`.
        """
        return self.submit_choices(prompt, [sink], grammar=grammar, logprobs=logprobs, special=special, **sampling)[0]

    def submit_choices(
        self,
        prompt: str | Ids | ChatRequest,
        sinks: abc.Sequence[Sink],
        *,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        special: bool = False,
        show_special: bool | None = None,
        prompt_logits: LogitsSink | None = None,
        lines: LineLimits | None = None,
        **sampling: Any,
    ) -> list[Request]:
        """Submits several replies to one prompt, which is prepared once. It starts them all or none.

        Each takes the seed after the last one's. `show_special` overrides `special` for the reply's text.
        `prompt_logits` is as `take` is to `scan_logits`. It has had every row before the first reply has a token.
        `lines` ends a reply to a raw prompt at a line.
        """
        max_open = self.config.parallel + self.config.max_queue
        if len(sinks) > max_open:
            raise HotsetError(
                f"{len(sinks)} replies were asked for at once, and only {max_open} requests may be open. "
                "Ask for fewer, or raise --max-queue."
            )
        count = None if logprobs is None else checked("logprobs", logprobs, whole(0, MAX_LOGPROBS))
        return self._start(
            prompt,
            sinks,
            sampling,
            grammar=grammar,
            logprobs=count,
            special=special,
            show_special=show_special,
            prompt_logits=prompt_logits,
            lines=lines,
        )

    def close(self) -> None:
        """Releases threads and memory, and writes what the disk cache lacks. Open requests end with an error."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, prompt: Any, options: Mapping[str, Any], *, special: bool = False) -> Stream:
        return Stream(lambda sink: self._start(prompt, [sink], options, special=special)[0])

    def _start(
        self,
        prompt: Any,
        sinks: abc.Sequence[Sink],
        options: Mapping[str, Any],
        *,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        special: bool = False,
        show_special: bool | None = None,
        prompt_logits: LogitsSink | None = None,
        lines: LineLimits | None = None,
    ) -> list[Request]:
        """Checks a prompt and its options, and submits a request for each sink."""
        sampling = self.sampling.updated(options)
        self._checker.check_range("logit_bias", list(sampling.logit_bias or ()))
        self._checker.check_range("stop_token_ids", sampling.stop_token_ids)
        if isinstance(prompt, ChatRequest):
            chat = self.chats.prepare(prompt, sampling.stop)
            checked_prompt = self._checker.from_ids(chat.prompt, chat.images)
            choices = self._chat_choices(chat, sinks, sampling)
        else:
            checked_prompt = self._to_prompt(prompt, special=special)
            shown = special if show_special is None else show_special
            choices = self._raw_choices(grammar, sinks, sampling, shown, lines)
        requests = []
        for index, (sink, reader, own_grammar) in enumerate(choices):
            own_sampling = sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + index)
            take = None if index else prompt_logits
            logits_from = None if take is None else 0
            sequence = Sequence(checked_prompt, own_sampling, self.context, self.tokenizer, logits_from=logits_from)
            held = hold_endings(own_grammar, sampling, self.tokenizer.end_tokens, self.model.vocabulary)
            output = Output(sequence, own_sampling, sink, reader, grammar=held, logprobs=logprobs, prompt_logits=take)
            requests.append(Request(sequence, output))
        self.engine.submit(*requests)
        return requests

    def _start_logits(self, prompt: Prompt, start: int, take: LogitsSink, sink: Sink) -> Request:
        sampling = self.sampling.updated({"max_tokens": 0, "temperature": 0})
        self._checker.check_range("logit_bias", list(sampling.logit_bias or ()))
        sequence = Sequence(prompt, sampling, self.context, self.tokenizer, logits_from=start)
        reader = PlainReader(self.tokenizer, sampling.stop, special=False)
        request = Request(sequence, Output(sequence, sampling, sink, reader, prompt_logits=take))
        self.engine.submit(request)
        return request

    def _chat_choices(self, first: PreparedChat, sinks: abc.Sequence[Sink], sampling: Sampling) -> Iterator[Choice]:
        stop_tokens = set(sampling.stop_token_ids) - self.tokenizer.end_tokens
        for index, sink in enumerate(sinks):
            chat = first.again() if index else first
            yield partial(_watch_chat, chat, stop_tokens, sink), chat.parser, chat.grammar

    def _raw_choices(
        self,
        grammar: Grammar | None,
        sinks: abc.Sequence[Sink],
        sampling: Sampling,
        special: bool,
        lines: LineLimits | None,
    ) -> Iterator[Choice]:
        for index, sink in enumerate(sinks):
            own = grammar.fork() if grammar and index else grammar
            reader = PlainReader(self.tokenizer, sampling.stop, special)
            yield partial(_watch_grammar, own, sink), LineReader(reader, lines) if lines else reader, own

    def _to_prompt(self, prompt: Any, *, special: bool) -> Prompt:
        if isinstance(prompt, str):
            return self._checker.from_text(prompt, special=checked("special", special, switch))
        return self._checker.from_ids(prompt)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _chat_request(messages: Any, options: dict[str, Any]) -> ChatRequest:
    """Builds a chat request, and takes its options out of `options`."""
    if not _is_chat(messages):
        raise HotsetError('A chat needs a list of messages, such as [{"role": "user", "content": "Hi"}].')
    own = {entry.name: options.pop(entry.name) for entry in fields(ChatRequest) if entry.name in options}
    return ChatRequest(**own | {"messages": messages})


def _watch_grammar(grammar: Grammar | None, sink: Sink, event: Event) -> None:
    """Passes an event on, or an error in place of a reply that has broken its grammar."""
    if event.result is not None and (breach := getattr(grammar, "breach", None)):
        event = Event(error=HotsetError(f"The reply could not be held to the schema: {breach}. Simplify it."))
    sink(event)


def _watch_chat(chat: PreparedChat, stop_tokens: Set[int], sink: Sink, event: Event) -> None:
    """Passes an event on. A whole reply is remembered first, since its echo may arrive at once."""
    result = event.result
    if result is not None and not (chat.grammar and chat.grammar.breach):
        cut = result.stop_string is not None or not stop_tokens.isdisjoint(result.tokens[-1:])
        try:
            if result.finish_reason != "cancelled" and not cut:
                chat.remember(result.message, result.tokens)
        except Exception:  # it costs only the next turn's cached tokens
            log.exception("A reply could not be remembered")
    _watch_grammar(chat.grammar, sink, event)
