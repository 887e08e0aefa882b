"""What the machine is, and whether it is quiet."""

import os
import platform
import re
import time
from pathlib import Path

BUSY_CORES = 0.3
_WINDOW_SECONDS = 0.15


def cpu_name() -> str:
    match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def multiplies_bf16() -> bool:
    features = Path("/proc/cpuinfo").read_text().split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(features)


def physical_cores() -> int:
    folder = Path("/sys/devices/system/cpu")
    paths = [folder / f"cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)]
    return len({path.read_text() if path.exists() else path for path in paths})


def settle(attempts: int = 4) -> float:
    """Wait briefly for the last worker's threads to stop spinning. Returns the cores still busy."""
    for _ in range(attempts):
        before = _busy_ticks()
        time.sleep(_WINDOW_SECONDS)
        busy = (_busy_ticks() - before) / os.sysconf("SC_CLK_TCK") / _WINDOW_SECONDS
        if busy < BUSY_CORES:
            break
    return round(busy, 2)


def _busy_ticks() -> int:
    ours = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    return sum(int(ticks) for row in rows if row[0] in ours for ticks in row[1:4])
