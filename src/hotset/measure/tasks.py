"""The CPU time of threads and processes. A sandbox may hide any of them, and any may end while it is read."""

import os
from contextlib import suppress
from dataclasses import dataclass

TICK = 1 / os.sysconf("SC_CLK_TCK")  # the resolution of CPU time, in seconds


@dataclass(frozen=True)
class Task:
    """A thread or a process."""

    name: str
    seconds: float  # of CPU time so far


def all_threads() -> dict[int, Task]:
    """Returns this process's threads, by id."""
    import psutil

    tasks = {}
    with suppress(psutil.Error, OSError):
        for thread in psutil.Process().threads():
            with suppress(psutil.Error, OSError):
                name = psutil.Process(thread.id).name()  # Linux answers for a thread's id as for a process's
                tasks[thread.id] = Task(_printable(name), thread.user_time + thread.system_time)
    return tasks


def all_processes() -> dict[int, Task]:
    """Returns the machine's processes, by id."""
    import psutil

    tasks = {}
    with suppress(OSError):
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError), process.oneshot():
                times = process.cpu_times()
                tasks[process.pid] = Task(_printable(process.name()), times.user + times.system)
    return tasks


def running_cpu(thread_id: int) -> int | None:
    """Returns the CPU that a thread is running on or waiting for, or None if it is asleep or gone."""
    import psutil

    with suppress(psutil.Error, OSError):
        thread = psutil.Process(thread_id)
        with thread.oneshot():
            if thread.status() == psutil.STATUS_RUNNING:
                return int(thread.cpu_num())
    return None


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name)
