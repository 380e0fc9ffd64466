"""The instruments' parts that need a GPU."""

import json
import time
from collections import Counter
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from hotset.backends.base import Capacity
from hotset.backends.gpu.probes import Floor, PcieLink, Probe
from hotset.cli import invoke
from hotset.cli.bench import print_markdown, print_plain
from hotset.measure.ceilings import Ceilings
from hotset.measure.profile import probe_of
from hotset.models import load_model
from hotset.plan.batch import Batch, greedy_params
from hotset.weights.gguf import ModelFile
from support.gpus import feed, open_cuda, open_device
from support.tiny import write_tiny

STAGES = {"other ops", "projections", "attention", "routing", "experts", "sum", "head"}


@pytest.fixture(autouse=True)
def small_probes(monkeypatch):
    monkeypatch.setattr("hotset.backends.gpu.probes._REPEATS", 2)
    monkeypatch.setattr(PcieLink, "PIECE", 4 << 20)


def batch(case, rows):
    index = np.arange(rows, dtype=np.int32)
    return Batch(case.tokens[:rows].astype(np.int32), index, 0 * index, index[:1], index, greedy_params(rows))


@pytest.mark.parametrize(("cached", "rows"), [(0.25, 1), (0.25, 4), (1, 1)])
def test_the_floor_has_no_misses_and_leaves_the_hot_set_as_it_was(kind, case, cached, rows):
    with closing(open_cuda(kind, case.plan, case.capacity, cached=cached, pcie_frac=0.0)) as backend:
        before, counters = feed(backend, case.plan, case.tokens, [rows])
        floor = probe_of(backend).floor(batch(case, rows))
        after, again = feed(backend, case.plan, case.tokens, [rows])
    assert (counters["expert_hits"] < counters["expert_uses"]) == (cached < 1)
    assert (floor.rows, floor.misses, set(floor.stages)) == (rows, 0, STAGES)
    assert sum(floor.stages.values()) == pytest.approx(floor.graph)
    assert floor.graph > 0
    assert again["expert_hits"] == counters["expert_hits"]
    np.testing.assert_array_equal(after, before)


def test_the_floor_covers_quantised_layers_of_different_sizes(kind, make_case):
    case = make_case(formats=lambda name: "Q6_K" if "blk.1.ffn_down" in name else "Q4_K", width=256, experts=8, top_k=2)
    assert len({op.experts[0].nbytes for op in case.plan.expert_layers}) == 2
    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.4)) as backend:
        assert probe_of(backend).floor(batch(case, 1)).misses == 0
        assert np.isfinite(backend.read(case.plan.sample.logits, 1)).all()


@pytest.mark.parametrize("cached", [0.5, 0])
def test_the_floor_never_reads_an_expert_in_another_format_of_its_size(kind, tmp_path, cached):
    """That gives NaN, on which all experts tie and routing is slow. With two slots, one format has no resident."""
    formats = {"blk.0.ffn_down_exps.weight": "Q4_0", "blk.1.ffn_down_exps.weight": "Q4_0"}
    path = write_tiny(tmp_path / "m.gguf", formats=lambda name: formats.get(name, "Q4_K"), layers=3)
    plan, one = load_model(ModelFile.open(path)).plan, np.zeros(1, np.int32)
    assert len({op.experts[0].nbytes for op in plan.expert_layers}) == 1
    with closing(open_cuda(kind, plan, Capacity(8, 8, 1), cached=cached, pcie_frac=0.0)) as backend:
        scores = backend._mode.cache.scores.copy()
        floor = probe_of(backend).floor(Batch(one, one, one, one, one, greedy_params(1)))
        assert np.isfinite(backend.read(plan.sample.logits, 1)).all()
        np.testing.assert_array_equal(backend._mode.cache.scores, scores)
    assert floor.misses == 0 if cached else floor is None


@pytest.mark.parametrize("transport", ["doorbell", "plain"])
def test_a_trace_has_every_layer_in_order_and_changes_no_logit(kind, case, transport):
    options = {"cached": 0.25, "deterministic": True, "transport": transport}
    with closing(open_cuda(kind, case.plan, case.capacity, **options)) as backend:
        probe = probe_of(backend)
        began = time.perf_counter()
        probe.start_trace()
        traced, counters = feed(backend, case.plan, case.tokens, [1, 1])
        spans = probe.stop_trace()
        ended = time.perf_counter()
        plain, _ = feed(backend, case.plan, case.tokens, [1, 1])
    np.testing.assert_array_equal(traced, plain)
    gpu, pcie = ([span for span in spans if span.track == track] for track in ("GPU", "link"))
    names = Counter(span.name for span in gpu)
    stages = {*STAGES, "guessing"} if transport == "doorbell" else STAGES
    assert (set(names), names["experts"], names["head"]) == (stages, 2 * 3, 2)
    assert all(began < one.begin <= one.end <= other.begin < ended for one, other in pairwise(gpu))
    assert counters["link_bytes"] > 0
    assert sum(span.end - span.begin for span in pcie) == pytest.approx(counters["link_seconds"], rel=0.2)


def test_a_prefill_chunk_is_on_both_tracks(kind, case):
    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.25, pcie_frac=1.0)) as backend:
        probe_of(backend).start_trace()
        _, counters = feed(backend, case.plan, case.tokens, [48])
        spans = probe_of(backend).stop_trace()
    assert Counter(span.name for span in spans)["experts"] == 3
    busy = sum(span.end - span.begin for span in spans if span.track == "link")
    assert 0 < busy <= counters["link_seconds"] + 1e-4  # which also counts batches with nothing to send


def test_the_link_is_timed_alone_and_beside_a_rival(kind):
    asked = []

    def rival(seconds):
        asked.append(seconds)
        time.sleep(seconds)
        return 7.0

    with closing(open_device(kind)[1]) as device:
        pcie = PcieLink(device, pieces=2)
        alone = pcie.alone()
        shared, other = pcie.beside(rival, alone, seconds=0.01)
    assert (asked, other) == ([0.01], 7.0)
    assert min(alone, shared) > 0


def test_bench_puts_the_gpu_and_the_link_in_its_report_and_its_trace(gpu_in_use, case, tmp_path, capsys):
    flags = ["--device", "cuda", "--expert-cache", case.plan.expert_bytes // 4, "--pcie-frac", 0.5, "--pool-workers", 1]
    sizes = ["--prompt-tokens", 4, "--tokens", 4, "--runs", 1, "--spec", "off"]
    assert invoke([*map(str, ["bench", "-m", case.path, *flags, *sizes, "--json", "--trace", tmp_path / "t"])]) == 0
    report = json.loads(capsys.readouterr().out)
    limits = {term["name"]: term["limit"] for term in [*report["terms"], report["link"]]}
    assert (limits["GPU wait"], limits["expert pool"]) == ("GPU floor beside the pool", "RAM beside PCIe")
    assert limits["link"] == "PCIe beside RAM"
    assert [(floor["rows"], floor["misses"]) for floor in report["gpu_floor"]] == [(1, 0)]
    assert 0 < report["hit_rate"] < 1
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert tracks >= {"host", "link", "GPU"}
    for show in (print_plain, print_markdown):
        show(report)
        printed = capsys.readouterr().out
        assert all(text in printed for text in (gpu_in_use.name, "GPU floor, ms", "both together", "gate/up"))


def test_a_split_model_has_a_floor_and_tracks_for_each_gpu(gpu_in_use, case, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hotset.measure.bench.measure_ceilings", lambda path, gpu: Ceilings(20.0, 2))
    monkeypatch.setattr("hotset.backends.gpu.probes._REPEATS", 2)
    flags = ["--device", "cuda:0,0", "--expert-cache", case.plan.expert_bytes // 8, "--pcie-frac", 1]
    sizes = ["--prompt-tokens", 1, "--tokens", 3, "--runs", 1, "--spec", "off", "--pool-workers", 1]
    assert invoke([*map(str, ["bench", "-m", case.path, *flags, *sizes, "--json", "--trace", tmp_path / "t"])]) == 0
    [floor] = json.loads(capsys.readouterr().out)["gpu_floor"]
    assert (floor["misses"], set(floor["stages_ms"])) == (0, STAGES)
    assert sum(floor["stages_ms"].values()) == pytest.approx(floor["graph_ms"])
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert list(tracks.values())[-4:] == ["link 1", "link 2", "GPU 1", "GPU 2"]
    assert {tracks[event["tid"]] for event in events if event["name"] == "head"} == {"GPU 2"}
    layers = Counter(tracks[event["tid"]] for event in events if event["name"] == "sum")
    assert layers.total() == 3 * 3
    assert set(layers) == {"GPU 1", "GPU 2"}


def test_with_drafting_on_each_width_has_a_floor_and_the_chain_is_traced(gpu_in_use, tmp_path, capsys, monkeypatch):
    for module in ("mtp", "speculator"):  # whatever drafts cost
        monkeypatch.setattr(f"hotset.engine.drafting.{module}.choose_lengths", lambda rows, *_, **__: [*map(len, rows)])
    path = write_tiny(tmp_path / "m.gguf", "qwen35moe", mtp=True, hidden=128, width=128, heads=2, kv_heads=1)
    flags = ["--device", "cuda", "--expert-cache", "1M", "--pool-workers", 0, "--spec", "mtp", "--spec-window", 2]
    sizes = ["--prompt-tokens", 1, "--tokens", 4, "--runs", 1, "--logit-bias", "97=100"]
    assert invoke([*map(str, ["bench", "-m", path, *flags, *sizes, "--json", "--trace", tmp_path / "t"])]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {floor["rows"]: floor["misses"] for floor in report["gpu_floor"]}[2] == 0
    assert "recurrence" in report["gpu_floor"][0]["stages_ms"]
    assert "drafts" in {event["name"] for event in json.loads((tmp_path / "t").read_text())["traceEvents"]}


def test_a_floor_slower_than_a_step_is_no_ceiling_and_parallel_counts_where_it_sizes_state(
    gpu_in_use, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(Probe, "floor", lambda self, batch: Floor(1, 18.0, {"routing": 11.7, "head": 6.3}, 18.1, 0))
    monkeypatch.setattr("hotset.measure.bench.measure_ceilings", lambda path, gpu: Ceilings(20.0, 2))
    path = write_tiny(tmp_path / "m.gguf", "qwen35moe", hidden=128, width=128, heads=2, kv_heads=1)
    flags = ["--device", "cuda", "--parallel", 1, "--max-queue", 1, "--spec", "off"]
    sizes = ["--prompt-tokens", 1, "--tokens", 3, "--runs", 1]
    assert invoke([*map(str, ["bench", "-m", path, *flags, *sizes, "--json"])]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [floor["beaten"] for floor in report["gpu_floor"]] == [True]
    assert [term["ceiling_ms"] for term in report["terms"] if term["name"] == "GPU wait"] == [None]
    assert any(text.startswith("No ceiling is given for GPU wait") for text in report["warnings"])
    assert [text.split()[0] for text in report["warnings"] if "never took effect" in text] == ["--max-queue"]
    print_plain(report)
    printed = capsys.readouterr().out
    assert "so no GPU floor" in printed
    assert "at its ceiling" not in printed


def test_doctor_describes_the_gpu_and_its_link(gpu_in_use, capsys):
    assert invoke(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in (gpu_in_use.name, "PCIe", "both together"))
