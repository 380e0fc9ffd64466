"""Compiles pool_stress.cpp and runs it, plainly and under ThreadSanitizer."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"
CPUS = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module", params=["plain", "thread-sanitizer"])
def stress(request, tmp_path_factory):
    """The command that runs the program, and how many jobs to give it."""
    program = tmp_path_factory.mktemp("stress") / "pool_stress"
    sanitized = request.param != "plain"
    flags = ["-O1", "-g1", "-fsanitize=thread"] if sanitized else ["-O3"]
    sources = [HERE / "pool_stress.cpp", NATIVE / "system/pool.cpp", NATIVE / "system/os.cpp"]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", "-pthread", f"-I{NATIVE}", *flags, *sources, "-o", program], check=True)
    return ([*fixed_addresses(), program], 20_000) if sanitized else ([program], 200_000)


def fixed_addresses():
    """Older ThreadSanitizers cannot start under the wider address randomisation of newer kernels."""
    prefix = ["setarch", platform.machine(), "--addr-no-randomize"]
    usable = shutil.which("setarch") and subprocess.run([*prefix, "true"], check=False).returncode == 0
    return prefix if usable else []


@pytest.mark.parametrize(
    ("workers", "spin_microseconds", "placement"),
    [
        pytest.param(0, 2000, "pinned", id="host-alone"),
        pytest.param(min(CPUS - 1, 15), 2000, "pinned", id="spinning"),
        pytest.param(min(CPUS - 1, 15), 0, "pinned", id="always-parking"),
        pytest.param(3, 5, "free", id="parking-at-odd-moments"),
        pytest.param(min(4 * CPUS, 64), 2000, "free", id="oversubscribed"),
        pytest.param(min(4 * CPUS, 64), 0, "pinned", id="oversubscribed-and-parking"),
    ],
)
def test_every_task_runs_once_and_every_job_ends(stress, workers, spin_microseconds, placement):
    command, jobs = stress
    arguments = [str(workers), str(spin_microseconds), str(jobs), placement]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
