"""The CPU quotas and memory limits that cgroups, v1 or v2, put on this process."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cpuinfer.mpi.host.topology import read, read_counters

_V1_UNLIMITED = 2**62  # v1 writes "no limit" as a number near 2**63


@dataclass(frozen=True)
class Limit:
    """One cgroup's quota in cores, or its free memory in bytes."""

    group: tuple[int, int]  # device and inode: equal for all the ranks that share this limit
    amount: float


def cpu_limits(root: Path) -> tuple[Limit, ...]:
    """The quota, in cores, of each group above this process that has one."""
    limits = []
    for folder in _groups(root, "cpu"):
        v1 = read(folder / "cpu.cfs_quota_us"), read(folder / "cpu.cfs_period_us")
        quota, period = read(folder / "cpu.max").split() or v1
        if quota.isdigit():
            limits.append(Limit(_identity(folder), int(quota) / int(period)))
    return tuple(limits)


def memory_limits(root: Path) -> tuple[Limit, ...]:
    """The bytes left in each group above this process that has a limit; file cache is free."""
    limits = []
    for folder in _groups(root, "memory"):
        texts = [read(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        limit = min((int(text) for text in texts if text.isdigit()), default=_V1_UNLIMITED)
        if limit >= _V1_UNLIMITED:
            continue
        used = int(read(folder / "memory.current") or read(folder / "memory.usage_in_bytes") or 0)
        stat = read_counters(folder / "memory.stat")
        cache = sum(
            stat.get(f"total_{n}", stat.get(n, 0)) for n in ("active_file", "inactive_file")
        )
        limits.append(Limit(_identity(folder), max(0, limit - max(0, used - cache))))
    return tuple(limits)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its visible ancestors."""
    paths: dict[str, PurePosixPath] = {}
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    # A controller is in a v1 hierarchy or in the v2 one, whose name is empty; never in both.
    v1 = controller in paths
    group = paths.get(controller if v1 else "")
    if group is None:
        return
    for line in read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
        if not ((kind == "cgroup" and controller in options) if v1 else kind == "cgroup2"):
            continue
        mounted, point = (_unescape(field) for field in mount.split()[3:5])
        # A container mounts only its own subtree, and may still see the host's path for it.
        inside = group.relative_to(mounted) if group.is_relative_to(mounted) else PurePosixPath()
        for path_inside in (inside, *inside.parents):
            yield root / point.lstrip("/") / path_inside


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino
