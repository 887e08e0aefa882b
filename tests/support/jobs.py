"""Real MPI jobs for tests, and proof that they leave nothing behind."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.serving import wait_until

MPIRUN = str(Path(sysconfig.get_path("scripts"), "mpirun"))  # MPICH's, which pip installs.
PROGRAM = [sys.executable, str(Path(__file__).with_name("rank_program.py"))]
QUICK_WATCHDOG = {"CPUINFER_WATCHDOG_SECONDS": "3"}
END_SECONDS = 25  # Less than the default watchdog's time, so that cannot be what ends a job.

OVER_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def mpirun(ranks):
    """The words that a user types to start ranks on this host."""
    return [MPIRUN, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", str(ranks)]


def two_hosts():
    """The launcher's words for one rank on each of two loopback addresses; needs `OVER_TCP`."""
    hosts = ["-hosts", "127.0.0.2,127.0.0.3", "-localhost", "127.0.0.1"]
    return [MPIRUN, "-launcher", "fork", *hosts, "-n", "2"]


def in_namespace(kind, script):
    """The words that run a shell script, then the following words, in a private namespace."""
    unshare = ["unshare", "--map-root-user", *f"--{kind}".split(), "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.call(
        [*unshare, script], stderr=subprocess.DEVNULL
    ):
        pytest.skip(f"cannot set up a {kind} namespace here")
    return [*unshare, f'{script}\nexec "$@"', "sh"]


def under_ulimit(flag):
    """A command's first words for a limit of some 100 GB, which rules out shared memory."""
    return ["sh", "-ec", f'ulimit {flag} 200000000\nexec "$@"', "sh"]


def cpu_seconds(process):
    return time.clock_gettime(~process.pid << 3 | 2)  # The kernel's name for its CPU clock.


def run(words, env=None):
    """Run a job to its end; returns its status and its output."""
    with job(words, env) as started:
        return started.wait(120), started.log()


@contextmanager
def job(words, env=None):
    with tempfile.NamedTemporaryFile(prefix="cpuinfer-log-") as log:
        process = subprocess.Popen(
            [str(word) for word in words],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
        )
        started = Job(process, Path(log.name))
        try:
            yield started
        finally:
            started.kill()


class Job:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self.family = {psutil.Process(process.pid)}
        self.ranks = []
        self._shared_files = set()

    def log(self):
        return self._log_path.read_text(errors="replace")

    def ready(self):
        """Wait for the test program to say that all its ranks have joined."""

        def said():
            assert self.process.poll() is None, self.log()
            return "ready" in self.log()

        wait_until(said)
        return self.survey()

    def survey(self):
        """Note the job's processes, and the files of shared memory that its ranks use."""
        self.family |= set(psutil.Process(self.process.pid).children(recursive=True))
        numbered = {}
        for member in self.family:
            environ = member.environ()
            if rank := environ.get("PMI_RANK", environ.get("OMPI_COMM_WORLD_RANK")):
                numbered[int(rank)] = member
                maps = Path(f"/proc/{member.pid}/maps").read_text()
                self._shared_files |= set(re.findall(r"/dev/shm/\S+", maps))
        self.ranks = [numbered[rank] for rank in sorted(numbered)]
        return self

    def listening(self):
        """Every address on which a process of the job takes connections or datagrams."""
        sockets = [each for member in self.family for each in member.net_connections("inet")]
        return [tuple(each.laddr) for each in sockets if not each.raddr]

    def wait(self, seconds=END_SECONDS):
        """The launcher's status, once nothing of the job is left."""
        status = self.process.wait(seconds)
        wait_until(lambda: not any(map(_alive, self.family)), seconds)
        assert not [name for name in self._shared_files if os.path.exists(name)]
        return status

    def kill(self):
        for member in list(self.family):
            with suppress(psutil.NoSuchProcess):
                self.family |= set(member.children(recursive=True))
        for member in self.family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
