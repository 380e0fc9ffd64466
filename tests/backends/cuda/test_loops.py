"""A model with looped layers on a GPU that holds a part of its experts."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from hotset.backends.reference.backend import ReferenceBackend
from hotset.models import load_model
from hotset.plan.batch import RUN
from hotset.weights.gguf import ModelFile
from support import inkling
from support.gpus import open_cuda, real_gpu
from support.guesses import guess_always, guess_never, pull_in_turn
from support.logits import capacity_for, row_errors, sequence_batch
from support.ties import tokens_without_ties
from support.tiny import write_tiny

FLOAT_ERROR = 3e-3
SMALL = {"hidden": 128, "width": 128, "heads": 4, "kv_heads": 2, "head": 32, "sliding_window": 21, "context": 256}
WIDTHS = [1, 3, 60, 1, 4]  # past the window, the bias's extent, and the position from which q grows


def case_of(folder, **shape):
    length = sum(WIDTHS)
    plan = load_model(ModelFile.open(write_tiny(folder / "m.gguf", inkling.FAMILY, **shape))).plan
    tokens = tokens_without_ties(plan, length).tolist()
    case = SimpleNamespace(plan=plan, tokens=tokens, capacity=capacity_for(plan, length, max(WIDTHS), states=3))
    case.logits, _ = run(ReferenceBackend(plan, case.capacity), case, WIDTHS)
    return case


@pytest.fixture(scope="module")
def looped(tmp_path_factory):
    return case_of(tmp_path_factory.mktemp("loops"), **SMALL)


def run(backend, case, widths):
    """Gives every row's logits, and each batch's counters."""
    logits, counters, start = [], [], 0
    with closing(backend):
        for step, width in enumerate(widths):
            source = 1 - step % 2 if step else -1
            batch = sequence_batch(case.plan, case.tokens, start, start + width, source=source, target=step % 2)
            counters.append(backend.run(batch).counters)
            logits.append(backend.read(case.plan.sample.logits, width))
            start += width
    return np.concatenate(logits), counters


def assert_close(logits, case):
    errors = row_errors(logits, case.logits[: len(logits)])
    assert errors.max() < FLOAT_ERROR, errors


def test_logits_match_the_reference_and_every_visit_is_counted(kind, looped):
    logits, counters = run(open_cuda(kind, looped.plan, looped.capacity, cached=0.3, pcie_frac=0.5), looped, WIDTHS)
    assert_close(logits, looped)
    assert counters[0]["expert_uses"] == 8 * 2
    assert 0 < sum(one["expert_hits"] for one in counters) < sum(one["expert_uses"] for one in counters)


@pytest.mark.parametrize("options", [{"transport": "plain"}, {"refuse": lambda call, _: call == "pin"}])
def test_the_other_ways_to_the_host_serve_each_visit(kind, looped, options):
    backend = open_cuda(kind, looped.plan, looped.capacity, cached=0.3, pcie_frac=0.5, **options)
    assert_close(run(backend, looped, [1, 1])[0], looped)


def test_a_later_visit_finds_what_an_earlier_one_pulled(kind, tmp_path):
    def favour_two(tensors):
        for layer in range(4):
            tensors[f"blk.{layer}.exp_probs_b.bias"][-2:] = 9

    case = case_of(tmp_path, edit=favour_two, **SMALL)
    _, [counters] = run(open_cuda(kind, case.plan, case.capacity, cached=0.5, pcie_frac=1), case, [1])
    assert (counters["expert_uses"], counters["expert_hits"]) == (16, 8)


def test_the_bits_depend_on_neither_the_pool_nor_guesses_nor_drafts(kind, tmp_path, monkeypatch):
    plan = load_model(ModelFile.open(write_tiny(tmp_path / "m.gguf", inkling.FAMILY, formats="Q8_0", **SMALL))).plan
    case = SimpleNamespace(plan=plan, tokens=[5, 6, 7, 8], capacity=capacity_for(plan, 8, 8, states=3))

    def opened(**options):
        return open_cuda(kind, plan, case.capacity, deterministic=True, **options)

    guess_never(monkeypatch)
    wanted, counters = run(opened(cached=0.25, pcie_frac=0), case, [1, 3])
    assert counters[0]["pool_bytes"]

    guess_always(monkeypatch)
    with closing(opened(cached=0.25, pcie_frac=1, transport="doorbell")) as backend:  # even if launches block
        pull_in_turn(backend)
        drafted = sequence_batch(plan, [5, 6, 9, 9], 0, 4)
        drafted = replace(drafted, runs=np.array([(1, -1, 0, 0, 0), (3, 0, 0, 1, 3)], RUN))
        assert backend.run(drafted).counters["guesses_used"]
        backend.run(sequence_batch(plan, case.tokens, 2, 4, source=1, replay=1, target=2))
        np.testing.assert_array_equal(backend.read(plan.sample.logits, 2), wanted[2:])


@pytest.mark.gpu
def test_logits_match_at_the_released_head_sizes(tmp_path):
    real_gpu()  # before the slow part
    heads = {key: inkling.MINI[key] for key in ("heads", "kv_heads", "head", "rank")}
    case = case_of(tmp_path, layers=6, **heads)
    for cached in (0.3, 1):
        assert_close(run(open_cuda("real", case.plan, case.capacity, cached=cached), case, WIDTHS)[0], case)
