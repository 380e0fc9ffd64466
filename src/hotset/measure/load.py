"""What else used the processor while a run was timed. It is read before and after, so it disturbs nothing."""

import os
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from hotset.host.sysfs import ROOT, read_text
from hotset.measure.tasks import TICK, Task, read_tasks

_BUSY = 0.15  # cores; less is not worth a warning
_LEAST_TICKS = 4  # CPU time comes in whole ticks, so a very short run shows nothing


@dataclass(frozen=True)
class Rival:
    kind: str  # thread (of this process), process, unseen or stolen
    name: str
    cores: float


@dataclass(frozen=True)
class Snapshot:
    time: float
    threads: dict[int, Task]
    processes: dict[int, Task]
    busy: float  # seconds, of the CPUs that this process may use
    stolen: float  # from them by a hypervisor

    @classmethod
    def take(cls, root: Path = ROOT) -> "Snapshot":
        allowed = {f"cpu{cpu}" for cpu in os.sched_getaffinity(os.getpid())}
        lines = (line.split() for line in read_text(root / "proc/stat").splitlines())
        rows = [list(map(int, words[1:9])) for words in lines if len(words) > 8 and words[0] in allowed]
        busy, stolen = sum(sum(row[:3]) for row in rows) * TICK, sum(row[7] for row in rows) * TICK
        return cls(perf_counter(), read_tasks(root / "proc/self/task"), read_tasks(root / "proc"), busy, stolen)


def rivals(before: Snapshot, after: Snapshot, ours: Collection[int]) -> list[Rival]:
    """Busiest first. `ours` are the threads that do the run's work."""
    lasted = after.time - before.time

    def spent(old: dict[int, Task], new: dict[int, Task]) -> dict[int, float]:
        return {key: task.seconds - (old[key].seconds if key in old else 0) for key, task in new.items()}

    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    threads = {key: seconds for key, seconds in spent(before.threads, after.threads).items() if key not in ours}
    busy = sorted({names.get(key, after.threads[key].name) for key, seconds in threads.items() if seconds > TICK})
    found = [("thread", ", ".join(busy), sum(threads.values()))]
    processes = spent(before.processes, after.processes)
    for key, seconds in processes.items():
        if key != os.getpid():
            found.append(("process", f"{after.processes[key].name} (pid {key})", seconds))
    # Other containers' processes, those that have ended, and many that are each too small to name.
    least = max(_BUSY * lasted, _LEAST_TICKS * TICK)
    named = sum(seconds for key, seconds in processes.items() if seconds >= least or key == os.getpid())
    if (unseen := after.busy - before.busy - named) > 0.05 * named + least:
        found.append(("unseen", "other processes", unseen))
    found.append(("stolen", "other virtual machines", after.stolen - before.stolen))
    listed = [Rival(kind, name, seconds / lasted) for kind, name, seconds in found if name and seconds >= least]
    return sorted(listed, key=lambda rival: -rival.cores)


def load_warnings(runs: Sequence[Iterable[Rival]]) -> list[str]:
    """From each run's rivals."""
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
    totals: dict[str, float] = {}
    for rival in (rival for run in runs for rival in run):
        totals[rival.name] = totals.get(rival.name, 0) + rival.cores
    names = sorted(totals, key=lambda name: -totals[name])
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    most = max(sum(rival.cores for rival in run) for run in runs)
    when = f" in {sum(map(bool, runs))} of {len(runs)} runs" if len(runs) > 1 else ""
    return f"{listed} took up to {most:.1f} cores{when}"
