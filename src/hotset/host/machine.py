"""What this machine is, in the words that a report or a saved result uses."""

import platform

from hotset.host.cgroups import cpu_quota
from hotset.host.memory import total_memory
from hotset.host.sysfs import ROOT, read_text
from hotset.host.topology import allowed_cpus, find_cores


def installed_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("hotset")
    except PackageNotFoundError:
        return "(not installed)"


def describe_host() -> dict[str, str]:
    """Describes what stays the same from day to day. The cores are those that the process may use."""
    info = (line.partition(":") for line in read_text(ROOT / "proc/cpuinfo").splitlines())
    name = next((value.strip() for key, _, value in info if key.strip() == "model name"), platform.machine())
    cores = find_cores(allowed_cpus())
    layout = f"{len(cores)} with {sum(len(core.cpus) for core in cores)} threads"
    if efficient := sum(not core.performance for core in cores):
        layout += f", {efficient} of them efficiency cores"
    if (quota := cpu_quota()) is not None:
        layout += f", under a quota of {quota:g}"
    return {"processor": name, "cores": layout, "RAM": f"{total_memory() / 2**30:.0f} GiB"}
