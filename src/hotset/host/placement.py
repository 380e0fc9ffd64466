"""How many threads the pool gets, and the CPU of each."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hotset.host.cgroups import cpu_quota
from hotset.host.errors import HotsetError
from hotset.host.sysfs import ROOT
from hotset.host.topology import Core, allowed_cpus, find_cores

AFFINITIES = ("auto", "all", "p-cores", "none")
MAX_WORKERS = 1023

# Fewer performance cores than this cannot saturate the memory bus, so efficiency cores help despite their longer tasks.
_ENOUGH_PERFORMANCE_CORES = 6


@dataclass(frozen=True)
class Placement:
    """A CPU for each thread; None leaves the thread to the scheduler."""

    host: int | None
    workers: tuple[int | None, ...]
    warnings: tuple[str, ...] = ()
    spare: tuple[int, ...] = ()  # unused cores, for a thread that finds its own taken by another process


def place_threads(
    workers: int | None = None, affinity: str = "auto", *, allowed: Collection[int] | None = None, root: Path = ROOT
) -> Placement:
    """Places the host thread and its workers: by default one thread a core, within the affinity mask and CPU quota."""
    if affinity not in AFFINITIES:
        raise HotsetError(f"--pool-affinity {affinity!r} is not a mode. Choose one of {', '.join(AFFINITIES)}.")
    if workers is not None and not 0 <= workers <= MAX_WORKERS:
        raise HotsetError(f"--pool-workers {workers} is out of range. Give 0 to {MAX_WORKERS}, or leave it out.")

    cores = find_cores(allowed_cpus() if allowed is None else allowed, root)
    fast = [core for core in cores if core.performance] or cores
    if affinity == "p-cores":
        cores = fast
    preferred = fast if affinity == "auto" and len(fast) >= _ENOUGH_PERFORMANCE_CORES else cores
    cpus = _in_order_of_use(cores)

    allowance = len(cpus)
    limit = f"--pool-affinity {affinity} and the affinity mask leave {len(cpus)}"
    quota = cpu_quota(root)
    if quota is not None and quota < allowance:
        allowance = max(int(quota), 1)
        limit = f"the CPU quota is {quota:g}"
    if workers is None:
        workers = min(len(preferred), allowance) - 1

    if workers >= allowance:
        warning = (
            f"--pool-workers {workers} and the host thread need {workers + 1} CPUs, but {limit}. "
            f"They run unpinned, and probably slower than with --pool-workers {allowance - 1}."
        )
        return Placement(None, (None,) * workers, (warning,))
    if affinity == "none":
        return Placement(None, (None,) * workers)
    return Placement(cpus[0], tuple(cpus[1 : workers + 1]), spare=tuple(cpus[workers + 1 : len(cores)]))


def _in_order_of_use(cores: list[Core]) -> list[int]:
    """Lists one CPU of every core, then the second hardware threads. The host's core is the last to be shared."""
    return [core.cpus[0] for core in cores] + [cpu for core in reversed(cores) for cpu in core.cpus[1:]]
