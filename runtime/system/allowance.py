"""The memory and the cores that this process may use, within the limits of its control groups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of each group that holds this process, and whether it is of version 1."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from ((mount / part, bool(controllers)) for part in (group, *group.parents))


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def usable_cores(root: Path = Path("/")) -> int:
    """By the process's affinity and its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder, is_old in _control_groups(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_old else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # not mounted here, or the quota is "max"
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def available_bytes(root: Path = Path("/")) -> int:
    """Free memory and swap."""
    try:
        machine = _table(root / "proc/meminfo")
        free = (machine["MemAvailable:"] + machine.get("SwapFree:", 0)) * 1024
    except (OSError, KeyError, ValueError):  # not Linux
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder, is_old in _control_groups(root, "memory"):
        names = ("limit_in_bytes", "usage_in_bytes") if is_old else ("max", "current")
        try:
            limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
        except (OSError, ValueError):  # not mounted here, or the limit is "max"
            continue
        with contextlib.suppress(OSError, ValueError):
            # Cached files count as used, and the kernel drops them on demand.
            stats, prefix = _table(folder / "memory.stat"), "total_" if is_old else ""
            used -= stats.get(f"{prefix}inactive_file", 0) + stats.get(f"{prefix}active_file", 0)
        free = min(free, limit - used)
    return max(free, 0)
