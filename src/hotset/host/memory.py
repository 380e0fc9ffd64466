"""How much RAM this process can still take, and how a size is written."""

import os
from pathlib import Path

from hotset.host.cgroups import memory_headroom
from hotset.host.sysfs import ROOT


def total_memory() -> int:
    """Returns the bytes of RAM in the machine."""
    import psutil

    try:
        return int(psutil.virtual_memory().total)
    except OSError:  # a sandbox may hide /proc
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory(root: Path = ROOT) -> int:
    """Returns the bytes that can be had without swapping or passing a control group's limit.

    Cached files count as free. The control groups are looked for under `root`.
    """
    import psutil

    try:
        available = int(psutil.virtual_memory().available)
    except OSError:
        available = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    headroom = memory_headroom(root)
    return available if headroom is None else min(available, headroom)


def format_size(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"
