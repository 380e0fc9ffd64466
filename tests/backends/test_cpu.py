"""What is the CPU backend's own: its refusals, its accounts, and the experts that it lends to a GPU."""

from dataclasses import replace

import numpy as np
import pytest

from hotset import _native
from hotset.backends.base import Capacity
from hotset.backends.cpu import CpuBackend, available_isas, choose_isa
from hotset.backends.cpu.experts import HostExperts
from hotset.host.errors import HotsetError
from hotset.host.placement import Placement
from hotset.models import load_model
from hotset.plan.ops import Plan
from hotset.plan.window import EDIT, greedy_draws
from hotset.weights.gguf import ModelFile
from support.fragments import results, window_of, with_reference
from support.tiny import write_tiny

GOOD = window_of(([1, 2, 3], 31, [0, 1]), outputs=[2])


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return load_model(ModelFile.open(write_tiny(tmp_path_factory.mktemp("cpu") / "tiny.gguf", formats="Q8_0"))).plan


@pytest.fixture
def backend(plan):
    backend = CpuBackend(plan, Capacity(rows=4, outputs=2, pages=2), Placement(None, ()))
    yield backend
    backend.close()


def draws(**fields):
    records = greedy_draws(1)
    for name, value in fields.items():
        records[name] = value
    return records


@pytest.mark.parametrize(
    ("window", "cause"),
    [
        (window_of(([1] * 5, 0, [0]), outputs=[]), "capacity"),
        (window_of(([1] * 3, 0, [0])), "capacity"),
        (window_of(([320], 0, [0])), "vocabulary"),
        (window_of(([-1], 0, [0])), "vocabulary"),
        (window_of(([1], 0, [2])), "outside the KV pool"),
        (window_of(([1], 32, [0])), "no page"),
        (window_of(([1], -1, [0])), "no page"),
        (window_of(([1], 0, [0]), outputs=[1]), "not a row"),
        (replace(GOOD, positions=GOOD.positions[:2]), "length"),
        (replace(GOOD, draws=greedy_draws(2)), "length"),
        (replace(GOOD, draws=draws(mask=0)), "mask"),
        (replace(GOOD, draws=draws(edits=1)), "edits"),
        (replace(GOOD, draws=draws(temperature=np.nan)), "temperature"),
        (replace(GOOD, draws=draws(edits=1), edits=np.array([(320, 1, 0)], EDIT)), "vocabulary"),
    ],
)
def test_a_bad_window_is_refused_and_changes_nothing(backend, window, cause):
    expected, page = backend.run(GOOD).tokens, backend.read_page(0)
    with pytest.raises(HotsetError, match=cause):
        backend.run(window)
    np.testing.assert_array_equal(backend.read_page(0), page)
    assert backend.run(GOOD).tokens == expected


def test_an_empty_window_gives_no_tokens(backend):
    assert len(backend.run(window_of()).tokens) == 0


def test_an_outcome_counts_the_experts_read(backend, plan):
    outcome = backend.run(window_of(([1], 0, [0])))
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

    host = HostExperts(Plan((op,)), _native.Pool(None, []), backend.isa)
    (layer,) = host.layers
    assert len(host.arena.array) >= 3 * layer.stride + 64
    for index, expert in enumerate(op.experts):
        for part, offset in zip(expert, layer.offsets, strict=True):
            start = layer.address - host.arena.address + index * layer.stride + offset
            assert start % 64 == 0
            np.testing.assert_array_equal(host.arena.array[start : start + part.nbytes], part.read().ravel())

    target = np.zeros_like(x)
    assert host.native.run(0, x, ids, weights, 0.5, target) == 2 * op.experts[0].nbytes
    with pytest.raises(ValueError, match="out of range"):
        host.native.run(0, x, ids + 1, weights, 0.5, target)
    with pytest.raises(ValueError, match="shapes"):
        host.native.run(0, x[:1], ids, weights, 0.5, target)
    np.testing.assert_array_equal(target, expected)
