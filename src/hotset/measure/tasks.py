"""Threads and processes as /proc shows them. A sandbox may hide any of it."""

import os
from dataclasses import dataclass
from pathlib import Path

from hotset.host.sysfs import ROOT, read_text

TICK = 1 / os.sysconf("SC_CLK_TCK")  # seconds


@dataclass(frozen=True)
class Task:
    name: str
    running: bool  # or waiting for a core
    seconds: float  # of CPU time so far
    cpu: int  # where it last ran


def read_task(folder: Path) -> Task | None:
    start, _, rest = read_text(folder / "stat").rpartition(")")  # a name may hold anything
    fields = rest.split()
    if len(fields) < 37:
        return None
    name = "".join(letter if letter.isprintable() else "?" for letter in start.partition("(")[2])
    return Task(name, fields[0] == "R", (int(fields[11]) + int(fields[12])) * TICK, int(fields[36]))


def read_tasks(folder: Path) -> dict[int, Task]:
    """By id: the processes under /proc, or the threads under a process's task folder."""
    try:
        numbered = [each for each in folder.iterdir() if each.name.isdecimal()]
    except OSError:
        return {}
    return {int(each.name): task for each in numbered if (task := read_task(each))}


def all_threads() -> dict[int, Task]:
    return read_tasks(ROOT / "proc/self/task")
