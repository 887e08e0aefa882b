"""Gathers between real ranks of three threads each."""

import sys

import pytest

from cpuinfer.mpi.launcher import launcher_command
from tests.support.jobs import OVER_TCP, in_namespace, mpirun, run, under_ulimit


def program(rows, width, unit, steps):
    return [sys.executable, "-m", "tests.support.gather_program", rows, width, unit, steps]


def lines_of(words, env=None):
    status, log = run(words, env)
    assert status == 0, log
    return log.splitlines()


def test_no_rank_changes_its_rows_before_all_have_fetched_them():
    # Rank 0's share is empty, and the others' end in the middle of a vector.
    lines = lines_of([*launcher_command(3), *program(9, 9001, 5003, 100)])
    assert lines == ["Ranks gather through shared memory", *["0 wrong, 300 waits"] * 3]


def test_wide_logits_of_a_large_batch_need_no_room_in_dev_shm():
    small = in_namespace("mount", "mount -t tmpfs -o size=64m shm /dev/shm")
    lines = lines_of([*small, *launcher_command(2), *program(128, 262_144, 16, 1)])
    assert lines == ["Ranks gather through shared memory", *["0 wrong, 3 waits"] * 2]


@pytest.mark.parametrize(
    ("rank", "prefix", "reason"),
    [
        (0, lambda: under_ulimit("-f"), "rank 0 cannot make a memory file (File too large)"),
        (1, lambda: in_namespace("pid --fork --mount-proc", ":"), "rank 1 cannot open rank 0's"),
    ],
    ids=["limited files", "another PID namespace"],
)
def test_all_ranks_fall_back_to_mpi_if_one_must(rank, prefix, reason):
    words = [program(9, 300, 7, 10) for _ in range(2)]
    words[rank][:0] = prefix()
    both = [*mpirun(1), *words[0], ":", "-n", 1, *words[1]]
    transport, *lines = lines_of(both, OVER_TCP)  # By default MPICH needs one PID namespace.
    assert transport.startswith(f"Ranks gather through MPI, as {reason}")
    assert lines == ["0 wrong, 18 waits"] * 2  # The step without rows has none.
