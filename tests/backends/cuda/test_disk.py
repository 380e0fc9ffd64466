"""The disk tier beneath a GPU's hot set, the saved hot set, and routing traces."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from hotset.backends.gpu.layout import plan_gpu
from hotset.backends.gpu.ram import plan_for_gpu
from hotset.engine.config import Config
from hotset.experts.hot_set import EMPTY
from hotset.experts.saved import SavedHotSet
from hotset.experts.trace import TraceWriter, read_trace, with_routing_kept
from hotset.host.errors import ReadError
from hotset.models import load_model
from hotset.weights.gguf import ModelFile
from support import emulator
from support.gpus import feed, open_cuda, row_errors
from support.tiny import QWEN3_30B, write_hollow

FLOAT_ERROR = 3e-3
WIDTHS = [1, 3, 12, 1]


@pytest.mark.parametrize(
    "options",
    [{"deterministic": True}, {"pcie_frac": 0}, {"pcie_frac": 0.5}, {"pcie_frac": 0.5, "transport": "plain"}],
    ids=str,
)
def test_the_disk_changes_no_answer(kind, case, options):
    def run(expert_ram):
        with closing(
            open_cuda(kind, case.plan, case.capacity, cached=0.4, expert_ram=expert_ram, **options)
        ) as backend:
            return feed(backend, case.plan, case.tokens, WIDTHS)

    # Where the GPU and the pool share the misses, timing decides which computes what, and so the last bits.
    expected = run(None)[0] if options.get("pcie_frac") != 0.5 else None
    for expert_ram in (0, case.plan.expert_bytes // 4):
        logits, counters = run(expert_ram)
        assert row_errors(logits, case.logits).max() < FLOAT_ERROR
        assert expected is None or logits.tobytes() == expected.tobytes()
        misses = counters["ram_uses"] - counters["ram_hits"]
        assert 0 < misses <= counters["expert_uses"] + 48
        assert counters["disk_bytes"] == pytest.approx(misses * case.plan.expert_layers[0].experts[0].nbytes, rel=0.13)


@pytest.mark.parametrize(("rows", "transport"), [(1, "doorbell"), (1, "plain"), (12, "doorbell")])
def test_a_failed_read_loses_one_batch_and_leaves_no_false_hit(kind, case, tmp_path, rows, transport):
    path = Path(shutil.copy(case.path, tmp_path / "model.gguf"))
    plan = load_model(ModelFile.open(path)).plan
    with closing(
        open_cuda(kind, plan, case.capacity, cached=0.75, pcie_frac=1, transport=transport, expert_ram=0)
    ) as backend:
        path.rename(tmp_path / "away")
        with pytest.raises(ReadError, match="moved or deleted"):
            feed(backend, plan, case.tokens, [rows])
        (tmp_path / "away").rename(path)
        assert (backend._mode.cache.owner != EMPTY).sum() >= 36 - 12  # all but those that the batch was filling
        logits, _ = feed(backend, plan, case.tokens, [rows, 1])
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_the_saved_hot_set_warms_both_caches(kind, case, tmp_path):
    saved = SavedHotSet(case.plan)
    saved.path = tmp_path / "saved"

    def run(cached):
        options = {"cached": cached, "expert_ram": case.plan.expert_bytes // 2, "saved": saved}
        with closing(open_cuda(kind, case.plan, case.capacity, **options)) as backend:
            logits, counters = feed(backend, case.plan, case.tokens, [1])
        assert row_errors(logits, case.logits).max() < FLOAT_ERROR
        return counters["expert_hits"], counters["disk_bytes"]

    hits, read = run(0.3)
    assert hits < 12
    assert read > 0
    assert run(0.3) == (12, 0)
    hits, read = run(0)  # RAM holds what no longer fits on the GPU
    assert hits <= 4
    assert read == 0


def test_a_trace_has_the_routing_of_decode_and_prefill_batches(kind, case, tmp_path):
    plan = with_routing_kept(case.plan)
    with closing(open_cuda(kind, plan, case.capacity, cached=0.25)) as backend:
        backend.trace = TraceWriter(tmp_path / "trace", plan)
        feed(backend, plan, case.tokens, [12])
        feed(backend, plan, case.tokens, [1, 3, 8])
    prefill, *decode = read_trace(tmp_path / "trace").batches
    assert len({layer.tobytes() for layer in prefill}) == 3
    np.testing.assert_array_equal(np.sort(prefill), np.sort(np.concatenate(decode, axis=1)))


def test_the_memory_plan_puts_the_disk_beneath_a_gpu(tmp_path):
    plan = load_model(ModelFile.open(write_hollow(tmp_path / "30b.gguf", **QWEN3_30B))).plan
    layout = plan_gpu(plan, emulator.GPU, model_context=4096, expert_cache=1 << 30)
    assert plan_for_gpu("30b", plan, layout, Config(), 32 << 30).expert_ram is None
    assert 6 << 30 < plan_for_gpu("30b", plan, layout, Config(), 8 << 30).expert_ram < 7 << 30
    assert 1.99 < plan_for_gpu("30b", plan, layout, Config(expert_ram=2 << 30), 32 << 30).expert_ram / 2**30 <= 2
