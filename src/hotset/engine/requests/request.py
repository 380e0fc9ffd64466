"""One request: its tokens, how they are drawn, and the reply as it grows."""

import logging
import secrets
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.engine.config import Sampling
from hotset.engine.errors import ReplyError
from hotset.engine.events import Event, Grammar, Logprobs, Progress, Result, Sink
from hotset.engine.kv.pages import PageTable
from hotset.engine.requests.adjustments import LogitAdjustments
from hotset.engine.stats import Tally, ratio
from hotset.host.errors import HotsetError
from hotset.text.replies.parts import Call, Part, Reader, Reasoning, Text, joined
from hotset.text.tokens.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Mask = NDArray[np.uint32]

COLDEST = 1e-5  # lower temperatures are greedy, since dividing by them can overflow float32


def find_logprobs(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    count = min(count, len(logits))
    best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    top = sorted(((index, float(shifted[index]) - total) for index in best), key=lambda pair: (-pair[1], pair[0]))
    return Logprobs(float(shifted[token]) - total, top)


def _as_words(mask: Mask | None, words: int) -> Mask | None:
    return None if mask is None else mask.view(np.uint32).reshape(words)


class Request:
    """Once it is submitted, `cancel` is for any thread and all the rest belongs to the engine's."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        context: int,
        tokenizer: Tokenizer,
        sink: Sink,
        *,
        reader: Reader,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        scores: NDArray[np.float32] | None = None,
    ) -> None:
        self.tokens = list(prompt)  # and then the reply
        self.drafts: list[int] = []  # guesses at what follows, for the step in hand
        self.settled = range(0)  # its rows of the last batch, without the drafts that were rejected
        self.prompt_length = len(prompt)
        self.tokenizer = tokenizer
        self.sink = sink
        self.scores = scores  # [prompt, vocabulary] to fill with every row's logits; such a request shares no page
        self.needs_logits = scores is not None or logprobs is not None
        self.adjustments = LogitAdjustments(sampling, prompt)
        self.lease = PageTable()
        self.tally = Tally()  # the steps in which it was decoding
        self.cancelled = False
        self.finish_reason: str | None = None
        self.error: HotsetError | None = None
        self.arrival = 0  # its place among all requests
        self.due = 0  # its turn among the prompts being read
        self.cached = self.preemptions = 0
        self.diverged_at: int | None = None
        self.began: float | None = None  # when it first left the queue

        self._end = context if sampling.max_tokens is None else min(context, len(prompt) + sampling.max_tokens)
        self._grammar = grammar
        self._stop_tokens = frozenset(sampling.stop_token_ids)
        self._logprobs = logprobs
        self._reader = reader
        self._parts: list[Part] = []
        self._computed = 0  # rows of the prompt
        self._submitted = perf_counter()
        self._first_token: float | None = None
        self._last_token = 0.0
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        temperature = sampling.temperature if sampling.temperature >= COLDEST else 0.0
        self.draw = (seed, temperature, sampling.top_p, sampling.min_p, max(sampling.top_k, 0))  # DRAW's first fields

    def cancel(self) -> None:
        """Stop within a step. The sink still gets a last event, and what was computed stays cached."""
        self.cancelled = True

    @property
    def pending(self) -> int:
        """Rows to compute before the next token can be drawn."""
        return len(self.tokens) - self.lease.length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def left(self) -> int:
        """The most tokens that the reply may yet get."""
        return self._end - len(self.tokens)

    @property
    def decoding(self) -> bool:
        return self.lease.length + 1 == len(self.tokens) > self.prompt_length

    @property
    def over(self) -> bool:
        return self.cancelled or self.finish_reason is not None or self.error is not None

    def outputs(self, rows: int) -> int:
        """How many of its next `rows` and its drafts need logits. They are the last ones."""
        return rows if self.scores is not None else int(rows == self.pending) + len(self.drafts)

    def masks(self, words: int) -> list[Mask | None]:
        """Of the next token, and of the one after each draft. Drops the drafts from the first that is forbidden."""
        if (grammar := self._grammar) is None:
            return []
        try:
            masks = [_as_words(grammar.mask(), words)]
            for token in self.drafts:
                if (mask := masks[-1]) is not None and not mask.item(token // 32) >> token % 32 & 1:
                    break
                grammar = grammar.fork() if len(masks) == 1 else grammar
                grammar.accept(token)
                masks.append(_as_words(grammar.mask(), words))
        except Exception as error:
            if self.drafts:  # it may be failing on a token that will never be drawn
                self.drafts = []
                return self.masks(words)
            self._blame_grammar(error)
            return []
        del self.drafts[len(masks) - 1 :]
        return masks

    def progress(self) -> Event:
        self.cached = max(0, self.lease.length - self._computed)
        return Event(progress=Progress(self.lease.length, self.prompt_length, self.cached))

    def advance(self, rows: int, drawn: list[int], logits: NDArray[np.float32] | None) -> Event | None:
        """Take in a batch's results: a token, and the logits if it needs them, for each of its outputs."""
        start = self.lease.length
        self.lease.length += rows
        if self.scores is not None:
            self.scores[start : start + rows] = logits
        if self.generated:
            return None if self.pending else self._accept(drawn, logits)
        self._computed += rows
        event = self.progress()
        if self.pending:
            return event
        self._first_token = perf_counter()
        if self.left:
            return self._accept(drawn, logits)
        self.finish_reason = "length"
        return event

    def conclude(self, event: Event, labels: Mapping[str, str]) -> Event:
        """Make `event` the last."""
        if self.error is None:
            self._add_parts(event, self._read(self._reader.finish))
        if self.error is not None:
            return Event(error=self.error)
        parts, stop = self._parts, self._reader.stop_string
        calls = [part for part in parts if isinstance(part, Call)]
        reason = "stop" if stop is not None else self.finish_reason or "cancelled"
        reason = "tool_calls" if calls and reason == "stop" else reason
        tokens, stats = self.tokens[self.prompt_length :], self._stats(labels)
        event.result = Result(joined(parts, Text), tokens, reason, stats, stop, joined(parts, Reasoning), calls)
        return event

    def _accept(self, drawn: list[int], logits: NDArray[np.float32] | None) -> Event:
        """Each output was drawn as plain decoding would draw it. It stands if the drafts before it were drawn too."""
        event = Event()
        logprobs = []
        drafts, self.drafts = self.drafts, []
        for index, token in enumerate(drawn):
            event.tokens.append(token)
            self._add_parts(event, self._append(token))
            if logits is not None and self._logprobs is not None:
                logprobs.append(find_logprobs(logits[index], token, self._logprobs))
            if index == len(drafts) or token != drafts[index] or self.finish_reason or self.error:
                break
            self.lease.length += 1
        event.logprobs = logprobs or None
        self._last_token = perf_counter()
        return event

    def _append(self, token: int) -> list[Part]:
        self.tokens.append(token)
        self.adjustments.add(token)
        if self._grammar is not None and self.error is None:
            try:
                self._grammar.accept(token)
            except Exception as error:
                self._blame_grammar(error)
        if token in self._stop_tokens and token not in self.tokenizer.end_tokens:
            self.finish_reason = "stop"
            return []
        parts = self._read(self._reader.push, token)
        if token in self.tokenizer.end_tokens or self._reader.stop_string is not None:
            self.finish_reason = "stop"
        elif not self.left:
            self.finish_reason = "length"
        return parts

    def _read(self, step: Callable[..., list[Part]], *token: int) -> list[Part]:
        """Calls the reader. A fault in it fails this request alone."""
        try:
            return step(*token)
        except Exception as error:
            log.exception("A reply could not be read")
            self.error = ReplyError(f"The reply could not be read ({error!r:.200}). Send the request again.")
            return []

    def _add_parts(self, event: Event, parts: list[Part]) -> None:
        event.parts += parts
        self._parts += parts

    def _blame_grammar(self, error: Exception) -> None:
        self.error = error if isinstance(error, HotsetError) else HotsetError(f"The grammar failed: {error!r}")

    def _stats(self, labels: Mapping[str, str]) -> dict[str, Any]:
        began, first = self.began, self._first_token
        return {
            **labels,
            "prompt_tokens": self.prompt_length,
            "cached_tokens": self.cached,
            "generated_tokens": self.generated,
            "reasoning_tokens": self._reader.reasoning_tokens,
            "diverged_at": self.diverged_at,
            "pauses": self.preemptions,
            "queue_ms": 1e3 * ((began or perf_counter()) - self._submitted),
            "first_token_ms": 1e3 * (first - self._submitted) if first else None,
            "prefill_tok_s": ratio(self._computed, first - began) if first and began else None,
            "decode_tok_s": ratio(self.generated - 1, self._last_token - first)
            if first and self.generated > 1
            else None,
            **self.tally.summary(),
        }


Schedule = list[tuple[Request, int]]  # each request of a batch with its number of rows, besides its drafts
