"""`cpuinfer info`: the machine as each rank sees it, and where each rank would run."""

import argparse
import os
from dataclasses import fields
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

from cpuinfer.cli.flags import add_settings, read_settings
from cpuinfer.cli.running import add_rank_flags
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.mpi import library
from cpuinfer.mpi.host.cgroups import cpu_limits, memory_limits
from cpuinfer.mpi.host.topology import format_list, read_topology
from cpuinfer.mpi.world import Placement, World


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, EngineConfig, skip={f.name for f in fields(EngineConfig)} - {"threads"})
    add_rank_flags(parser)


def run(arguments: argparse.Namespace, world: World) -> int:
    placement = world.place(read_settings(arguments, EngineConfig).threads)
    ranks = world.share((placement, _host_lines()))
    if world.size > 1:
        world.shared_memory()
    if world.rank == 0:
        launcher = world.launcher.name if world.launcher else "none"
        lines = [f"cpuinfer {version('cpuinfer')}", f"MPI library: {_library(world)}"]
        lines.append(f"Launcher: {launcher}")
        for host in dict.fromkeys(p.host for p, _ in ranks):
            here = [rank for rank, (p, _) in enumerate(ranks) if p.host == host]
            lines += [f"Host {host}", *(f"  {line}" for line in ranks[here[0]][1])]
            lines += [f"  Rank {rank}: {_describe(ranks[rank][0])}" for rank in here]
        if world.size > 1:
            lines.append(world.transport)
        lines += dict.fromkeys(f"Warning: {text}" for p, _ in ranks for text in p.warnings)
        print("\n".join(lines))
    return 0


def _library(world: World) -> str:
    try:
        return library.describe(library.load(world.launcher))
    except CpuinferError as error:
        return f"none ({error})"


def _host_lines() -> list[str]:
    from cpuinfer.kernels.simd.target import cpu_name, instruction_set
    from cpuinfer.model.checks.autotune import describe

    try:
        lines = [f"Instruction set: {instruction_set()} ({cpu_name()})"]
    except CpuinferError as error:
        lines = [f"Instruction set: none ({error})"]
    else:
        lines.append(f"Products: {', '.join(describe())}")
    root = Path("/")
    topology = read_topology(root, os.sched_getaffinity(0))
    for (package, node), group in groupby(topology.cores, lambda core: (core.package, core.node)):
        cores = list(group)
        cpus = format_list(cpu for core in cores for cpu in core.cpus)
        memory = _size(topology.node_memory.get(node, 0))
        where = f"socket {package}, cores {len(cores)}, CPUs {cpus}"
        lines.append(f"Node {node}: {where}, {memory} free")
    for node in sorted(topology.node_memory.keys() - {core.node for core in topology.cores}):
        lines.append(f"Node {node}: memory only, {_size(topology.node_memory[node])} free")
    if quotas := cpu_limits(root):
        lines.append(f"cgroup CPU quota: {min(limit.amount for limit in quotas):g}")
    if limits := memory_limits(root):
        lines.append(f"cgroup memory left: {_size(min(limit.amount for limit in limits))}")
    return lines


def _describe(placement: Placement) -> str:
    cpus = format_list(placement.cores if placement.pinned else placement.cpus)
    spare = f" ({format_list(placement.spare)} for the rest)" if placement.spare else ""
    return (
        f"threads {len(placement.cores)}, {'pinned to' if placement.pinned else 'free on'} "
        f"CPUs {cpus}{spare}, node {format_list(placement.memory_nodes)}, "
        f"up to {_size(placement.memory)}"
    )


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"
