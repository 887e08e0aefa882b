"""A host's cores and memory nodes, read from sysfs and procfs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Core:
    package: int
    node: int
    cpus: tuple[int, ...]  # its hardware threads


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]  # sorted, so that a socket's nodes are neighbours
    node_memory: dict[int, int]  # bytes available on each node that has memory
    memory: int  # bytes available on the host


def read_topology(root: Path, fallback_cpus: Iterable[int]) -> Topology:
    """Read the host under `root`. Where a sandbox hides sysfs, each CPU is a core of node 0."""
    system = root / "sys/devices/system"
    online = parse_list(read(system / "cpu/online")) or frozenset(fallback_cpus)
    host = read_counters(root / "proc/meminfo")
    memory = 1024 * host.get("MemAvailable", host.get("MemFree", 0))

    node_of: dict[int, int] = {}
    node_memory = {}
    for folder in system.glob("node/node[0-9]*"):
        node = int(folder.name.removeprefix("node"))
        node_of |= dict.fromkeys(parse_list(read(folder / "cpulist")), node)
        counters = read_counters(folder / "meminfo")
        if counters.get("MemTotal"):
            free = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
            node_memory[node] = 1024 * sum(counters.get(name, 0) for name in free)
    if len(node_memory) < 2:  # The host's figure also counts memory that is not yet in a node.
        node_memory = {min(node_memory, default=0): memory}

    cores = set()
    for cpu in online:
        folder = system / f"cpu/cpu{cpu}/topology"
        siblings = parse_list(read(folder / "thread_siblings_list")) & online or {cpu}
        package = int(read(folder / "physical_package_id") or 0)
        cores.add(Core(package, node_of.get(cpu, 0), tuple(sorted(siblings))))
    return Topology(tuple(sorted(cores)), dict(sorted(node_memory.items())), memory)


def read(path: Path) -> str:
    """The text of a kernel file; empty if this kernel or sandbox does not offer it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """The `name value` lines of a meminfo, status or memory.stat file."""
    lines = re.findall(r"^(?:Node \d+ )?([\w()]+):?[ \t]+(\d+)", read(path), re.MULTILINE)
    return {name: int(value) for name, value in lines}


def parse_list(text: str) -> frozenset[int]:
    """The numbers in a kernel list such as `0-3,8`."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(n for first, last in runs for n in range(int(first), int(last or first) + 1))


def format_list(numbers: Iterable[int]) -> str:
    """The inverse of `parse_list`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
