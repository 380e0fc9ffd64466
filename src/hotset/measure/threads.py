"""Where the pool's threads really ran, by sampling, and what is wrong with it."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from hotset.host.topology import Core
from hotset.measure.tasks import running_cpu

Sample = Mapping[str, int]  # the CPU of each thread that was running, by its name

_INTERVAL = 0.01  # seconds
_OFTEN = 0.2  # of the samples


def cpus_are_reported() -> bool:
    """Says whether the system tells which CPU a thread is on. Some sandboxes say CPU 0 of every thread.

    This thread moves to the last CPU for a moment to find out.
    """
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {max(allowed)})
        reported = running_cpu(threading.get_native_id())
        os.sched_setaffinity(0, allowed)
    except OSError:
        return False
    return reported == max(allowed)


def sample_during(work: Callable[[], object], threads: Mapping[int, str]) -> list[Sample]:
    """Does `work` on another thread, and meanwhile samples where `threads` (names by id) run."""
    samples: list[Sample] = []
    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(work)
        while not wait([result], _INTERVAL).done:
            cpus = {name: running_cpu(thread_id) for thread_id, name in threads.items()}
            samples.append({name: cpu for name, cpu in cpus.items() if cpu is not None})
        result.result()
    return samples


def cpu_shares(samples: Sequence[Sample], names: Iterable[str]) -> dict[str, dict[int, float]]:
    """Returns, for each thread, the share of the samples that found it running on each CPU, largest first."""
    counts = {name: Counter(sample[name] for sample in samples if name in sample) for name in names}
    return {name: {cpu: count / len(samples) for cpu, count in cpus.most_common()} for name, cpus in counts.items()}


def placement_warnings(samples: Sequence[Sample], cores: Sequence[Core]) -> list[str]:
    core_of = {cpu: core for core in cores for cpu in core.cpus}
    beside_host = Counter[str]()
    efficient = Counter[str]()
    shared = 0
    for sample in samples:
        placed = {name: core_of[cpu] for name, cpu in sample.items() if cpu in core_of}
        efficient.update(name for name, core in placed.items() if not core.performance)
        neighbours = [name for name, core in placed.items() if name != "host" and core == placed.get("host")]
        beside_host.update(neighbours)
        shared += bool(neighbours)
    warnings = []
    if shared > _OFTEN * len(samples):
        warnings.append(
            f"The host thread shared a core with {beside_host.most_common(1)[0][0]} in {shared / len(samples):.0%} of "
            f"the samples, and every step waits for the host. Use --pool-affinity auto with --pool-workers "
            f"{len(cores) - 1} or fewer."
        )
    slow = [name for name, count in efficient.items() if count > _OFTEN * len(samples)]
    if slow and any(core.performance for core in cores):
        warnings.append(
            f"The pool uses efficiency cores ({', '.join(slow)}), whose tasks end last. Try --pool-affinity p-cores, "
            "or let `hotset calibrate` decide."
        )
    return warnings
