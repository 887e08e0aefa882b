"""Reads what this process may use, and holds it to its placement."""

import ctypes
import os
import platform
import re
import socket
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.host.cgroups import cpu_limits, memory_limits
from cpuinfer.mpi.host.placement import Placement, Resources, place
from cpuinfer.mpi.host.topology import parse_list, read, read_counters, read_topology
from cpuinfer.mpi.launcher import Launcher, binds_to_one_core, usable_cpus

_ROOT = Path("/")
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # glibc has no wrapper
_MPOL_PREFERRED, _MPOL_INTERLEAVE = 1, 3


class Confinement:
    """Sets this process's CPU affinity and memory policy.

    A lone rank keeps its affinity, and a process that is not our own is not changed at all.
    """

    def __init__(self, launcher: Launcher | None, *, own_process: bool) -> None:
        self.machine = read(_ROOT / "proc/sys/kernel/random/boot_id") or socket.gethostname()
        self._launcher = launcher
        self._own_process = own_process
        # Read once, because what `apply` does to this process is not the user's choice.
        self._cpus = usable_cpus(launcher)
        self._policy = _policy_nodes(_ROOT)
        self._stranded = binds_to_one_core(launcher) and not (launcher and launcher.one_host)

    def resources(self, threads: int | None) -> Resources:
        return replace(read_resources(_ROOT, self._cpus, threads), preferred_nodes=self._policy)

    def apply(self, ranks: Sequence[Resources], index: int) -> Placement:
        """Place the ranks that share this kernel, of which this process is number `index`."""
        topology = read_topology(_ROOT, self._cpus)
        placement = place(topology, ranks)[index]
        warnings = placement.warnings
        if self._stranded and len(topology.cores) > len(ranks):
            warnings = ("Open MPI has bound a rank to one core; give mpirun --bind-to none",)
        if self._launcher:
            _confine_threads(placement.cpus if len(ranks) > 1 else self._cpus)
        if self._own_process and len(topology.node_memory) > 1 and not self._policy:
            denied = prefer_memory(placement.memory_nodes)
            warnings = warnings or denied
        return replace(placement, warnings=warnings)


def read_resources(root: Path, cpus: frozenset[int], threads: int | None) -> Resources:
    """Read what the process at `root`/proc/self may use, given its affinity and --threads."""
    status = re.search(r"^Mems_allowed_list:(.*)", read(root / "proc/self/status"), re.MULTILINE)
    return Resources(
        host=socket.gethostname(),
        cpus=cpus,
        threads=threads or _omp_threads(),
        memory_nodes=parse_list(status[1] if status else ""),
        preferred_nodes=_policy_nodes(root),
        cpu_limits=cpu_limits(root),
        memory_limits=memory_limits(root),
        address_space=_address_space(root),
    )


def untouched_pages_count() -> bool:
    """Whether a limit on this process counts pages that are mapped but never touched."""
    return _address_space(_ROOT) < sys.maxsize


def _address_space(root: Path) -> int:
    """The bytes of address space that `ulimit -v`, `ulimit -d` and strict overcommit leave."""
    limits = read(root / "proc/self/limits")
    used = read_counters(root / "proc/self/status")
    left = [sys.maxsize]
    for name, counter in (("address space", "VmSize"), ("data size", "VmData")):
        if limit := re.search(rf"^Max {name} +(\d+)", limits, re.MULTILINE):
            left.append(int(limit[1]) - 1024 * used.get(counter, 0))
    if read(root / "proc/sys/vm/overcommit_memory") == "2":
        host = read_counters(root / "proc/meminfo")
        left.append(1024 * (host["CommitLimit"] - host["Committed_AS"]))
    return min(left)


def _confine_threads(cpus: Collection[int]) -> None:
    """Move every thread of the process; the system call moves only the one that it names."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # The thread has ended, or a sandbox forbids it.
            os.sched_setaffinity(int(thread), cpus)


def prefer_memory(nodes: tuple[int, ...]) -> tuple[str, ...]:
    """Allocate on `nodes` in this thread and those it starts. Returns a warning if denied."""
    words = max(nodes) // 64 + 1
    bits = sum(1 << node for node in nodes)
    mask = (ctypes.c_uint64 * words)(*(bits >> 64 * i for i in range(words)))
    mode = _MPOL_PREFERRED if len(nodes) == 1 else _MPOL_INTERLEAVE
    call = ctypes.CDLL(None, use_errno=True).syscall
    number = _SET_MEMPOLICY[platform.machine()]
    if call(ctypes.c_long(number), ctypes.c_long(mode), mask, ctypes.c_long(64 * words + 1)) == 0:
        return ()
    return (
        f"cannot set a NUMA policy ({os.strerror(ctypes.get_errno())}), so memory goes to the "
        "node that first touches it; in a container, add the capability SYS_NICE",
    )


def _omp_threads() -> int | None:
    text = os.environ.get("OMP_NUM_THREADS", "").strip()
    if not text:
        return None
    first = text.split(",")[0].strip()  # OpenMP allows a list, outermost level first.
    if not first.isdecimal() or int(first) < 1:
        raise CpuinferError(f"OMP_NUM_THREADS must be a number of at least 1, not {text!r}")
    return int(first)


def _policy_nodes(root: Path) -> frozenset[int]:
    """The nodes of a policy such as `numactl -m`. This file works where get_mempolicy is denied."""
    try:
        with (root / "proc/self/numa_maps").open(errors="replace") as maps:
            policy = re.match(r"\w+ [a-z ()=|]+:([\d,-]+)", maps.readline())
    except OSError:
        return frozenset()
    return parse_list(policy[1] if policy else "")
