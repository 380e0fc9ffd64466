"""The Sample op: the reference's very tokens, and the distribution that they stand for."""

import numpy as np
import pytest

from hotset.backends.cpu import available_isas
from hotset.plan import ops
from hotset.plan.batch import LOGIT_ADJUSTMENT, greedy_params
from hotset.plan.ops import Buffer
from support.fragments import plain_batch, run_on, with_reference

pytestmark = pytest.mark.parametrize(
    "make_backend", [*available_isas(), pytest.param("real", marks=pytest.mark.gpu)], indirect=True
)


def sample(make_backend, logits, params, backends=2, **extras):
    """The tokens of the backend under test, and then the reference's."""
    rows, vocabulary = logits.shape
    op = ops.Sample(Buffer("logits", vocabulary, outputs_only=True), Buffer("tokens", 1, True, True))
    both = with_reference(make_backend, [op], rows)[:backends]
    tokens = [run_on(one, {op.logits: logits}, plain_batch(rows, params=params, **extras)).tokens for one in both]
    np.testing.assert_array_equal(both[0].read(op.logits, rows), logits)
    return tokens


def random_params(random, count, vocabulary):
    params = greedy_params(count)
    params["seed"] = random.integers(0, 2**64, count, np.uint64)
    params["position"] = random.integers(0, 100_000, count)
    params["temperature"] = random.choice([0, 1e-6, 0.3, 0.8, 1, 2, 50], count)
    params["top_k"] = random.choice([0, 0, 0, 1, 2, 40, vocabulary - 1, vocabulary + 5], count)
    params["top_p"] = random.choice([1, 1, 0.95, 0.53, 0.011, 0], count)
    params["min_p"] = random.choice([0, 0, 0.05, 0.5, 1], count)
    return params


@pytest.mark.parametrize(("vocabulary", "count"), [(1, 8), (7, 200), (1001, 400), (151_936, 16)])
@pytest.mark.parametrize("ties", [False, True])
def test_tokens_equal_the_references(make_backend, vocabulary, count, ties):
    random = np.random.default_rng(vocabulary)
    logits = (random.standard_normal((count, vocabulary)) * random.choice([0.1, 1, 4], (count, 1))).astype(np.float32)
    params = random_params(random, count, vocabulary)
    np.testing.assert_array_equal(*sample(make_backend, logits.round() if ties else logits, params))


def test_edits_and_masks(make_backend):
    random, count, vocabulary = np.random.default_rng(1), 200, 75
    logits = 3 * random.standard_normal((count, vocabulary), np.float32)
    params, adjustments = random_params(random, count, vocabulary), np.zeros((count, 30), LOGIT_ADJUSTMENT)
    adjustments["token"] = [random.permutation(vocabulary)[:30] for _ in range(count)]
    adjustments["penalty"] = random.choice([1, 1.3, 0.5], adjustments.shape)
    adjustments["bias"] = random.choice([0, -2, 3, -np.inf], adjustments.shape)
    params["first_adjustment"], params["adjustments"] = 30 * np.arange(count), random.integers(0, 31, count)
    masks = random.integers(0, 2**32, (4, 3), np.uint32)
    masks[0], masks[1] = 0, [0, 0, 1 << 10]
    params["mask"] = random.integers(-1, 4, count)
    got, expected = sample(make_backend, logits, params, adjustments=adjustments.ravel(), masks=masks)
    np.testing.assert_array_equal(got, expected)
    assert set(got[params["mask"] == 1]) <= {0, 74}


def test_logits_that_are_not_finite(make_backend):
    random = np.random.default_rng(2)
    logits = random.standard_normal((120, 50), np.float32)
    logits[random.random(logits.shape) < 0.3] = np.nan
    logits[random.random(logits.shape) < 0.3] = -np.inf
    logits[::5, [20, 30]], logits[1::10], logits[2::10] = np.inf, np.nan, -np.inf
    np.testing.assert_array_equal(*sample(make_backend, logits, random_params(random, 120, 50)))


@pytest.mark.parametrize(("settings", "kept"), [({}, 6), ({"top_k": 4}, 4), ({"top_p": 0.7}, 3), ({"min_p": 0.5}, 2)])
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_follow_their_distribution(make_backend, settings, kept, varied):
    probs, count = np.array([0.4, 0.25, 0.15, 0.1, 0.07, 0.03]), 4000
    params = greedy_params(count)
    for name, value in (settings | {"temperature": 0.5, varied: np.arange(count)}).items():
        params[name] = value
    (tokens,) = sample(make_backend, np.tile(0.5 * np.log(probs, dtype=np.float32), (count, 1)), params, backends=1)
    probs[kept:] = 0
    probs /= probs.sum()
    spread = np.sqrt(count * probs * (1 - probs))
    assert (np.abs(np.bincount(tokens, minlength=6) - count * probs) <= 4.5 * spread).all()
