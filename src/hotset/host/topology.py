"""The physical cores that this process may use, and which of them are the fast kind."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hotset.host.sysfs import ROOT, read_cpus, read_number

# A core rated below this share of the best is an efficiency core. The favoured cores of a uniform chip, and the two
# dies of one with stacked cache, are within 10% of each other; compact cores are about 30% down.
_EFFICIENT_BELOW = 0.8
_RATINGS = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]  # its hardware threads, as far as they are allowed
    performance: bool  # true of every core of a chip that has one kind


def allowed_cpus() -> set[int]:
    """Returns the process's affinity mask. That is not the calling thread's, which may itself be pinned."""
    return os.sched_getaffinity(os.getpid())


def find_cores(allowed: Collection[int], root: Path = ROOT) -> list[Core]:
    """Lists the cores behind the allowed CPUs, performance cores first. Where sysfs is silent, a CPU is a core."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(allowed)}
    efficient = _efficient_cpus(folders, root)
    threads: dict[int, list[int]] = {}
    for cpu, folder in folders.items():
        siblings = read_cpus(folder / "topology/thread_siblings_list")
        threads.setdefault(min(siblings, default=cpu), []).append(cpu)
    cores = [Core(tuple(cpus), cpus[0] not in efficient) for cpus in threads.values()]
    return sorted(cores, key=lambda core: not core.performance)


def _efficient_cpus(folders: dict[int, Path], root: Path) -> frozenset[int]:
    if atoms := read_cpus(root / "sys/devices/cpu_atom/cpus") | read_cpus(root / "sys/devices/cpu_lowpower/cpus"):
        return atoms
    for name in _RATINGS:
        ratings = {cpu: rating for cpu, folder in folders.items() if (rating := read_number(folder / name))}
        threshold = _EFFICIENT_BELOW * max(ratings.values(), default=0)
        if slow := frozenset(cpu for cpu, rating in ratings.items() if rating < threshold):
            return slow
    return frozenset()
