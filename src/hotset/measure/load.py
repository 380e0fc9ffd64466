"""What else used the processor while a run was timed. It is read before and after, so it disturbs nothing."""

import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

from hotset.host.sysfs import ROOT, read_cpus
from hotset.host.topology import allowed_cpus
from hotset.measure.tasks import TICK, Task, all_processes, all_threads

_BUSY_CORES = 0.15  # less deserves no warning
_LEAST_TICKS = 4  # CPU time comes in whole ticks, so a very short run shows nothing


@dataclass(frozen=True)
class Rival:
    """Something else that took CPU time during a run."""

    kind: str  # thread (of this process), process, unseen or stolen
    name: str
    cores: float


@dataclass(frozen=True)
class Snapshot:
    """The CPU time that everything has used so far."""

    time: float
    threads: dict[int, Task]
    processes: dict[int, Task]
    busy: float  # seconds, of the CPUs that this process may use
    stolen: float  # from them by a hypervisor

    @classmethod
    def take(cls) -> "Snapshot":
        import psutil

        allowed = allowed_cpus()
        busy = stolen = 0.0
        with suppress(OSError):
            by_cpu = psutil.cpu_times(percpu=True)  # which leaves out those that are offline
            online = sorted(read_cpus(ROOT / "sys/devices/system/cpu/online")) or range(len(by_cpu))
            for cpu, times in zip(online, by_cpu, strict=False):
                if cpu in allowed:
                    busy += times.user + times.nice + times.system
                    stolen += times.steal
        return cls(perf_counter(), all_threads(), all_processes(), busy, stolen)


def rivals(before: Snapshot, after: Snapshot, ours: Collection[int]) -> list[Rival]:
    """Lists what else used the CPUs between two snapshots, busiest first. `ours` are the run's own threads."""
    elapsed = after.time - before.time
    least = max(_BUSY_CORES * elapsed, _LEAST_TICKS * TICK)

    python_names = {thread.native_id: thread.name for thread in threading.enumerate()}
    threads = {tid: used for tid, used in _seconds_used(before.threads, after.threads).items() if tid not in ours}
    busy_names = {python_names.get(tid, after.threads[tid].name) for tid, used in threads.items() if used > TICK}
    found = [("thread", ", ".join(sorted(busy_names)), sum(threads.values()))]

    processes = _seconds_used(before.processes, after.processes)
    for pid, used in processes.items():
        if pid != os.getpid():
            found.append(("process", f"{after.processes[pid].name} (pid {pid})", used))

    # Other containers' processes, those that have ended, and many that are each too small to name.
    named = sum(used for pid, used in processes.items() if used >= least or pid == os.getpid())
    unseen = after.busy - before.busy - named
    if unseen > 0.05 * named + least:
        found.append(("unseen", "other processes", unseen))
    found.append(("stolen", "other virtual machines", after.stolen - before.stolen))

    listed = [Rival(kind, name, used / elapsed) for kind, name, used in found if name and used >= least]
    return sorted(listed, key=lambda rival: -rival.cores)


def _seconds_used(before: dict[int, Task], after: dict[int, Task]) -> dict[int, float]:
    return {key: task.seconds - (before[key].seconds if key in before else 0) for key, task in after.items()}


def load_warnings(runs: Sequence[Iterable[Rival]]) -> list[str]:
    """Returns a warning for rivals inside this process and one for those outside, given each run's."""
    inside = [[rival for rival in run if rival.kind == "thread"] for run in runs]
    outside = [[rival for rival in run if rival.kind != "thread"] for run in runs]
    warnings = []
    if any(inside):
        warnings.append(
            f"Another pool is spinning in this process: {_summary(inside)}. Close the library that owns it, limit its "
            "threads (OMP_NUM_THREADS=1), or time each in a process of its own."
        )
    if any(outside):
        warnings.append(
            f"Other load on the machine: {_summary(outside)}. Stop it, or keep it to other cores with taskset."
        )
    return warnings


def _summary(runs: list[list[Rival]]) -> str:
    totals = defaultdict[str, float](float)
    for run in runs:
        for rival in run:
            totals[rival.name] += rival.cores
    names = sorted(totals, key=lambda name: -totals[name])
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    most = max(sum(rival.cores for rival in run) for run in runs)
    when = f" in {sum(map(bool, runs))} of {len(runs)} runs" if len(runs) > 1 else ""
    return f"{listed} took up to {most:.1f} cores{when}"
