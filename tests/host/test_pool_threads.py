"""The pool's threads, as the operating system sees them. Jobs are tested in tests/native."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from hotset._native import Pool
from hotset.host.placement import place_threads

ALLOWED = os.sched_getaffinity(0)


def workers():
    """The ids of this process's pool workers."""
    return {int(task.name) for task in Path("/proc/self/task").iterdir() if name_of(task).startswith("hotset-pool-")}


def name_of(task):
    try:
        return (task / "comm").read_text()
    except OSError:  # it has just ended
        return ""


def test_workers_are_named_pinned_and_deaf_to_signals():
    others = workers()
    with closing(Pool(None, [max(ALLOWED)])) as pool:
        (worker,) = workers() - others
        assert pool.threads == 2
        assert os.sched_getaffinity(worker) == {max(ALLOWED)}
        blocked = int(Path(f"/proc/self/task/{worker}/status").read_text().split("SigBlk:")[1].split()[0], 16)
        assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM))
        assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_only_the_host_is_pinned_and_nothing_inherits_its_cpu():
    placement = place_threads()

    def host():
        with closing(Pool(min(ALLOWED), [])) as pool:
            pool.pin_host()
            assert os.sched_getaffinity(0) == {min(ALLOWED)}
            assert os.sched_getaffinity(threading.main_thread().native_id) == ALLOWED
            assert place_threads() == placement
            others = workers()
            with closing(Pool(None, [None])):
                (worker,) = workers() - others
                assert os.sched_getaffinity(worker) == ALLOWED
        assert os.sched_getaffinity(0) == ALLOWED

    with ThreadPoolExecutor(1) as executor:
        executor.submit(host).result()


def test_a_cpu_that_is_not_there_leaves_its_worker_unpinned():
    others = workers()
    with closing(Pool(None, [100_000])):
        (worker,) = workers() - others
        assert os.sched_getaffinity(worker) == ALLOWED
