"""What is the CPU backend's own: its refusals, its accounts, and the experts that it lends to a GPU."""

from dataclasses import replace

import numpy as np
import pytest

from hotset import _native
from hotset.backends.base import Capacity
from hotset.backends.cpu import CpuBackend, available_isas, choose_isa
from hotset.experts.host import HostExperts, blob_layout
from hotset.host.errors import HotsetError
from hotset.host.placement import Placement
from hotset.models import load_model
from hotset.plan.batch import LOGIT_ADJUSTMENT, greedy_params
from hotset.plan.ops import Plan
from hotset.weights.formats import FORMATS
from hotset.weights.gguf import ModelFile
from support.fragments import batch_of, results, with_reference
from support.tiny import write_tiny

GOOD = batch_of(([1, 2, 3], 31, [0, 1]), outputs=[2])


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return load_model(ModelFile.open(write_tiny(tmp_path_factory.mktemp("cpu") / "tiny.gguf", formats="Q8_0"))).plan


@pytest.fixture
def backend(plan):
    backend = CpuBackend(plan, Capacity(rows=4, outputs=2, pages=2), Placement(None, ()))
    yield backend
    backend.close()


def params(**fields):
    records = greedy_params(1)
    for name, value in fields.items():
        records[name] = value
    return records


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (batch_of(([1] * 5, 0, [0]), outputs=[]), "capacity"),
        (batch_of(([1] * 3, 0, [0])), "capacity"),
        (batch_of(([320], 0, [0])), "vocabulary"),
        (batch_of(([-1], 0, [0])), "vocabulary"),
        (batch_of(([1], 0, [2])), "outside the KV cache"),
        (batch_of(([1], 32, [0])), "no page"),
        (batch_of(([1], -1, [0])), "no page"),
        (batch_of(([1], 0, [0]), outputs=[1]), "not a row"),
        (replace(GOOD, positions=GOOD.positions[:2]), "length"),
        (replace(GOOD, params=greedy_params(2)), "length"),
        (replace(GOOD, params=params(mask=0)), "mask"),
        (replace(GOOD, params=params(adjustments=1)), "adjustments"),
        (replace(GOOD, params=params(temperature=np.nan)), "temperature"),
        (
            replace(GOOD, params=params(adjustments=1), adjustments=np.array([(320, 1, 0)], LOGIT_ADJUSTMENT)),
            "vocabulary",
        ),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(backend, batch, cause):
    expected, page = backend.run(GOOD).tokens, backend.read_page(0)
    with pytest.raises(HotsetError, match=cause):
        backend.run(batch)
    np.testing.assert_array_equal(backend.read_page(0), page)
    assert backend.run(GOOD).tokens == expected


def test_an_empty_batch_gives_no_tokens(backend):
    assert len(backend.run(batch_of()).tokens) == 0


def test_an_outcome_counts_the_experts_read(backend, plan):
    outcome = backend.run(batch_of(([1], 0, [0])))
    assert outcome.seconds.keys() == {"expert_pool", "cpu_dense", "sampling", "python"}
    assert outcome.counters == {"pool_bytes": sum(2 * op.experts[0].nbytes for op in plan.expert_layers)}


def test_a_closed_backend_says_so(backend):
    backend.close()
    with pytest.raises(HotsetError, match="closed"):
        backend.run(GOOD)


def test_choosing_an_instruction_set():
    assert choose_isa(None) == available_isas()[-1]
    assert choose_isa("Portable") == "portable"
    with pytest.raises(HotsetError, match=r"--isa mmx .* Choose one of portable"):
        choose_isa("mmx")


def test_host_experts_lie_in_blobs_and_run_by_themselves(make_cpu, tensors):
    op = tensors.experts(3, 96, 21, ("Q4_0", "Q8_0", "F16"), top_k=2, scale=0.5)
    x = tensors.random.standard_normal((2, 96), np.float32)
    ids, weights = np.array([[2, -1], [0, 2]], np.int32), np.array([[1, 2], [3, 4]], np.float32)
    backend, _ = with_reference(make_cpu, [op], 2)
    (expected,) = results([backend], {op.source: x, op.ids: ids, op.weights: weights}, op.target)

    host = HostExperts(Plan((op,)), Placement(None, ()), backend.isa)
    (layer,) = host.layers
    *offsets, stride = blob_layout(op)
    assert len(host.arena.array) >= 3 * stride + 64
    for index, expert in enumerate(op.experts):
        for part, offset in zip(expert, offsets, strict=True):
            start = layer.ctypes.data - host.arena.address + index * stride + offset
            assert start % 64 == 0
            np.testing.assert_array_equal(host.arena.array[start : start + part.nbytes], part.read().ravel())

    target = np.zeros_like(x)
    assert host.native.run(0, x, ids, weights, 0.5, target) == 2 * op.experts[0].nbytes
    with pytest.raises(ValueError, match="out of range"):
        host.native.run(0, x, ids + 1, weights, 0.5, target)
    with pytest.raises(ValueError, match="shapes"):
        host.native.run(0, x[:1], ids, weights, 0.5, target)
    np.testing.assert_array_equal(target, expected)


@pytest.mark.parametrize("format_name", FORMATS)
def test_experts_give_the_same_bits_in_either_layout_and_at_any_width(tensors, format_name):
    op = tensors.experts(2, 512, 256, (format_name,) * 3, top_k=2)
    x = tensors.random.standard_normal((11, 512), np.float32)
    ids, weights = np.tile(np.int32([1, 0]), (11, 1)), np.ones((11, 2), np.float32)
    for isa in available_isas():
        host = HostExperts(Plan((op,)), Placement(None, ()), isa)
        targets = np.zeros((2, 2, *x.shape), np.float32)
        for together, apart in targets:
            host.native.run(0, x, ids, weights, 1, together)
            for rows in (slice(0, 1), slice(1, 3), slice(3, 10), slice(10, 11)):
                host.native.run(0, x[rows], ids[rows], weights[rows], 1, apart[rows])
            host.interleave()
        assert targets.any()
        assert (targets == targets[0, 0]).all(), isa


def test_a_codebook_that_would_overflow_the_kernels_is_refused():
    with pytest.raises(ValueError, match="IQ3_S is not the one"):
        _native.load_codebook("IQ3_S", np.full((512, 4), 16, np.int8))
