"""CUDA backends for tests, on a real card or an emulated one."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from hotset.backends.cuda.backend import CudaBackend
from hotset.backends.cuda.cards import choose_card
from hotset.backends.cuda.device import OutOfMemoryError
from hotset.backends.cuda.layout import plan_card
from hotset.host.errors import HotsetError
from hotset.host.placement import Placement
from hotset.plan.window import Window, greedy_draws
from support import emulator

CARDS = [pytest.param("emulated"), pytest.param("real", marks=pytest.mark.gpu)]


@cache
def _find_card():
    try:
        return choose_card()
    except HotsetError as error:
        return str(error)


def real_card():
    card = _find_card()
    if isinstance(card, str):
        pytest.skip(card)
    return card


def open_device(kind, *, refuse=None):
    """`refuse(call, size)` makes allocate, allocate_mapped or pin fail as if memory had run out."""
    if kind == "real":
        card = real_card()
        from hotset.backends.cuda.driver import Driver

        device = Driver(card)
    else:
        card, device = emulator.CARD, emulator.EmulatedDevice()
    for call in ("allocate", "allocate_mapped", "pin") if refuse else ():

        def guarded(what, call=call, allowed=getattr(device, call)):  # noqa: B008
            if refuse(call, what if isinstance(what, int) else what.nbytes):
                raise OutOfMemoryError("The test refused this memory.")
            return allowed(what)

        setattr(device, call, guarded)
    return card, device


def open_cuda(kind, plan, capacity, *, cached=1.0, workers=1, refuse=None, deterministic=False, **options):
    """`cached` is the share of the experts that the card has room for."""
    card, device = open_device(kind, refuse=refuse)
    budget = None if cached == 1 else int(cached * plan.expert_bytes)
    layout = plan_card(plan, card, model_context=64, expert_cache=budget, deterministic=deterministic)
    layout = replace(layout, capacity=capacity)
    return CudaBackend(plan, card, layout, Placement(None, (None,) * workers), device=device, **options)


def feed(backend, plan, tokens, widths):
    """Runs one sequence in windows of these widths. Returns every row's logits, and the counters added up."""
    logits, counters, start = [], Counter(), 0
    pages = np.arange(backend.capacity.pages, dtype=np.int32)[::-1].copy()
    for width in widths:
        rows = np.arange(width, dtype=np.int32)
        ids = np.array(tokens[start : start + width], np.int32)
        outcome = backend.run(Window(ids, start + rows, 0 * rows, pages, rows, greedy_draws(width)))
        logits.append(backend.read(plan.sample.logits, width))
        assert outcome.tokens.tolist() == logits[-1].argmax(axis=1).tolist()
        counters.update(outcome.counters)
        start += width
    return np.concatenate(logits), counters


def row_errors(got, wanted):
    return np.linalg.norm(got - wanted[: len(got)], axis=1) / np.linalg.norm(wanted[: len(got)], axis=1)
