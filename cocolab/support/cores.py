"""How many cores this process can use."""

import math
import os
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may run on, within a container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, quota_in_cores())))


def quota_in_cores(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """The tightest CPU quota of Linux's control groups, version 1 or 2; infinite if none."""
    own = Path(next((line[4:] for line in _words(membership) if line.startswith("0::/")), ""))
    limits = [_words(root / group / "cpu.max") for group in (own, *own.parents)]
    limits.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    stated = [limit for limit in limits if len(limit) == 2 and limit[0].isdigit()]
    return min((int(quota) / int(period) for quota, period in stated), default=math.inf)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
