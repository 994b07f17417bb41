"""Counts the cores that this process may really use, which in a container are fewer than the machine's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the least of the process's CPU affinity and the CPU quotas of its cgroups, rounded up."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min([allowed, *map(_read_quota, _find_cgroups(root))]))


def _find_cgroups(root: Path) -> Iterator[Path]:
    """Yield the folders of the process's CPU cgroup and of its ancestors, whose quotas all apply.

    A container may see its own cgroup at the top of the mount, and none of the folders that its path names.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text("utf-8", "surrogateescape").splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # version 2 names no controller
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
