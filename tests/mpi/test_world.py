import json
import os
import re
import subprocess
import sys
import zlib

import numpy as np
import pytest

from cpuinfer.mpi.launcher import launcher_command
from tests.support.jobs import OVER_TCP, PROGRAM, mpirun, run, two_hosts

CHECKSUMS = [zlib.crc32(np.arange(n, dtype=np.int32)) for n in (1, 0, 300, 1_000_000, 7)]


@pytest.mark.parametrize(
    ("size", "launcher", "flags", "env"),
    [(3, [], ["-tp", "3"], {}), (2, mpirun(2), [], {}), (2, two_hosts(), [], OVER_TCP)],
    ids=["self-launched", "mpirun", "two-hosts"],
)
def test_ranks_share_values_errors_batches_and_gathers(size, launcher, flags, env):
    status, log = run([*launcher, *PROGRAM, "converse", *flags], env)
    assert status == 0, log
    ready, line = log.splitlines()
    report = json.loads(line)
    assert ready == "ready"
    assert report["shared"] == [[100_000 * rank + 1, str(rank)] for rank in range(size)]
    assert report["errors"] == [f"rank {size - 1}: no such model"] * size
    assert report["steps"] == [[checksum] * size for checksum in CHECKSUMS]
    burst = [[8170 + number % 10, (8170 + number % 10) * number] for number in range(60)]
    assert report["burst"][1:] == [burst] * (size - 1)
    assert all(threads == [cpus] for cpus, threads in report["cpus"])
    assert {cpu for cpus, _ in report["cpus"] for cpu in cpus} == os.sched_getaffinity(0)


def test_a_world_of_one_loads_no_mpi_and_leaves_its_process_alone():
    script = """
import os, sys, threading
from cpuinfer.mpi.world import World
before = os.sched_getaffinity(0)
world = World.solo()
assert len(world.place(1).cores) == 1 and world.share(5) == [5] and not any(world.native)
assert threading.active_count() == 1
assert World.join().place(1).cpus == tuple(sorted(before))
assert os.sched_getaffinity(0) == before and "mpi4py" not in sys.modules
"""
    assert subprocess.call([sys.executable, "-c", script]) == 0


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["refuse"], 1, "no such model"),
        (["refuse_on_last"], 1, "rank 1: no such model"),
        (["refuse_on_rank_0_between_steps"], 1, "no such model"),
        (["nothing", "-tp", "3"], 1, "--tensor-parallel-size is 3, but .* size 2"),
        (["nothing", "-tp", "0"], 2, "argument .*: must be a number of at least 1, not '0'"),
    ],
)
def test_an_error_is_one_line_for_the_whole_job(words, status, text):
    seen, log = run([*launcher_command(2), *PROGRAM, *words])
    assert seen == status
    assert re.fullmatch(f"program: error: {text}\n", log), log


def test_a_usage_error_on_one_rank_ends_all():
    words = [*mpirun(1), *PROGRAM, "idle", ":", "-n", "1", *PROGRAM, "idle", "--oops"]
    assert run(words) == (2, "program: error: unrecognized arguments: --oops\n")


def test_a_bad_watchdog_time_is_refused():
    status, log = run([*PROGRAM, "nothing"], {"CPUINFER_WATCHDOG_SECONDS": "nan"})
    assert status == 1
    assert log.endswith("CPUINFER_WATCHDOG_SECONDS must be a number of at least 2, not 'nan'\n")


def test_the_kernel_takes_the_memory_policy_and_reports_it_back():
    script = """
from pathlib import Path
from cpuinfer.mpi.host.confinement import prefer_memory, read_resources
def seen():
    return read_resources(Path("/"), frozenset({0}), 1)
node = min(seen().memory_nodes, default=0)
print(prefer_memory((node,)) or seen().preferred_nodes == {node})
"""
    _, log = run([sys.executable, "-c", script])
    if "not permitted" in log or "not implemented" in log:
        pytest.skip("NUMA calls are denied here")
    assert log == "True\n"
