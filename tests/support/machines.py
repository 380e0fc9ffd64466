"""Made-up /sys and /proc trees."""

CPU = "sys/devices/system/cpu/cpu"


def write_tree(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


def cores(*siblings):
    """One core for each tuple of CPUs."""
    return {f"{CPU}{cpu}/topology/thread_siblings_list": ",".join(map(str, core)) for core in siblings for cpu in core}


def ratings(name, values):
    return {f"{CPU}{cpu}/{name}": value for cpu, value in enumerate(values)}


def intel_hybrid(performance, efficient):
    """Performance cores with two threads each, numbered side by side, and then the efficiency cores."""
    first, end = 2 * performance, 2 * performance + efficient
    files = cores(*((cpu, cpu + 1) for cpu in range(0, first, 2)), *((cpu,) for cpu in range(first, end)))
    return files | {"sys/devices/cpu_core/cpus": f"0-{first - 1}", "sys/devices/cpu_atom/cpus": f"{first}-{end - 1}"}


def cgroup2(path, files, top="/"):
    """The process is in the group `path`; the group `top` is the one that is mounted."""
    return {
        "proc/self/cgroup": f"0::{path}",
        "proc/self/mountinfo": f"30 24 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate",
    } | {f"sys/fs/cgroup/{name}": content for name, content in files.items()}


def cgroup1(path, files, top="/"):
    controllers = ["cpuset", "cpu,cpuacct", "memory"]
    mounts = [f"31 24 0:27 {top} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}" for name in controllers]
    return {
        "proc/self/cgroup": f"3:cpuset:/elsewhere\n2:cpu,cpuacct:{path}\n1:memory:{path}\n0::/",
        "proc/self/mountinfo": "\n".join(["24 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts]),
    } | {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
