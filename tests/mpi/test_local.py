"""The launcher behind --tensor-parallel-size."""

import os
import pty
import select
import subprocess
import sys

import pytest

from cpuinfer.mpi.launcher import launcher_command
from tests.support.jobs import PROGRAM, job, run

CROWDED = {f"SERVICE_{number}_PORT": "80" for number in range(1000)}  # As in a Kubernetes pod.
SLURM_STEP = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_NODELIST": "a,b"}


def script(ranks, source):
    return [*launcher_command(ranks), sys.executable, "-c", source]


@pytest.mark.parametrize("env", [{}, CROWDED | SLURM_STEP], ids=["plain", "cluster"])
def test_no_process_of_the_job_listens(env):
    with job([*PROGRAM, "idle", "-tp", 2], env) as running:
        assert len(running.ready().ranks) == 2
        assert running.listening() == []
        running.process.terminate()
        assert running.wait() == 0, running.log()


def test_under_libfabric_the_ranks_listen_on_loopback_alone():
    with job([*PROGRAM, "idle", "-tp", 2], {"MPIR_CVAR_CH4_NETMOD": "ofi"}) as running:
        assert {address for address, _ in running.ready().listening()} <= {"127.0.0.1", "::1"}


def test_rank_0_alone_reads_the_input_and_words_arrive_as_typed():
    source = "import os, sys; os.write(1, f'{sys.stdin.read()!r} {sys.argv[1:]}\\n'.encode())"
    words = [":", "-n", "a b", ""]
    said = subprocess.check_output(script(2, source) + words, input="Hi", text=True, timeout=30)
    assert sorted(said.splitlines()) == [f"'' {words}", f"'Hi' {words}"]


@pytest.mark.parametrize(
    ("joins", "ending", "expected"),
    [
        ("", "sys.exit(3)", 3),
        ("from mpi4py import MPI", "os._exit(0)", 1),
        ("from mpi4py import MPI", "MPI.COMM_WORLD.Abort(5)", 5),
    ],
)
def test_a_rank_that_leaves_early_ends_the_job(joins, ending, expected):
    source = f"import os, sys, time\n{joins}\nif os.environ['PMI_RANK'] == '1': {ending}\n"
    status, log = run(script(2, source + "time.sleep(100)"), {"UCX_TLS": "self,sm"})
    assert status == expected, log


def test_ctrl_c_on_a_terminal_reaches_a_rank_once():
    source = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
raise SystemExit(1 if signal.sigtimedwait([signal.SIGINT], 0.5) else 0)
"""
    keyboard, terminal = pty.openpty()
    words = ["setsid", "--ctty", *script(1, source)]
    process = subprocess.Popen(words, stdin=terminal, stdout=terminal)
    try:
        assert select.select([keyboard], [], [], 30)[0]
        os.write(keyboard, b"\x03")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(keyboard)
        os.close(terminal)


def test_ranks_import_nothing_from_the_working_folder(tmp_path):
    for name in ("secrets", "tokenizers", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    command = [sys.executable, "-P", "-m", "cpuinfer", "info", "-tp", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
