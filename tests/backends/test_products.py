"""Embed, Project and Select against the reference, in every weight format."""

import numpy as np
import pytest

from hotset.backends.reference.maths import swiglu
from hotset.plan import ops
from hotset.plan.ops import Buffer
from hotset.weights.formats import FORMATS
from support import fragments
from support.fragments import ROUNDING, assert_within, batch_of, plain_batch, project, results, with_reference

WIDTHS = [1, 2, 3, 5, 8, 15, 70]  # one row, each size of a kernel's last run, and more than a batch


def shapes(format_name):
    """Less than a tile of weight rows, and several with a ragged edge; one block, and an odd number of them."""
    block = FORMATS[format_name].block
    return [(3, block), (37, {1: 331, 32: 352, 64: 320, 256: 768}[block])]


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_product_is_within_the_rounding_of_its_activations(make_backend, tensors, format_name):
    for rows, columns in shapes(format_name):
        op = project(tensors.matrix(rows, columns, format_name))
        backends = with_reference(make_backend, [op], max(WIDTHS))
        for width in WIDTHS:
            x = fragments.hard_activations(tensors.random, width, columns)
            assert_within(*results(backends, {op.source: x}, op.target), fragments.product_error(x, op.weights[0]))


@pytest.mark.parametrize("format_name", FORMATS)
def test_extreme_codes_and_scales_saturate_nothing(make_backend, tensors, format_name):
    for rows, columns in shapes(format_name):
        op = project(tensors.extreme(rows, columns, format_name))
        backends = with_reference(make_backend, [op], max(WIDTHS))
        for width in WIDTHS:
            x = fragments.exact_activations(tensors.random, width, columns)
            assert_within(*results(backends, {op.source: x}, op.target), fragments.float_error(x, op.weights[0]))


@pytest.mark.parametrize("before", [None, "norm", "swiglu"])
@pytest.mark.parametrize("formats", [("F32", "BF16"), ("Q4_K", "Q8_0", "F16"), ("Q4_0", "Q6_K", "Q5_K")])
def test_a_projection_prepares_joins_scales_and_accumulates(make_backend, tensors, formats, before):
    weights = [tensors.matrix(rows, 512, name) for rows, name in zip((48, 21, 16), formats, strict=False)]
    step = {None: None, "norm": tensors.norm(512), "swiglu": ops.Activation.SWIGLU}[before]
    op = project(*weights, before=step, scale=-0.5, accumulate=True)
    backends = with_reference(make_backend, [op], 70)
    for width in (1, 4, 70):
        x = fragments.hard_activations(tensors.random, width, op.source.width)
        old = tensors.random.standard_normal((width, op.target.width), np.float32)
        prepared = x.astype(np.float64)
        if before == "norm":
            prepared *= step.weight.floats() / np.sqrt(np.square(prepared).mean(1, keepdims=True) + step.eps)
        if before == "swiglu":
            prepared = swiglu(*np.split(prepared, 2, axis=1))
        errors = [fragments.product_error(prepared, weight, 8 * ROUNDING * prepared) for weight in weights]
        assert_within(*results(backends, {op.source: x, op.target: old}, op.target), 0.5 * np.hstack(errors))


@pytest.mark.parametrize("format_name", FORMATS)
def test_embedding_reads_each_tokens_row(make_backend, tensors, format_name):
    rows, columns = shapes(format_name)[-1]
    op = ops.Embed(tensors.extreme(rows, columns, format_name), Buffer("x", columns), scale=12.0)
    batch = batch_of((tensors.random.permutation(rows), 0, []), outputs=[])
    got, expected = results(with_reference(make_backend, [op], rows), {}, op.target, batch)
    assert_within(got, expected, 2 * ROUNDING * np.abs(expected).max(1, keepdims=True))


@pytest.mark.parametrize("outputs", [[], [8], [0, 3, 4]])
def test_only_the_selected_rows_reach_the_head(make_backend, tensors, outputs):
    x, chosen, logits = Buffer("x", 40), Buffer("chosen", 40, outputs_only=True), Buffer("y", 9, outputs_only=True)
    head = tensors.matrix(9, 40)
    backends = with_reference(make_backend, [ops.GatherOutputs(x, chosen), ops.Linear(chosen, logits, (head,))], 9)
    values = tensors.random.standard_normal((9, 40), np.float32)
    got, expected = results(backends, {x: values}, logits, plain_batch(9, outputs=outputs))
    np.testing.assert_array_equal(backends[0].read(chosen, len(outputs)), values[outputs])
    count = len(outputs)
    assert (np.abs(got - expected)[:count] <= fragments.float_error(values[outputs], head)).all()
