"""The cores and the memory that this process may really use, which in a container are less than the machine's."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the least of the process's CPU affinity and the CPU quotas of its cgroups, rounded up."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min([allowed, *map(_read_quota, _find_cgroups(root, "cpu"))]))


@cache
def usable_memory(root: Path = Path("/")) -> int:
    """Return the least of the machine's memory and the memory limits of the process's cgroups, in bytes."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min([installed, *map(_read_memory_limit, _find_cgroups(root, "memory"))]))


def _find_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of the process's cgroup for a controller and of its ancestors, whose limits all apply.

    A container may see its own cgroup at the top of the mount, and none of the folders that its path names.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text("utf-8", "surrogateescape").splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names no controller
            own = PurePosixPath(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / path for path in (own, *own.parents))


def _read_quota(cgroup: Path) -> float:
    """Return a cgroup's own quota in whole cores, which is infinite if it has none."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (word for file in files for word in (cgroup / file).read_text().split())
        except OSError:
            continue
        return math.ceil(int(quota) / int(period)) if quota.isdecimal() else math.inf
    return math.inf


def _read_memory_limit(cgroup: Path) -> float:
    """Return a cgroup's own limit in bytes, which is infinite if it has none."""
    for file in ("memory.max", "memory.limit_in_bytes"):
        try:
            limit = (cgroup / file).read_text().strip()
        except OSError:
            continue
        return int(limit) if limit.isdecimal() else math.inf
    return math.inf
