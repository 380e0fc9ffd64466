"""Experts on several threads: the bits, warming, and overwriting."""

from dataclasses import replace

import numpy as np
import pytest

from hotset.backends.cpu import choose_isa
from hotset.experts.host import HostExperts
from hotset.host.placement import Placement
from hotset.plan.ops import Plan
from hotset.weights.formats import FORMATS

HIDDEN, WIDTH, EXPERTS = 512, 768, 6


def host_of(op, workers):
    return HostExperts(Plan((op,)), Placement(None, (None,) * workers), choose_isa(None))


def inputs(random, rows):
    ids = np.array([random.permutation(EXPERTS + 1)[:4] - 1 for _ in range(rows)], np.int32)
    return random.standard_normal((rows, HIDDEN), np.float32), ids, random.random(ids.shape, np.float32)


def result(host, x, ids, weights):
    target = np.zeros_like(x)
    host.native.run(0, x, ids, weights, 0.5, target)
    return target


@pytest.mark.parametrize("workers", [0, 2, 6, 50])
def test_the_bits_do_not_depend_on_threads_on_the_batch_or_on_what_was_warmed(tensors, workers):
    op = tensors.experts(EXPERTS, HIDDEN, WIDTH, ("Q4_K", "Q4_0", "Q6_K"), top_k=4)
    x, ids, weights = inputs(tensors.random, 20)
    expected = result(host_of(op, 0), x, ids, weights)
    host = host_of(op, workers)
    assert expected.any()
    for rows in (slice(0, 1), slice(1, 2), slice(2, 5), slice(5, 13), slice(0, 20)):
        for guesses in ([], list(ids[rows][0]), [5, 5, -1, 99, 0], list(range(EXPERTS)) * 3):
            host.native.warm(0, guesses)
            np.testing.assert_array_equal(result(host, x[rows], ids[rows], weights[rows]), expected[rows])


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_overwriting_is_adding_to_zeros(tensors, rows):
    host = host_of(tensors.experts(EXPERTS, HIDDEN, WIDTH, ("Q4_0",) * 3, top_k=4), 2)
    x, ids, weights = inputs(tensors.random, rows)
    for unused in (slice(0, 0), slice(0, 1), slice(0, rows)):
        ids[unused] = -1
        target = np.full_like(x, np.nan)
        host.native.run(0, x, ids, weights, 0.5, target, overwrite=True)
        np.testing.assert_array_equal(target, result(host, x, ids, weights))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "formats", [("IQ3_S", "IQ2_XS", "Q2_0"), ("IQ2_XXS", "Q4_K", "IQ3_XXS"), ("Q4_0", "Q6_K", "Q8_0")], ids="-".join
)
def test_the_bits_do_not_depend_on_how_much_was_prepared_ahead(tensors, workers, formats):
    first, second = (tensors.experts(EXPERTS, HIDDEN, WIDTH, formats, top_k=4) for _ in range(2))
    host = HostExperts(Plan((first, replace(second, layer=1))), Placement(None, (None,) * workers), choose_isa(None))
    x, ids, weights = inputs(tensors.random, 3)
    expected = result(host_of(first, 0), x, ids, weights)
    for steps in (1, 5, 97, 200, 1000):  # an expert has 288 chunks to prepare
        for layer, rows in ((0, 1), (0, 3), (1, 3)):
            host.native.warm(layer, list(tensors.random.permutation(ids[0])))
            for _ in range(steps):
                host.native.idle()
            np.testing.assert_array_equal(result(host, x[:rows], ids[:rows], weights[:rows]), expected[:rows])
    host.close()


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "MXFP4", "NVFP4", "IQ3_S"])
def test_a_guess_that_had_time_is_computed_from_its_prepared_rows_alone(tensors, name):
    width = WIDTH if FORMATS[name].block == 256 else 320  # so that down's last chunk is short
    host = host_of(tensors.experts(EXPERTS, HIDDEN, width, (name,) * 3, top_k=4), 0)
    x, ids, weights = inputs(tensors.random, 1)
    ids[0] = 3, -1, 1, -1
    expected = result(host, x, ids, weights)
    host.native.warm(0, [1, 3])
    for _ in range(5000):
        host.native.idle()
    host.layers[0][:] = 0
    assert expected.any()
    np.testing.assert_array_equal(result(host, x, ids, weights), expected)
