"""Keeps a reply from ending too soon, for `min_tokens` and `ignore_eos`."""

import copy
from collections.abc import Set
from typing import Self

import numpy as np

from hotset.engine.config import Sampling
from hotset.engine.events import Grammar
from hotset.text.grammar.masks import Mask, allow_all_but


def hold_endings(grammar: Grammar | None, sampling: Sampling, end_tokens: Set[int], vocabulary: int) -> Grammar | None:
    """Returns a grammar that also forbids the end tokens for as long as `sampling` asks."""
    if not (sampling.min_tokens or sampling.ignore_eos):
        return grammar
    early = allow_all_but({*end_tokens, *sampling.stop_token_ids}, vocabulary)
    later = allow_all_but(end_tokens - set(sampling.stop_token_ids), vocabulary) if sampling.ignore_eos else None
    return _HeldEndings(grammar, sampling.min_tokens, early, later)


class _HeldEndings:
    """A grammar that adds the mask `early` to `inner` for `count` tokens, and then `later`.

    Where `inner` allows only an end, it wins.
    """

    def __init__(self, inner: Grammar | None, count: int, early: Mask, later: Mask | None) -> None:
        self._inner = inner
        self._left = count
        self._early = early
        self._later = later

    def mask(self) -> Mask | None:
        own = self._early if self._left > 0 else self._later
        inner = self._inner.mask() if self._inner else None
        if own is None or inner is None:
            return inner if own is None else own
        both = inner.view(np.uint32) & own
        return both if both.any() else inner

    def accept(self, token: int) -> None:
        self._left -= 1
        if self._inner:
            self._inner.accept(token)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._inner = self._inner.fork() if self._inner else None
        return other
