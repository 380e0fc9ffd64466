"""The kernels that take a prompt's rows in tiles give the same bits however the rows and columns are cut."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from hotset.backends.base import Capacity
from hotset.backends.cuda.lowering import products
from hotset.plan import ops
from hotset.plan.batch import RUN
from hotset.plan.ops import Buffer, CacheKind, Plan
from support.fragments import assert_within, float_error, plain_batch, project, results, with_reference
from support.gpus import open_cuda

HEADS = 4


def delta_rule(tensors, head_dim, by_channel):
    width = HEADS * head_dim
    kda = {"decays": Buffer("a", width), "strengths": Buffer("b", HEADS)} if by_channel else {}
    buffers = Buffer("qkv", 2 * width), Buffer("gates", width if by_channel else width + 2 * HEADS), Buffer("y", width)
    rates = tensors.of(-tensors.random.uniform(0.01, 0.3, HEADS))
    shifts = tensors.of(tensors.random.standard_normal(width if by_channel else HEADS))
    return ops.DeltaRule(*buffers, HEADS // 2, HEADS, head_dim, rates, shifts, tensors.norm(head_dim), **kda)


@pytest.mark.parametrize("by_channel", [False, True])
def test_a_prompt_leaves_the_state_that_decoding_would(kind, tensors, by_channel):
    """Its runs replay rows, end inside a tile, and leave tentative rows."""
    op = delta_rule(tensors, 128 if kind == "real" else 32, by_channel)
    sources = [buffer for buffer in (op.qkv, op.gates, op.decays, op.strengths) if buffer]
    inputs = {buffer: tensors.random.standard_normal((30, buffer.width), np.float32) for buffer in sources}

    def run(start, *runs):
        rows = sum(run[0] for run in runs)
        batch = replace(plain_batch(rows, start), runs=np.array(list(runs), RUN))
        return results([backend], {key: x[start : start + rows] for key, x in inputs.items()}, op.target, batch)[0]

    with closing(open_cuda(kind, Plan((op,)), Capacity(rows=30, outputs=30, pages=1, states=4))) as backend:
        run(0, (4, -1, 0, 0, 3))
        decoded = [
            run(3, (8, 0, 2, 1, 0)),
            run(11, (8, 1, 0, 2, 0)),
            run(19, (8, 2, 0, 1, 0)),
            run(27, (3, 1, 0, 2, 2)),
        ]
        np.testing.assert_array_equal(run(3, (17, 0, 2, 1, 0), (10, 1, 0, 3, 2)), np.concatenate(decoded))
        np.testing.assert_array_equal(*backend.read_pages([2, 3], CacheKind.STATE))


def test_a_routers_tiles_change_no_bit(kind, tensors, monkeypatch):
    """Rows, experts and columns all end inside a tile."""
    buffers = Buffer("normed", 160), Buffer("ids", 5, integer=True), Buffer("weights", 5)
    op = ops.Route(Buffer("x", 160), tensors.norm(160), tensors.matrix(37, 160), *buffers)
    x = tensors.random.standard_normal((35, 160), np.float32)
    backend, reference = with_reference(lambda plan, capacity: open_cuda(kind, plan, capacity), [op], len(x))
    with closing(backend):
        small, wanted = results([backend, reference], {op.source: x}, op.weights)
        assert_within(small, wanted, 4 * float_error(reference.read(op.normed, len(x)), op.router).max() * wanted)
        monkeypatch.setattr(products, "_FEW_ROWS", 0)
        np.testing.assert_array_equal(results([backend], {op.source: x}, op.weights)[0], small)


def test_an_input_too_long_for_registers_gives_the_same_bits(kind, tensors, monkeypatch):
    op = project(tensors.matrix(8, 1120), before=tensors.norm(1120))
    x = tensors.random.standard_normal((9, 1120), np.float32)
    x[0, -1] = 1e6  # the largest lies past what is held
    with closing(open_cuda(kind, Plan((op,)), Capacity(rows=9, outputs=9, pages=1))) as backend:
        held = results([backend], {op.source: x}, op.target)
        monkeypatch.setattr(products, "_MOST_HELD", 1)
        np.testing.assert_array_equal(results([backend], {op.source: x}, op.target), held)
