"""Whole tiny models against the reference, and the CPU's promise of the same bits however a row is reached."""

import itertools

import numpy as np
import pytest

from hotset.backends.base import Capacity
from hotset.backends.reference.backend import ReferenceBackend
from hotset.models import load_model
from hotset.weights.formats import FORMATS
from hotset.weights.gguf import ModelFile
from support.fragments import batch_of
from support.tiny import FAMILIES, write_tiny

CAPACITY = Capacity(rows=320, outputs=320, pages=20)
TOKENS = np.random.default_rng(0).integers(0, 320, 290)
RAGGED = {"hidden": 70, "heads": 6, "kv_heads": 2, "head": 10, "width": 45, "experts": 5, "vocabulary": 333}


def tiny_plan(folder, family, **options):
    return load_model(ModelFile.open(write_tiny(folder / "tiny.gguf", family, **options))).plan


def every_format():
    names = itertools.cycle(list(FORMATS)[:8])
    return lambda _: next(names)


def logits_of(backend, plan, chunks, beside=()):
    """Feeds TOKENS in chunks of these sizes, each after `beside`'s rows of another sequence."""
    logits, start = [], 0
    for size in chunks:
        other = [(beside, 0, [0])] if len(beside) else []
        backend.run(batch_of(*other, (TOKENS[start : start + size], start, range(19, 9, -1))))
        logits.append(backend.read(plan.sample.logits, len(beside) + size)[len(beside) :])
        start += size
    return np.concatenate(logits)


@pytest.mark.parametrize("shape", [{}, RAGGED], ids=["plain", "ragged"])
@pytest.mark.parametrize("family", FAMILIES)
def test_float_models_match_the_reference(make_backend, tmp_path, family, shape):
    plan = tiny_plan(tmp_path, family, **shape)
    backends = make_backend(plan, CAPACITY), ReferenceBackend(plan, CAPACITY)
    got, expected = (logits_of(backend, plan, [37, 1, 1, 4]) for backend in backends)
    np.testing.assert_allclose(got, expected, atol=2e-3)  # a few steps of the f16 in which KV is stored


@pytest.mark.parametrize("family", FAMILIES)
def test_quantised_models_stay_near_the_reference(make_backend, tmp_path, family):
    # With every expert in use, no rounding can change which are chosen.
    plan = tiny_plan(tmp_path, family, formats=every_format(), experts=3, top_k=3)
    backends = make_backend(plan, CAPACITY), ReferenceBackend(plan, CAPACITY)
    got, expected = (logits_of(backend, plan, [37, 1, 1, 4]) for backend in backends)
    # int8 moves normal values by 3 / 127 / sqrt(12) of their size. Fifteen products do so, each at a gain of up to 2.
    assert (np.linalg.norm(got - expected, axis=1) <= 2 * 0.007 * 15**0.5 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("family", ["qwen3moe", "llama", "granitemoe"])
def test_a_rows_bits_depend_on_nothing_else(make_cpu, tmp_path, family):
    plan = tiny_plan(tmp_path, family, **(RAGGED if family == "granitemoe" else {"formats": every_format()}), top_k=3)
    count = len(TOKENS)
    random = np.random.default_rng(1)
    expected = logits_of(make_cpu(plan, CAPACITY, workers=0), plan, [count])
    assert np.isfinite(expected).all()
    for workers in (0, 1, 4):
        cuts = np.diff([0, *np.sort(random.choice(range(1, count), 25, replace=False)), count])
        for chunks, beside in (([count], ()), ([1] * count, ()), (cuts, ()), (cuts[::-1], TOKENS[: workers + 1])):
            backend = make_cpu(plan, CAPACITY, workers=workers)
            got = logits_of(backend, plan, chunks, beside)
            backend.close()
            np.testing.assert_array_equal(got.view(np.uint32), expected.view(np.uint32))
