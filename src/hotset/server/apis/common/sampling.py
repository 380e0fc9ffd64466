"""How tokens are drawn: the engine's settings, under the names and in the forms that other servers take."""

import math
from typing import Any

from hotset.engine.config import MAX_BIASES, Sampling
from hotset.llm import LLM
from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.fields import OpenFields, unsupported
from hotset.server.protocol.wire import Json
from hotset.text.conversation.schema import listed

MAX_BIAS_CHARACTERS = 1 << 16  # of text, in the keys of logit_bias or in bad_words
# Added to each allowed token. No other can then be drawn, and float32 still holds a logit to 1e-3.
_ALLOWED = 10_000.0

# A setting, and its other names. The first that is given wins, and its own name comes last.
_SPELLINGS = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "n_predict", "num_predict", "max_new_tokens"),
    "min_tokens": ("min_new_tokens",),
    "repeat_penalty": ("repetition_penalty",),
}
# Values that users of other local servers write for no limit and for a fresh seed.
_UNSET = {"max_tokens": (-1, -2), "seed": (-1,)}

# llama.cpp's names and letters for the samplers that hotset has.
_SAMPLERS = {
    "penalties": ("penalties", "e"),
    "temperature": ("temperature", "temp", "t"),
    "top_k": ("top_k", "top-k", "topk", "k"),
    "top_p": ("top_p", "top-p", "topp", "nucleus", "p"),
    "min_p": ("min_p", "min-p", "minp", "m"),
}
_OFF: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "temperature": {"temperature": 1},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
}
# Pairs whose order matters, in the order in which the engine applies them.
_ORDERED = (
    *(("penalties", later) for later in ("temperature", "top_k", "top_p", "min_p")),
    ("temperature", "top_p"),
    ("top_k", "top_p"),
    ("top_p", "min_p"),
)


class SamplingFields(OpenFields):
    """The fields that say how tokens are drawn.

    Those typed `Any` go to `Sampling`, which checks them as it does the flags and `LLM`'s arguments.
    """

    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    n_predict: Any = None
    num_predict: Any = None
    max_new_tokens: Any = None
    min_tokens: Any = None
    min_new_tokens: Any = None
    ignore_eos: Any = None
    stop: Any = None
    stop_sequences: Any = None
    stop_token_ids: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    samplers: list[str] | str | None = None
    repeat_penalty: Any = None
    repetition_penalty: Any = None
    repeat_last_n: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    seed: Any = None

    def sampling(self, llm: LLM) -> Json:
        """Gives the settings by the engine's names. None leaves one at the server's default."""
        settings = {name: self._setting(name) for name in Sampling.options()}
        if self.stop_sequences is not None:
            settings["stop"] = [*listed(self.stop), *listed(self.stop_sequences)]
        settings["logit_bias"] = self._biases(llm)
        if self.samplers:
            settings |= _in_order(self.samplers, llm.sampling.updated(settings))
        return settings

    def _setting(self, name: str) -> Any:
        values = (getattr(self, spelling, None) for spelling in (*_SPELLINGS.get(name, ()), name))
        return next((value for value in values if value is not None and value not in _UNSET.get(name, ())), None)

    def _biases(self, llm: LLM) -> dict[int, float] | None:
        if self.logit_bias is None and not (self.allowed_token_ids or self.bad_words):
            return None
        biases = dict(llm.sampling.logit_bias or {}) if self.logit_bias is None else _read_biases(self.logit_bias, llm)
        for token in set(self.allowed_token_ids or ()):
            if not 0 <= token < llm.model.vocabulary:
                raise ApiError(400, f"allowed_token_ids has {token}. Use ids from 0 to {llm.model.vocabulary - 1}.")
            biases[token] = biases.get(token, 0.0) + _ALLOWED
        return biases | dict.fromkeys(_bad_tokens(self.bad_words or [], llm), -math.inf)


def _read_biases(given: Any, llm: LLM) -> dict[int, float]:
    """Reads an object or a list of pairs. A key is a token id or text, and a bias is a number or false."""
    wrong = ApiError(
        400,
        f'logit_bias must be an object like {{"15043": -5}}, or a list like [["Hello", false]], with up to '
        f"{MAX_BIASES:,} entries and {MAX_BIAS_CHARACTERS:,} characters of text.",
    )
    if not isinstance(given, dict | list) or len(given) > MAX_BIASES:
        raise wrong
    biases: dict[int, float] = {}
    characters = 0
    for pair in given.items() if isinstance(given, dict) else given:
        keyed_by_id = isinstance(given, dict) or isinstance(pair, str)  # in a list of pairs "7" is text
        try:
            key, amount = pair.split("=") if isinstance(pair, str) else pair
            bias = -math.inf if amount is False else float(amount)
            key = int(key) if keyed_by_id and key.strip().removeprefix("-").isdecimal() else key
        except (TypeError, ValueError, OverflowError):
            raise wrong from None
        characters += len(key) if isinstance(key, str) else 0
        if amount is True or type(key) not in (int, str) or characters > MAX_BIAS_CHARACTERS:
            raise wrong
        for token in llm.tokenize(key, special=True) if isinstance(key, str) else [key]:
            biases[token] = biases.get(token, 0.0) + bias
    return biases


def _bad_tokens(words: list[str], llm: LLM) -> list[int]:
    """Gives the token of each word, with and without a space before it."""
    if sum(len(word) + 1 for word in words) > MAX_BIAS_CHARACTERS:
        raise ApiError(400, f"bad_words has more than the limit of {MAX_BIAS_CHARACTERS:,} characters. Send fewer.")
    banned = []
    for word in filter(None, map(str.lstrip, words)):
        bare, spaced = (llm.tokenize(text, special=True) for text in (word, f" {word}"))
        if len(bare) > 1:
            raise unsupported("bad_words", f"{word!r:.40} takes several tokens, and only one can be banned. Use stop")
        banned += bare + (spaced if len(spaced) == 1 else [])
    return banned


def _in_order(samplers: list[str] | str, sampling: Sampling) -> Json:
    """Gives settings that draw as these samplers would, in this order. Those that are left out are turned off."""
    known = {spelling: name for name, spellings in _SAMPLERS.items() for spelling in spellings}
    order = [known[spelling] for spelling in samplers if spelling in known]
    changes = {key: value for name, off in _OFF.items() if name not in order for key, value in off.items()}
    sampling = sampling.updated(changes)
    active = [name for name in order if any(getattr(sampling, key) != off for key, off in _OFF[name].items())]
    greedy = sampling.temperature == 0

    def swapped(first: str, second: str) -> bool:
        return first in active and second in active and active.index(first) > active.index(second)

    for first, second in _ORDERED:
        if swapped(first, second) and (first == "penalties" or not greedy):
            raise unsupported("samplers", f"this server applies {first} before {second}. Swap them, or turn one off")
    if swapped("temperature", "min_p") and not greedy:
        changes["min_p"] = sampling.min_p ** (1 / sampling.temperature)  # keeps the same tokens
    return changes
