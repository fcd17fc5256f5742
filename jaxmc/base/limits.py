"""The cores and the memory that this process may use: the machine's, or a container's or a job's."""

import functools
import math
import os
from pathlib import Path

import psutil

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def num_cores() -> int:
    """The cores in this process's CPU affinity, or fewer under a quota of CPU time."""
    old = zip(_limits("cpu", "cpu.cfs_quota_us"), _limits("cpu", "cpu.cfs_period_us"), strict=True)
    shares = [*_limits("", "cpu.max"), *(quota + period for quota, period in old)]
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota / period) for quota, period in shares if quota > 0)])


def memory_bytes() -> int:
    """The machine's memory, or less under a limit on it or on the address space."""
    files = ("", "memory.max"), ("", "memory.high"), ("memory", "memory.limit_in_bytes")
    limits = [psutil.virtual_memory().total, *(each[0] for file in files for each in _limits(*file))]
    process = psutil.Process()
    if hasattr(process, "rlimit"):
        for kind, used in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(max(limit - getattr(process.memory_info(), used), 0))
    return min(limits)


@functools.cache
def _limits(controller: str, name: str) -> list[list[int]]:
    """The numbers in a file of this process's control group, and of each group above it that sets them.

    Version 2 of control groups has one tree, with an empty name. Version 1 has one for each controller.
    """
    lines = MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []
    entries = (line.split(":", 2) for line in lines)
    groups = [Path(group.lstrip("/")) for _, names, group in entries if controller in names.split(",")]
    paths = (CGROUPS / controller / each / name for group in groups for each in (group, *group.parents))
    found = [path.read_text().split() for path in paths if path.exists()]
    return [list(map(int, words)) for words in found if words[0] != "max"]
