"""Each way in which ranks fail, on real processes. The jobs mostly wait, so they run together."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from cpuinfer.mpi.launcher import launcher_command
from tests.support.jobs import (
    END_SECONDS,
    OVER_TCP,
    PROGRAM,
    QUICK_WATCHDOG,
    in_namespace,
    job,
    mpirun,
    two_hosts,
)


def freeze(rank):
    return lambda running: running.ranks[rank].suspend()


def pause_all(running):
    for rank in running.ranks:
        rank.suspend()
    time.sleep(4)
    for rank in running.ranks:
        rank.resume()
    time.sleep(1)
    running.process.terminate()


# name: (ranks, scene, what the test does to the job, what the job says; None: it ends well)
CASES = {
    "exception in a step": (2, "crash_in_step", None, "rank 1 failed with ZeroDivisionError"),
    "exception in a thread": (2, "crash_in_thread", None, "told rank 0: rank 1 failed with Zero"),
    "exception in a lone rank's thread": (1, "crash_in_thread", None, "told rank 0: rank 0 failed"),
    "error in a step": (2, "refuse_in_step", None, "rank 1: no such model"),
    "error in rank 0's step": (2, "refuse_on_rank_0_in_step", None, "rank 0: no such model"),
    "frozen idle rank": (2, "idle", freeze(1), "told rank 0: rank 0 has not heard from rank 1"),
    "frozen busy rank": (2, "busy", freeze(1), "rank 0 has not heard from rank 1 for 3 s"),
    "frozen loading rank": (2, "loading", freeze(1), "rank 0 has not heard from rank 1 for 3 s"),
    "frozen idle rank 0": (2, "idle", freeze(0), "rank 1 has not heard from rank 0 for 3 s"),
    "frozen busy rank 0": (2, "busy", freeze(0), "rank 1 has not heard from rank 0 for 3 s"),
    "hung step": (2, "hang_in_step", None, "the engine of rank 1 has hung for 3 s"),
    "hung lone engine": (1, "hang_when_idle", None, "the engine of rank 0 has hung for 3 s"),
    "lost data": (2, "lose_data", None, "all ranks have waited for each other's data"),
    "killed rank 0": (2, "idle", lambda running: running.ranks[0].kill(), "rank 0 was ended"),
    "killed launcher": (2, "idle", lambda running: running.ranks[0].parent().kill(), ""),
    "SIGTERM while loading": (2, "loading", lambda running: running.process.terminate(), ""),
    "slow load and slow step": (2, "slow", None, None),
    "the whole job paused": (2, "idle", pause_all, None),
}


def play(ranks, scene, act, _):
    with job([*launcher_command(ranks), *PROGRAM, scene], QUICK_WATCHDOG) as running:
        if act:
            act(running.ready())
        return running.wait(), running.log()


@pytest.fixture(scope="module")
def outcomes(request):
    chosen = [item.callspec.params["name"] for item in request.session.items if _is_case(item)]
    with ThreadPoolExecutor(4) as pool:
        yield {name: pool.submit(play, *CASES[name]) for name in chosen}


def _is_case(item):
    return "outcomes" in item.fixturenames


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[3] is not None])
def test_a_failure_ends_the_job_and_leaves_nothing(outcomes, name):
    status, log = outcomes[name].result()
    assert status != 0, log
    assert CASES[name][3] in log


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[3] is None])
def test_the_watchdog_leaves_a_healthy_job_alone(outcomes, name):
    assert outcomes[name].result() == (0, "ready\n")


@pytest.mark.parametrize("victim", ["rank", "proxy"])
def test_under_mpirun_a_killed_process_ends_the_job(victim):
    with job([*mpirun(2), *PROGRAM, "idle"]) as running:
        rank = running.ready().ranks[0]
        (rank if victim == "rank" else rank.parent()).kill()
        assert running.wait() != 0


def test_a_cut_link_ends_the_job():
    namespace = in_namespace("net", "ip link set lo up")
    with job([*namespace, *two_hosts(), *PROGRAM, "busy"], OVER_TCP | QUICK_WATCHDOG) as running:
        running.ready()
        enter = ["nsenter", f"--target={running.process.pid}", "--user", "--net"]
        subprocess.run(
            [*enter, "--preserve-credentials", "ip", "link", "set", "lo", "down"], check=True
        )
        assert running.wait() != 0


def test_the_launcher_does_not_wait_for_a_host_that_has_vanished():
    with job([*two_hosts(), *PROGRAM, "idle"], OVER_TCP | QUICK_WATCHDOG) as running:
        rank = running.ready().ranks[1]
        host = [rank.parent(), rank]
        for process in host:
            process.suspend()
        assert running.process.wait(END_SECONDS) != 0
        for process in host:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        running.wait()
