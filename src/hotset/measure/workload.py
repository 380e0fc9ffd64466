"""The built-in prompts, and the check that a reply is worth timing."""

import random
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from hotset.host.errors import HotsetError
from hotset.llm import LLM
from hotset.text.chat import ChatRequest

REPETITIVE = 0.4  # prose repeats under a tenth of its phrases, and code under a quarter
_PHRASE = 4  # tokens
_LEAST_TEXT = 24  # tokens; a prompt that the chat template would leave fewer is given bare


@dataclass(frozen=True)
class Workload:
    """The size of one run, in tokens. None is the command's default, cut to fit the context."""

    prompt_tokens: int | None = None
    tokens: int | None = None
    defaults: tuple[int, int] = (256, 128)

    @property
    def least_context(self) -> int:
        return (self.prompt_tokens or 1) + (self.tokens or 2)

    def fitted(self, context: int) -> tuple[int, int]:
        """Returns the lengths of the prompt and of the reply."""
        tokens = self.tokens or min(self.defaults[1], max(2, context // 2), context - (self.prompt_tokens or 1))
        return self.prompt_tokens or min(self.defaults[0], context - tokens), tokens


@cache
def _passages() -> list[dict[str, str]]:
    return list(tomllib.loads(Path(__file__).with_name("texts.toml").read_text("utf-8"))["passages"])


class Prompts:
    """Makes a prompt for each run's number. They begin differently, so the prefix cache barely helps."""

    def __init__(self, llm: LLM) -> None:
        self._encode: Callable[[str], list[int]] = cache(llm.tokenize)
        bos = llm.tokenizer.bos
        self._bare = [bos] if llm.tokenizer.add_bos and bos is not None else []
        self._template: tuple[list[int], list[int]] | None  # the ids before a user's text, and those after
        try:
            one, other = (llm.chats.prompt(ChatRequest(messages=[{"role": "user", "content": c}])) for c in "A7")
            self._template = _common_start(one, other), _common_start(one[::-1], other[::-1])[::-1]
        except HotsetError:  # a base model
            self._template = None

    def make(self, number: int, length: int) -> list[int]:
        """Returns exactly `length` ids."""
        passages = _passages()
        first = (number - 1) % len(passages)
        own, *others = passages[first:] + passages[:first]
        if self._template and length >= sum(map(len, self._template)) + _LEAST_TEXT:
            head, tail = self._template
            ending = f"{own['text']}\n\n{own['task']}"
        else:
            head, tail = self._bare, []
            ending = own["text"]
        body = self._encode(ending)
        shuffler = random.Random(number)
        while len(body) < length:
            shuffler.shuffle(others)
            body = [token for other in others for token in self._encode(f"{other['text']}\n\n")] + body
        head = (head + self._encode(f"{number}. "))[: length - len(tail)]
        return head + body[len(body) - (length - len(head) - len(tail)) :] + tail


def _common_start(one: list[int], other: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def repetition(tokens: Sequence[int]) -> float:
    """Returns the share of a reply's phrases that came earlier in it too."""
    phrases = [tuple(tokens[start : start + _PHRASE]) for start in range(len(tokens) - _PHRASE + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0
