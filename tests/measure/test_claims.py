"""The instruments claim no more than the runs showed: ceilings, verdicts, and settings that did nothing."""

import random
from dataclasses import replace
from functools import partial
from itertools import count

import pytest

from hotset.backends.base import Capacity
from hotset.backends.gpu.probes import Floor
from hotset.engine.stats import Tally
from hotset.measure import calibrate
from hotset.measure.ab import compare_arms
from hotset.measure.anatomy import Term, beaten_probes, largest_term, pcie_term, step_terms
from hotset.measure.bench import _batch_size_shares
from hotset.measure.ceilings import Ceilings
from hotset.measure.effects import unused_settings
from hotset.measure.verdict import Estimate
from hotset.models import load_model
from hotset.weights.gguf import ModelFile

GPU = {"device": "cuda:0", "cached_experts": 9, "counters": {"expert_uses": 9, "expert_hits": 9}}


def test_a_probe_that_the_run_beat_is_no_ceiling(tiny):
    seconds = {"gpu_wait": 0.0072, "expert_pool": 0.004, "disk_wait": 0.001, "cpu_dense": 0.001}
    counters = {"pool_bytes": 1e8, "link_bytes": 1e8, "link_seconds": 0.002, "disk_bytes": 1e7, "disk_seconds": 0.002}
    tally, slow = Tally(1, 1, 0.0132, seconds, counters), Ceilings(0.1, 8, 0.1, 0.1, 0.1, 0.1)
    plan, floor = load_model(ModelFile.open(tiny)).plan, {"routing": 11.7, "projections": 6.3}
    terms = step_terms(tally, plan, 0, {"gate/up": 3, "down": 1, "projections": 1}, slow, floor)
    every = [pcie_term(tally, slow), *terms, *(part for term in terms for part in term.parts)]
    assert [term.ceiling_ms for term in every] == [None] * 8
    assert str(largest_term(terms)).endswith("GPU wait 2x faster: at most +38%.")
    assert beaten_probes(terms)[0].startswith("No ceiling is given for GPU wait: the run beat the probe of GPU floor.")
    assert largest_term([Term("GPU wait", 7.2, ceiling_ms=18.0)]).at_ceiling is None


def test_the_printed_report_says_that_a_probe_was_beaten(say, tiny, monkeypatch):
    monkeypatch.setattr("hotset.measure.bench.measure_ceilings", lambda path, gpu: Ceilings(1e-6, 2))
    printed = say("bench", "-m", tiny, "--prompt-tokens", 8, "--tokens", 4, "--runs", 1, "--pool-workers", 0)
    assert "unknown (beat RAM)" in printed
    assert "No ceiling is given for" in printed
    assert "at its ceiling" not in printed


def test_floors_are_weighted_by_the_batch_sizes_of_the_timed_runs():
    tally = Tally(steps=100, drafted=[30, 20, 20, 5, 0, 0, 0])
    floors = [Floor(rows, 1.0, {}, 1.0, 0) for rows in (1, 4, 8)]
    assert _batch_size_shares(tally, floors) == {1: 0.8, 4: 0.2, 8: 0}


@pytest.mark.parametrize(
    ("interval", "verdict", "inconclusive"),
    [
        ((1.006, 0.165, 6.134), "no difference", True),
        ((1.05, 0.99, 1.11), "no difference", True),
        ((0.96, 0.91, 1.01), "no difference", True),
        ((1.0, 0.98, 1.02), "no difference", False),
        ((1.5, 1.1, 2.0), "faster", False),
    ],
)
def test_a_wide_interval_is_inconclusive(interval, verdict, inconclusive):
    assert (Estimate(*interval).verdict, Estimate(*interval).inconclusive) == (verdict, inconclusive)


@pytest.mark.parametrize(("noise", "said"), [(0.3, "inconclusive: anything from -"), (0.001, "no difference")])
def test_ab_says_so_and_its_json_keeps_the_verdict(say, tiny, trial, monkeypatch, noise, said):
    def runner(arm, workload, number):
        return trial(arm.options, 100 * generator.lognormvariate(0, noise))

    monkeypatch.setattr(compare_arms, "__defaults__", (runner,))
    generator = random.Random(1)
    printed = say("ab", "-m", tiny, "--runs", 2)
    assert f"verdict {said}" in printed
    assert ("no difference" in printed) == (noise < 0.1)
    report = say("ab", "-m", tiny, "--runs", 2, "--json")
    assert (report["verdict"], report["inconclusive"]) == ("no difference", noise > 0.1)


def test_an_inconclusive_calibration_says_so(say, tiny, trial, monkeypatch):
    def runner(arm, workload, number):
        lucky = arm.options.get("spec_min_p") == 0.25
        return trial(arm.options, 100 * ((2, 2, 2, 0.5, 2, 0.5)[next(turns) % 6] if lucky else 1), drafted=1)

    turns = count()
    monkeypatch.setattr(calibrate, "Search", partial(calibrate.Search, runner=runner))
    printed = say("calibrate", "-m", tiny)
    assert "inconclusive: anything from" in printed
    assert "result inconclusive: the defaults stand" in printed


@pytest.mark.parametrize(
    ("options", "plain", "effective"),
    [
        ({"parallel": 1}, GPU, {"capacity": Capacity(8, 8, 8, states=3)}),
        ({"parallel": 1}, {}, {"capacity": Capacity(8, 8, 8, sliding_pages=3)}),
        ({"prefix_cache": 0}, {}, {"capacity": Capacity(8, 8, 8, states=3)}),
        ({"prefix_cache": 1 << 30}, {}, {"on_disk": True}),
        ({"expert_ram": 1 << 30}, {}, {"on_disk": True}),
        ({"warm_start": "auto"}, GPU, {"offloads": True}),
        ({"transport": "plain"}, GPU, {"offloads": True}),
        ({"pool_affinity": "none"}, GPU, {"offloads": True}),
        ({"spec": "mtp"}, {}, {"has_mtp": True}),
    ],
)
def test_a_setting_that_shaped_the_load_took_effect(trial, options, plain, effective):
    idle, shaped = trial(options, 100, **plain), trial(options, 100, **plain | effective)
    assert len(unused_settings(options, [idle.setup], [idle.run])) == 1
    assert unused_settings(options, [shaped.setup], [shaped.run]) == []


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"pcie_frac": 0.5}, {"prefill": Tally(counters={"expert_uses": 9, "expert_hits": 1})}),
        ({"isa": "avx2"}, {"prefill": Tally(counters={"pool_bytes": 1})}),
        ({"prefix_cache": 0}, {"filled_kv": True}),
        ({"spec_window": 1}, {}),
        ({"spec_min_p": 0.99}, {}),
    ],
)
def test_so_did_one_that_acted_on_the_prompt_or_the_pages_or_held_drafts_back(trial, options, seen):
    made = trial(options, 100, **GPU)
    assert unused_settings(options, [made.setup], [replace(made.run, **seen)]) == []


@pytest.mark.parametrize("options", [{"vram": 1 << 30}, {"parallel": 64}])
def test_so_did_one_that_gave_two_arms_different_plans(trial, options):
    a = trial({}, 100, capacity=Capacity(2048, 32, 8), **GPU)
    b = trial(options, 100, capacity=Capacity(256, 64, 8), **GPU)
    assert unused_settings(options, [a.setup, b.setup], [a.run, b.run]) == []
