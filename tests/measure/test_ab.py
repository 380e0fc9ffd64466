import os
import random
from dataclasses import replace

import pytest

from hotset.cli.ab import parse_arm
from hotset.engine.config import as_flags
from hotset.measure.ab import compare_arms
from hotset.measure.arm import Arm, run_alone
from hotset.measure.workload import Workload

SMALL = ["--prompt-tokens", 16, "--tokens", 8, "--runs", 2]
GPU = {"device": "cuda:0", "cached_experts": 9}
HITS, MISSES = {"expert_uses": 9, "expert_hits": 9}, {"expert_uses": 9, "expert_hits": 5, "pool_bytes": 1}


def report_of(a, b, runner, runs=8):
    return compare_arms(Arm("m", a), Arm("m", b), Workload(), runs, lambda arm, _, number: runner(arm.options))


def test_planted_pinning_a_pinned_thread_is_no_difference_and_is_said_to_do_nothing(tiny):
    """The setups are real. The timings are those of the case: -0.3%, inside noise of 20%."""
    real = {
        mode: run_alone(Arm(str(tiny), {"pool_affinity": mode, "pool_workers": 0}), Workload(8, 4), 1)
        for mode in ("auto", "p-cores")
    }
    generator = random.Random(0)

    def runner(options):
        trial = real[mode := options.get("pool_affinity", "auto")]
        speed = generator.uniform(80, 120) * (1 if mode == "auto" else 0.997)
        return replace(trial, run=replace(trial.run, decode_tok_s=speed, rivals=[]))

    report = report_of({}, {"pool_affinity": "p-cores"}, runner)
    assert report["verdict"] == "no difference"
    assert report["interval"][0] < 0.997 < report["interval"][1]
    assert report["runs_to_see"]["10%"] > 8
    assert report["warnings"] == [
        "--pool-affinity never took effect: the same number of threads were already pinned to the same CPUs."
    ]


def test_real_arms_run_in_other_processes_and_give_the_same_output(say, tiny, monkeypatch):
    monkeypatch.delattr("hotset.llm.LLM.__init__")
    report = say(
        "ab", "-m", tiny, "--a", "--spec off", "--b", "--spec=off --pool-workers 0 --pcie-frac .5", *SMALL, "--json"
    )
    assert [run["arm"] for run in report["runs"]] == ["a", "b", "control", "control", "b", "a"]
    assert report["same_output"] is report["control"]["same_output"] is True
    assert report["interval"][0] <= report["ratio"] <= report["interval"][1]
    idle = [text for text in report["warnings"] if "never took effect" in text]
    assert idle[-1] == "--pcie-frac never took effect: no GPU was in use."
    assert len(idle) == (1 if len(os.sched_getaffinity(0)) > 1 else 2)


def test_the_printed_report_has_every_run_and_the_verdict(say, tiny, trial, monkeypatch):
    def runner(arm, workload, number):
        changed = "temperature" in arm.options
        return trial(arm.options, (50 if changed else 100) + number, tokens=range(changed, 32))

    monkeypatch.setattr(compare_arms, "__defaults__", (runner,))
    printed = say("ab", "-m", tiny, "--b", "--temperature 0", "--runs", 3)
    assert "1 a 1010.0 101.0 1 b 510.0 51.0 1 control 1010.0 101.0 2 control" in printed
    assert all(text in printed for text in ("0.510x (95% interval", "output different", "verdict b is slower"))


@pytest.mark.parametrize(
    ("b", "facts", "reason"),
    [
        ({"pcie_frac": 0.5}, {"counters": HITS, **GPU}, "no expert was missing from the GPU"),
        ({"pcie_frac": 0.5}, {"counters": MISSES, **GPU}, None),
        ({"pool_workers": 3}, {"counters": HITS, **GPU}, "the pool computed no expert"),
        ({"expert_cache": 1 << 40}, {"counters": HITS, **GPU}, "the GPU held 9 experts in both arms"),
        ({"spec_min_p": 0.5}, {}, "no draft was ever made"),
        ({"spec": "off"}, {}, "no draft was ever made"),
        ({"spec_min_p": 0.5}, {"drafted": 3}, None),
        ({"spec_min_p": 0.0}, {"drafted": 3}, "it had the same value in both arms"),
        ({"isa": "avx2"}, {}, "both arms used avx2"),
        ({"calibration": "off"}, {}, "no saved setting was in use"),
    ],
)
def test_a_setting_that_did_nothing_is_named(trial, b, facts, reason):
    warnings = report_of({}, b, lambda options: trial(options, 100, **facts))["warnings"]
    assert warnings == ([f"{as_flags(b).split()[0]} never took effect: {reason}."] if reason else [])


def test_an_arms_flags_are_read_as_a_shell_would_and_written_back():
    model, options = parse_arm("--a", "-m 'my model.gguf' --vram=1G --deterministic --stop 'a b' --logit-bias 5=-1")
    assert (model, options["vram"], options["stop"]) == ("my model.gguf", 1 << 30, ("a b",))
    assert "--vram 1024M" in as_flags(options)
    assert parse_arm("--a", as_flags(options)) == (None, options)
    assert parse_arm("--a", "-c 4096") == (None, {"ctx": 4096})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--a", "--pool-workers many"], "In --a: --pool-workers cannot be 'many'"),
        (["--b", "--pool-wrokers 1"], "In --b: No such option"),
        (["--b", "--stop 'open"], "In --b: No closing quotation"),
        (["--b", "--max-tokens 9"], "Use --tokens"),
        (["--b", "-m /no/such.gguf"], "/no/such.gguf"),
        (["--runs", 1], "--runs cannot be '1'"),
        (["--a", "--ctx 20", "--prompt-tokens", 19], "With --device cpu --ctx 20: "),
    ],
)
def test_a_mistake_is_one_message(say, tiny, flags, message):
    errors = say("ab", "-m", tiny, *flags, status=2)
    assert message in errors
    assert errors.count("\n") == 1


def test_the_second_arms_mistake_is_found_before_the_first_runs(say, tiny, monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    assert "has no MTP layer" in say("ab", "-m", tiny, "--b", "--spec mtp", status=2)
