import json
import os
import re
import subprocess
import sys
import time
import zlib

import numpy as np
import psutil
import pytest

from cpuinfer.mpi.launch import launcher_command
from tests.support.jobs import OVER_TCP, PROGRAM, job, run, two_hosts

CHECKSUMS = [zlib.crc32(np.arange(n, dtype=np.int32)) for n in (1, 0, 300, 1_000_000, 7)]


@pytest.mark.parametrize(
    ("size", "launcher", "flags", "env"),
    [(3, [], ["-tp", "3"], {}), (2, two_hosts(), [], OVER_TCP)],
    ids=["self-launched", "two-hosts"],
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


def test_idle_ranks_sleep_open_no_port_and_follow_rank_0_after_sigterm():
    with job([*launcher_command(2), *PROGRAM, "idle"]) as running:
        ranks = running.ready().ranks
        assert len(ranks) == 2
        assert [rank.net_connections("inet") for rank in ranks] == [[], []]
        time.sleep(0.5)
        before = [_cpu_seconds(rank) for rank in ranks]
        time.sleep(2)
        assert max(_cpu_seconds(r) - b for r, b in zip(ranks, before, strict=True)) < 0.02 * 2
        running.process.terminate()
        assert running.wait() == 0, running.log()


def _cpu_seconds(process: psutil.Process):
    return time.clock_gettime(~process.pid << 3 | 2)  # The kernel's name for its CPU clock.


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
    words = [*launcher_command(1), *PROGRAM, "idle", ":", "-n", "1", *PROGRAM, "idle", "--oops"]
    assert run(words) == (2, "program: error: unrecognized arguments: --oops\n")


def test_a_bad_watchdog_time_is_refused():
    status, log = run([*PROGRAM, "nothing"], {"CPUINFER_WATCHDOG_SECONDS": "nan"})
    assert status == 1
    assert log.endswith("CPUINFER_WATCHDOG_SECONDS must be a number of at least 2, not 'nan'\n")
