"""Refuses prompts and token ids that a model cannot take."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotset.engine.errors import PromptTooLongError
from hotset.engine.requests.prompt import Prompt
from hotset.engine.requests.vision import Vision
from hotset.host.errors import HotsetError
from hotset.plan.images import Image
from hotset.text.tokens.tokenizer import MAX_CHARACTERS, Tokenizer


@dataclass(frozen=True)
class PromptChecker:
    """Makes a `Prompt` of a caller's text or ids, or raises a HotsetError that says what to change."""

    label: str  # the model, as the caller named it
    tokenizer: Tokenizer
    context: int
    vocabulary: int
    vision: Vision | None = None

    def from_text(self, text: str, *, special: bool) -> Prompt:
        """Tokenises a text, and adds the BOS token if the model asks for it."""
        self.check_text_length(text)
        ids = self.tokenizer.encode(text, special)
        bos = self.tokenizer.bos
        if ids and self.tokenizer.add_bos and bos is not None and ids[0] != bos:
            ids = [bos, *ids]
        return self.from_ids(ids)

    def from_ids(self, ids: Any, images: Sequence[Image] = ()) -> Prompt:
        """Checks ids, which have one image token for each of the images."""
        if isinstance(ids, np.ndarray):
            ids = ids.tolist()
        if not isinstance(ids, list | tuple | range) or not all(map(_is_integer_type, set(map(type, ids)))):
            raise HotsetError(
                "Token ids must be a flat list of whole numbers. Pass text to generate, or messages to chat."
            )
        if not ids:
            raise HotsetError("The prompt is empty. Give at least one token.")
        self.check_length(len(ids))
        self.check_range("The prompt", ids)
        if not images:
            return Prompt(tuple(map(int, ids)))
        if self.vision is None:
            raise HotsetError(f"{self.label} has no vision tower, so it takes no images. Give one with --mmproj.")
        prompt = self.vision.expand(tuple(map(int, ids)), images)
        self.check_length(len(prompt.tokens))
        return prompt

    def check_range(self, what: str, ids: Collection[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocabulary:
                raise HotsetError(
                    f"{what} has the token id {token}, and those of {self.label} run from 0 to "
                    f"{self.vocabulary - 1}. Use this model's own tokenizer."
                )

    def check_length(self, tokens: int) -> None:
        if tokens > self.context:
            raise PromptTooLongError(self.label, tokens, self.context)

    def check_text_length(self, text: str) -> None:
        """Refuses a huge text whose beginning alone overflows the context, as tokenising megabytes takes seconds.

        The total that it reports is an estimate.
        """
        sample = min(max(1 << 19, 8 * self.context), MAX_CHARACTERS)
        if len(text) > 2 * sample or len(text) > MAX_CHARACTERS:
            count = len(self.tokenizer.encode(text[:sample], special=True))
            if count > self.context + 64:  # the cut may have split a word
                raise PromptTooLongError(self.label, count * len(text) // sample, self.context)


def _is_integer_type(kind: type) -> bool:
    return issubclass(kind, int | np.integer) and kind is not bool
