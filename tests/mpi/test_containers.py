"""The server in a mount namespace that looks like a container on a host with two nodes."""

import os
import re
import sys
from pathlib import Path

import pytest

from cpuinfer.mpi.launcher import launcher_command
from tests.support import without_numa
from tests.support.jobs import in_namespace, run
from tests.support.machines import write
from tests.support.serving import serve_command, serving

CPUS = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


def container(folder, *, cores, memory):
    """Its cgroup files are stand-ins, in both versions' names: the kernel enforces no limit."""
    limits = {
        "cpu.max": f"{cores * 100_000} 100000",
        "memory.max": memory,
        "memory.limit_in_bytes": memory,
    }
    write(folder / "cgroup", limits)
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    script = ["mount -t tmpfs -o size=64m shm /dev/shm"]
    script += [f"mount --bind {folder}/cgroup {m[1]}" for m in mounts if m[2].startswith("cgroup")]
    if len(script) == 1:
        pytest.skip("no cgroups are mounted")
    for node, cpus in enumerate((CPUS, [])):
        meminfo = f"Node {node} MemTotal: {2**23} kB\nNode {node} MemFree: {2**23} kB"
        files = {"cpulist": ",".join(map(str, cpus)), "meminfo": meminfo}
        write(folder / f"node/node{node}", files)
    script.append(f"mount --bind {folder}/node /sys/devices/system/node")
    return [*in_namespace("mount", "\n".join(script)), sys.executable, without_numa.__file__]


def test_two_ranks_serve_with_small_shm_and_no_numa_calls(tiny_model, tmp_path):
    inside = container(tmp_path, cores=2, memory=2**30)
    with serving(tiny_model, ranks=2, command=lambda words: inside + words) as server:
        request = {"prompt": "a" * 600, "max_tokens": 4, "ignore_eos": True}
        assert (
            server.http.post("/v1/completions", json=request).json()["usage"]["total_tokens"] > 600
        )
        log = server.log()
    assert "Ranks gather through shared memory" in log
    [warning] = re.findall("(?:Note|Warning): .*", log)
    assert "cannot set a NUMA policy (Operation not permitted)" in warning
    assert re.findall(r"(\d+) threads? on", log) == ["1", "1"]
    # Each rank has one KV head of 32 fp16 keys and values in each of 2 layers.
    pool_bytes = 2 * int(re.search(r"KV pool (\d+) tokens", log)[1]) * 2 * 2 * 32 * 2
    assert 2**26 < pool_bytes < 2**30


def test_http_and_the_watchdog_move_to_the_core_that_the_kernels_leave(tiny_model):
    program = f"""
import runpy
from dataclasses import replace
from cpuinfer.mpi.host import confinement
place = confinement.place
confinement.place = lambda *given: [replace(place(*given)[0], spare=({CPUS[-1]},))]
runpy.run_module("cpuinfer", run_name="__main__")
"""
    patched = [sys.executable, "-c", program]
    with serving(tiny_model, "--threads", 1, command=lambda words: patched + words[3:]) as server:
        assert server.http.get("/health").status_code == 200
        pid = server.process.pid
        masks = [os.sched_getaffinity(int(thread)) for thread in os.listdir(f"/proc/{pid}/task")]
        assert os.sched_getaffinity(pid) == set(CPUS)
    assert masks.count({CPUS[-1]}) >= 2


def test_too_small_a_memory_limit_is_refused_with_the_bytes_needed(tiny_model, tmp_path):
    inside = container(tmp_path, cores=2, memory=2**20)
    status, log = run([*inside, *launcher_command(2), *serve_command(tiny_model)])
    assert status == 1
    assert re.fullmatch(r".*Not enough memory: [\d,]+ bytes are needed .*\n", log), log


def test_info_shows_that_threads_follow_the_quota(tmp_path):
    status, log = run(
        [*container(tmp_path, cores=1, memory=2**31), sys.executable, "-m", "cpuinfer", "info"]
    )
    assert status == 0
    assert re.search(r"MPI library: \w+.*\nLauncher: none\n", log)
    assert re.search("Instruction set: (avx512|avx2|neon)", log)
    assert "Node 1: memory only, 8.0 GiB free" in log
    assert "cgroup CPU quota: 1\n" in log
    assert re.search(r"Rank 0: threads 1, free on CPUs \S+, node 0, up to 2.0 GiB", log)
