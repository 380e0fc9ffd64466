"""The limits that control groups put on this process, in either version. A limit anywhere above the process binds."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from hotset.host.sysfs import ROOT, read_fields, read_number, read_text


def cpu_quota(root: Path = ROOT) -> float | None:
    """Returns how many CPUs' worth of time the process may use, if that is limited."""
    quotas = []
    for group in _groups("cpu", root):
        quota, _, period = read_text(group / "cpu.max").partition(" ")
        if not quota:
            quota = read_text(group / "cpu.cfs_quota_us")
            period = read_text(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal() and int(period):
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_headroom(root: Path = ROOT) -> int | None:
    """Returns the bytes left under the tightest memory limit, if there is one. Cached files count as free."""
    headrooms = []
    for group in _groups("memory", root):
        stat = read_fields(group / "memory.stat")
        cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        charged = read_number(group / "memory.current") or read_number(group / "memory.usage_in_bytes") or 0
        limits = (read_number(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        headrooms += [max(limit - max(charged - cached, 0), 0) for limit in limits if limit is not None]
    return min(headrooms, default=None)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Yields the folders of the process's group and of every visible group above it."""
    paths = {}  # by controller; version 2 has the empty name
    for line in read_text(root / "proc/self/cgroup").splitlines():
        match line.split(":", 2):
            case [_, names, path]:
                paths.update(dict.fromkeys(names.split(","), PurePosixPath(path)))

    for line in read_text(root / "proc/self/mountinfo").splitlines():
        match line.split():
            case [_, _, _, top, mount, *_, "-", "cgroup2", _, _]:
                own = paths.get("")
            case [_, _, _, top, mount, *_, "-", "cgroup", _, options] if controller in options.split(","):
                own = paths.get(controller)
            case _:
                continue
        # A container mounts its own group as the top, and may still be told its path on the host.
        below = own.relative_to(top) if own and own.is_relative_to(top) else PurePosixPath()
        yield from (root / mount.lstrip("/") / group for group in (below, *below.parents))
