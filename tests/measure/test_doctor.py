import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple
from pathlib import Path

import pytest

from hotset.backends.hardware import Gpu
from hotset.cli.doctor import machine_rows, model_rows, ranges, thread_rows
from hotset.host.isa import available_isas
from hotset.host.placement import Placement
from hotset.host.topology import find_cores
from hotset.measure.doctor import setting_remedies
from hotset.measure.fits import KNOWN, fit
from hotset.measure.load import Rival, Snapshot, rivals
from hotset.measure.tasks import Task, all_processes, all_threads, running_cpu
from hotset.measure.threads import cpu_shares, cpus_are_reported, placement_warnings
from support.machines import intel_hybrid, write_tree

sampled = pytest.mark.skipif(not cpus_are_reported(), reason="this system does not say where threads run")


@sampled
def test_it_needs_no_model_and_leaves_no_file(say, tmp_path):
    report = say("doctor", "--pool-workers", 0, "--json")
    assert (report["isas"], report["limits"]["cpus"]) == (available_isas(), sorted(os.sched_getaffinity(0)))
    assert list(report["threads"]) == ["host"]
    assert set(map(int, report["threads"]["host"])) <= os.sched_getaffinity(0)
    assert not any("shared a core" in text or "in this process" in text for text in report["warnings"])
    assert list(tmp_path.rglob("*.gguf")) == []
    assert {"huge pages", "GPU", "  host"} <= dict([*machine_rows(report), *thread_rows(report)]).keys()


@sampled
def test_a_host_on_a_workers_core_is_seen_whatever_the_flags_say(say, tiny, monkeypatch):
    cpu = max(os.sched_getaffinity(0))
    monkeypatch.setattr("hotset.engine.loading.devices.place_threads", lambda *_: Placement(cpu, (cpu,)))
    printed = say("doctor", "-m", tiny)
    assert f"worker 1 CPU {cpu} (" in printed
    assert "The host thread shared a core with worker 1" in printed
    assert all(text in printed for text in ("FIX threads", "ok processor", "Qwen3-30B-A3B Q4_K"))


def test_settings_to_fix_are_told_from_fine_ones():
    def facts(nodes, isas, pages, link):
        return {"numa_nodes": nodes, "isas": isas, "huge_pages": {"mode": pages}, "ceilings": {"link_mode": link}}

    assert setting_remedies(facts(None, ["portable", "avx2"], "madvise", "16.0 GT/s x16")) == {}
    poor = facts(2, ["portable"], "never", "8.0 GT/s x4 of a possible 16.0 GT/s x16")
    assert list(setting_remedies(poor)) == ["NUMA nodes", "instruction sets", "huge pages", "PCIe"]


@pytest.mark.parametrize(
    ("vram", "ram", "wanted"),
    [(24, 8, "gpu gpu"), (12, 24, "gpu ram"), (12, 12, "gpu disk"), (1, 24, "cpu ram"), (0, 16, "cpu disk")],
)
def test_where_a_model_would_fit(vram, ram, wanted):
    gpu = Gpu(0, "a GPU", 89, vram << 30, vram << 30, 60) if vram else None
    found = fit(next(needs for needs in KNOWN if needs.model == "Qwen3-30B-A3B"), gpu, ram << 30)
    assert (f"{found.device} {found.experts}", found.lacking_ram > 0) == (wanted, "disk" in wanted)


@pytest.mark.parametrize(
    ("model", "vram", "ram", "verdict"),
    [
        ("Qwen3.6/3.8-27B", 24, 4, "fits on the GPU alone"),
        ("Qwen3.6/3.8-27B", 12, 12, "fits on the GPU and the CPU together"),
        ("Qwen3.6/3.8-27B", 8, 8, "does not fit; with"),
        ("Qwen3.6/3.8-27B", 0, 12, "does not fit; with 4.6 GiB more RAM it would fit on the CPU alone"),
        ("GLM-5.3-Flash", 0, 6, "does not fit; with"),
        ("GLM-5.3-Flash", 0, 16, "runs from disk"),
    ],
)
def test_layers_may_go_to_the_cpu_but_only_experts_to_the_disk(model, vram, ram, verdict):
    gpu = Gpu(0, "a GPU", 89, vram << 30, vram << 30, 60) if vram else None
    found = fit(next(needs for needs in KNOWN if needs.model == model), gpu, ram << 30)
    assert model_rows({"models": [asdict(found)]})[0][2].startswith(verdict)


def test_the_known_models_are_those_of_the_docs():
    section = (Path(__file__).parents[2] / "docs/models.md").read_text().partition("## What each model needs")[2]
    rows = [line.strip("| ").split(" | ") for line in section.split("\n\n")[1].splitlines()[2:]]
    listed = [(*row[:2], *map(float, (*row[2:5], row[6]))) for row in rows]
    assert [astuple(needs)[:6] for needs in KNOWN] == listed, "Update KNOWN in measure/fits.py"
    assert [needs.dense for needs in KNOWN] == [row[5] == "-" for row in rows]


@pytest.mark.parametrize(
    ("sample", "warning"),
    [
        ({"host": 0, "worker 1": 2}, None),
        ({"host": 0, "worker 1": 2, "worker 2": 1}, "shared a core with worker 2 in 90% of the samples"),
        (
            {"host": 0, "worker 1": 2, "worker 2": 5},
            "efficiency cores (worker 2), whose tasks end last. Try --pool-aff",
        ),
    ],
)
def test_hardware_threads_and_efficiency_cores_are_told_apart(tmp_path, sample, warning):
    cores = find_cores(range(6), write_tree(tmp_path, intel_hybrid(2, 2)))
    samples = [sample] * 9 + [{"host": 4, "worker 1": 5}]  # a rare accident is no cause
    assert [warning in text for text in placement_warnings(samples, cores)] == ([True] if warning else [])
    assert cpu_shares(samples, ["host", "worker 9"]) == {"host": {0: 0.9, 4: 0.1}, "worker 9": {}}


def test_load_that_no_visible_process_explains_is_still_reported():
    def snapshot(now):
        processes = {os.getpid(): Task("python", 2 * now), 1: Task("idle", 0.01 * now)}
        return Snapshot(now, {}, processes, busy=3 * now, stolen=0.5 * now)

    assert rivals(snapshot(0), snapshot(2), ()) == [
        Rival("unseen", "other processes", 1.0),
        Rival("stolen", "other virtual machines", 0.5),
    ]


def test_a_task_may_have_any_name(tmp_path):
    program = tmp_path / "a) (\x1bb"
    program.symlink_to(sys.executable)
    command = [program, "-S", "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        name = all_processes()[child.pid].name
        child.communicate(b"\n")
    assert name == "a) (?b"
    assert child.pid not in all_processes()
    assert running_cpu(child.pid) is None


def test_a_thread_has_its_own_cpu_time():
    def look():
        before = time.thread_time()
        seconds = all_threads()[threading.get_native_id()].seconds
        assert before - 0.05 <= seconds <= time.thread_time() + 0.05

    with ThreadPoolExecutor(1) as executor:
        executor.submit(look).result()


def test_cpus_are_listed_in_ranges():
    assert ranges([0, 1, 2, 3, 8, 10, 11]) == "0-3,8,10-11"
