"""Assigns cores and memory to the ranks of a host, as a pure function of what they may use."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, groupby, islice
from typing import TypeVar

from cpuinfer.mpi.host.cgroups import Limit
from cpuinfer.mpi.host.topology import Core, Topology, format_list

T = TypeVar("T")

# Address space that is mapped and hardly touched: each thread's stack and malloc arena, and besides
# the kernels' threads, those that serve HTTP and the unused end of the weights' mapping.
_THREAD_ADDRESSES = 72 << 20
_OTHER_ADDRESSES = 1 << 30


@dataclass(frozen=True)
class Resources:
    """What the user, the launcher and the kernel let one rank use."""

    host: str
    cpus: frozenset[int]
    threads: int | None = None  # --threads or OMP_NUM_THREADS
    memory_nodes: frozenset[int] = frozenset()  # what its cpuset and policy allow; empty: all
    preferred_nodes: frozenset[int] = frozenset()  # named by a memory policy that the user set
    cpu_limits: tuple[Limit, ...] = ()
    memory_limits: tuple[Limit, ...] = ()
    address_space: int = sys.maxsize  # bytes that it may still map, touched or not


@dataclass(frozen=True)
class Placement:
    """The cores and memory that one rank gets."""

    cores: tuple[int, ...]  # a CPU for each thread; may repeat
    node: int | None  # the memory node, if the rank has just one
    host: str
    memory: int  # bytes that the rank may still use
    warnings: tuple[str, ...]
    cpus: tuple[int, ...] = ()  # the rank's whole share, with idle cores and sibling threads
    memory_nodes: tuple[int, ...] = ()
    # Whether each thread should stay on its CPU. With many cores left the kernel chooses better:
    # otherwise every process with few threads, or a small quota, would pick the same first cores.
    pinned: bool = True
    spare: tuple[int, ...] = ()  # the CPUs of the cores that pinned threads leave to the others


def place(topology: Topology, ranks: Sequence[Resources]) -> list[Placement]:
    """Place all the ranks of one host."""
    shares = _share_cores(topology, ranks)
    rank_nodes = [_memory_nodes(topology, *pair) for pair in zip(ranks, shares, strict=True)]
    cpu_users = Counter(cpu for share in shares for core in share for cpu in core.cpus)
    node_users = Counter(node for nodes in rank_nodes for node in nodes)
    quota_users = Counter(g for rank in ranks for g in {x.group for x in rank.cpu_limits})
    memory_users = Counter(g for rank in ranks for g in {x.group for x in rank.memory_limits})

    placements = []
    for rank, share, nodes in zip(ranks, shares, rank_nodes, strict=True):
        # Every core's first hardware thread comes before any core's second.
        levels = sorted((level, i) for i, c in enumerate(share) for level in range(len(c.cpus)))
        cpus = [share[i].cpus[level] for level, i in levels]
        quotas = [limit.amount / quota_users[limit.group] for limit in rank.cpu_limits]
        threads = rank.threads or max(1, int(min([len(share), *quotas])))
        untouched = threads * _THREAD_ADDRESSES + _OTHER_ADDRESSES
        memory = min(
            topology.memory // len(ranks),
            max(rank.address_space - untouched, rank.address_space // 2),
            sum(topology.node_memory[node] // node_users[node] for node in nodes),
            *(int(limit.amount) // memory_users[limit.group] for limit in rank.memory_limits),
        )
        shared = any(cpu_users[cpu] > 1 for cpu in cpus)
        usable = min([len(cpus), *quotas])
        pinned = len(share) - threads <= (max(1, len(share) // 16) if threads > 1 else 0)
        spare = [cpu for core in share[threads:] for cpu in core.cpus] if pinned else []
        placements.append(
            Placement(
                cores=tuple(islice(cycle(cpus), threads)),
                node=nodes[0] if len(nodes) == 1 else None,
                host=rank.host,
                memory=memory,
                warnings=_warnings(topology, ranks, share, threads, usable, shared),
                cpus=tuple(sorted(cpus)),
                memory_nodes=nodes,
                pinned=pinned,
                spare=tuple(sorted(spare)),
            )
        )
    return placements


def _share_cores(topology: Topology, ranks: Sequence[Resources]) -> list[list[Core]]:
    """Divide cores among the ranks that may use them; those with the least choice go first."""
    groups: dict[tuple[Core, ...], list[int]] = {}
    for index, rank in enumerate(ranks):
        cores = _within(topology.cores, rank.cpus)
        near = [core for core in cores if core.node in (rank.preferred_nodes or rank.memory_nodes)]
        # Nodes without memory are never among the allowed ones, which is no reason to shun them.
        restricted = rank.preferred_nodes or not rank.memory_nodes >= set(topology.node_memory)
        groups.setdefault(tuple(near if near and restricted else cores), []).append(index)

    shares: dict[int, list[Core]] = {}
    taken: set[int] = set()
    for offered, members in sorted(groups.items(), key=lambda group: len(group[0])):
        free = [core for core in offered if taken.isdisjoint(core.cpus)]
        divided = _divide(free if len(free) >= len(members) else offered, len(members))
        shares |= zip(members, divided, strict=True)
        taken.update(cpu for core in offered for cpu in core.cpus)
    return [shares[index] for index in range(len(ranks))]


def _within(cores: Sequence[Core], cpus: frozenset[int]) -> list[Core]:
    cut = [replace(core, cpus=tuple(cpu for cpu in core.cpus if cpu in cpus)) for core in cores]
    # A container's sysfs may number its CPUs differently from the scheduler.
    return [core for core in cut if core.cpus] or [Core(0, 0, (cpu,)) for cpu in sorted(cpus)]


def _divide(cores: Sequence[Core], count: int) -> list[list[Core]]:
    """Cut cores into shares that are either whole nodes or parts of one node."""
    nodes = [list(group) for _, group in groupby(cores, key=lambda core: core.node)]
    if count <= len(nodes):
        return [[core for node in run for core in node] for run in _runs(nodes, count)]
    node_ranks = [1] * len(nodes)
    for _ in range(count - len(nodes)):
        roomiest = max(range(len(nodes)), key=lambda i: len(nodes[i]) / (node_ranks[i] + 1))
        node_ranks[roomiest] += 1
    shares = []
    for node, ranks in zip(nodes, node_ranks, strict=True):
        if ranks <= len(node):
            shares += _runs(node, ranks)
        else:
            threads = [replace(core, cpus=(cpu,)) for core in node for cpu in core.cpus]
            shares += [[thread] for thread in islice(cycle(threads), ranks)]
    return shares


def _runs(items: Sequence[T], count: int) -> list[list[T]]:
    edges = [len(items) * i // count for i in range(count + 1)]
    return [list(items[edges[i] : edges[i + 1]]) for i in range(count)]


def _memory_nodes(topology: Topology, rank: Resources, share: list[Core]) -> tuple[int, ...]:
    present = set(topology.node_memory)
    allowed = present & rank.memory_nodes or present
    local = {core.node for core in share}
    return tuple(sorted(allowed & rank.preferred_nodes or allowed & local or allowed))


def _warnings(
    topology: Topology,
    ranks: Sequence[Resources],
    share: list[Core],
    threads: int,
    usable: float,
    shared: bool,
) -> tuple[str, ...]:
    """Warn, in at most one line, of what costs this rank the most speed."""
    if shared:
        return (f"ranks on {ranks[0].host} share CPUs; fewer ranks would be faster",)
    if threads > max(1, usable):
        return (f"{threads} threads have only {usable:g} CPUs to run on; fewer would be faster",)
    spanned = {core.node for core in share[:threads]}
    if len(spanned) > 1:
        offered = frozenset().union(*(rank.cpus for rank in ranks))
        count = len({core.node for core in _within(topology.cores, offered)})
        return (
            f"one rank spans NUMA nodes {format_list(spanned)}; a rank for each node reads local "
            f"memory only: mpirun -n {count} cpuinfer ..., or --tensor-parallel-size {count}",
        )
    return ()
