"""Drafters that are told what to guess. They claim certainty, so that every window is as wide as it may be."""

import random

from hotset.engine.drafting.base import Draft
from support.scripted import continuation, random_ids
from support.tiny import IM_START

KINDS = {"perfect": 1.0, "wrong": 0.0, "random": 0.6}  # the share of drafts that are right


class ScriptedDrafter:
    """`truth(tokens, count)` gives the right continuation, which may be shorter."""

    def __init__(self, truth, kind, window):
        self._truth, self._right, self._most = truth, KINDS[kind], window - 1
        self._chance = random.Random(window)

    def propose(self, wanted):
        return [self._draft(request.tokens, min(most, self._most)) for request, most in wanted.items()]

    def _draft(self, tokens, count):
        right = self._truth(tokens, count)
        return Draft([token ^ (self._chance.random() >= self._right) for token in right], [1.0] * len(right))


def script_drafts(llm, truth=continuation, kind="perfect", window=8):
    llm.engine.speculator.drafters = [ScriptedDrafter(truth, kind, window)]


def from_texts(*texts):
    """The truth about sequences that are known in full."""

    def truth(tokens, count):
        text = next((text for text in texts if text[: len(tokens)] == tokens), [])
        return text[len(tokens) : len(tokens) + count]

    return truth


def forget(llm):
    """Fills the KV pool with other text, so that an LLM with no store in RAM has to compute the next prompt afresh."""
    llm.generate([IM_START, *random_ids(llm.context - 1, random.getrandbits(32))], max_tokens=0)
