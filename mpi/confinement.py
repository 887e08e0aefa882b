"""Reads what this process may use, and holds it to its placement."""

import ctypes
import os
import platform
import re
import socket
from contextlib import suppress
from pathlib import Path

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.cgroups import cpu_limits, memory_limits
from cpuinfer.mpi.placement import Allowance, Placement
from cpuinfer.mpi.topology import parse_list, read

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # glibc has no wrapper
_MPOL_PREFERRED, _MPOL_INTERLEAVE = 1, 3


def read_allowance(root: Path, cpus: frozenset[int], threads: int | None) -> Allowance:
    """What the process under `root`/proc/self may use, given its affinity and --threads."""
    status = re.search(r"^Mems_allowed_list:(.*)", read(root / "proc/self/status"), re.MULTILINE)
    return Allowance(
        host=socket.gethostname(),
        cpus=cpus,
        threads=threads or _omp_threads(),
        memory_nodes=parse_list(status[1] if status else ""),
        preferred_nodes=_policy_nodes(root),
        cpu_limits=cpu_limits(root),
        memory_limits=memory_limits(root),
    )


def machine_id(root: Path) -> str:
    """Equal for processes that share a kernel, and so its CPUs, whatever their host names."""
    return read(root / "proc/sys/kernel/random/boot_id") or socket.gethostname()


def confine_threads(placement: Placement) -> None:
    """Move every thread of the process; the system call moves only the one that it names."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # The thread has ended, or a sandbox forbids it.
            os.sched_setaffinity(int(thread), placement.cpus)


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
