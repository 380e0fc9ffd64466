"""Drafters that are told what to guess. They claim certainty, so that every batch is as wide as it may be."""

import random

import pytest

from hotset.engine.drafting.base import Draft
from support.gpus import real_gpu
from support.scripted import continuation, random_ids
from support.tiny import END_OF_TEXT, IM_END, IM_START

KINDS = {"perfect": 1.0, "wrong": 0.0, "random": 0.6}  # the share of drafts that are right
ENDLESS = {END_OF_TEXT: -1e9, IM_END: -1e9}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def options_for(device):
    """Those under which the device promises the same bits. A GPU has room for only some of the experts."""
    if device == "cpu":
        return {"device": "cpu", "pool_workers": 0}
    real_gpu()
    return {"device": "cuda", "deterministic": True, "expert_cache": "1M"}


class ScriptedDrafter:
    """`truth(tokens, count)` gives the right continuation, which may be shorter."""

    def __init__(self, truth, kind, verified):
        self._truth, self._right, self._most = truth, KINDS[kind], verified - 1
        self._chance = random.Random(verified)

    def propose(self, wanted):
        return [self._draft(sequence.tokens, min(most, self._most)) for sequence, most in wanted.items()]

    def _draft(self, tokens, count):
        right = self._truth(tokens, count)
        return Draft([token ^ (self._chance.random() >= self._right) for token in right], [1.0] * len(right))


def script_drafts(llm, truth=continuation, kind="perfect", verified=8):
    llm.engine.speculator.drafters = [ScriptedDrafter(truth, kind, verified)]


def from_texts(*texts):
    """The truth about sequences that are known in full."""

    def truth(tokens, count):
        text = next((text for text in texts if text[: len(tokens)] == tokens), [])
        return text[len(tokens) : len(tokens) + count]

    return truth


def forget(llm):
    """Empties the prefix cache of an idle LLM, so that it computes the next prompt afresh.

    Other text is read first, or the pages would still hold the right values for rows that fail to write them.
    """
    llm.generate([IM_START, *random_ids(llm.context - 1)], max_tokens=0)
    allocator = llm.engine._kv.pages
    for node in (*allocator.saved, *allocator.idle):
        allocator._forget(node)
