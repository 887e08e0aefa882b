"""Detects the launcher that started this process, and names the one that starts local ranks."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cpuinfer.mpi.host.topology import parse_list, read

OPEN_MPI, INTEL_MPI, MPICH, SLURM, PMIX = "Open MPI", "Intel MPI", "MPICH", "Slurm", "PMIx"
LOCAL = "cpuinfer"  # Our own launcher, in `local.py`.
LOCAL_VARIABLE = "CPUINFER_LOCAL_LAUNCHER"
_PROGRAMS = ("mpirun", "mpiexec", "hydra_", "prte", "orte", "slurmstepd")
_BINDING = re.compile(r"bind|map|cpu-|cpus|cpu_|rankfile|hwloc|^-+(rf|app|tune)$|taskset|numactl")


@dataclass(frozen=True)
class Launcher:
    """The program that started the job, and this process's place in it."""

    name: str
    rank: int
    size: int | None  # PMIx alone does not tell
    one_host: bool
    first_on_host: bool = True

    @property
    def is_mpirun(self) -> bool:
        """Whether it belongs to an MPI library, as opposed to a batch system or to cpuinfer."""
        return self.name in (OPEN_MPI, INTEL_MPI, MPICH)

    @property
    def ends_job_with_rank(self) -> bool:
        """Whether it ends the job when a rank exits without finalizing MPI.

        mpirun would wait for ever for a host behind a cut link, and Slurm must be asked to.
        """
        return self.name == LOCAL or (self.is_mpirun and self.one_host)


def launcher_command(ranks: int) -> list[str]:
    """The words that go before a command to run it on `ranks` ranks of this host."""
    return [sys.executable, "-P", "-m", "cpuinfer.mpi.local", str(ranks)]


def detect(environ: Mapping[str, str]) -> Launcher | None:
    """The launcher, or None if the process was started directly."""

    def found(name: str, rank: str, size: str, local_rank: str, one_host: bool) -> Launcher:
        first = environ.get(local_rank, environ.get(rank, "0")) == "0"
        number = int(environ.get(rank, 0))
        return Launcher(name, number, int(environ[size]), one_host, first_on_host=first)

    if LOCAL_VARIABLE in environ:
        return found(LOCAL, "PMI_RANK", "PMI_SIZE", "PMI_RANK", one_host=True)
    if "OMPI_COMM_WORLD_SIZE" in environ:
        size = "OMPI_COMM_WORLD_SIZE"
        one_host = environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == environ[size]
        return found(OPEN_MPI, "OMPI_COMM_WORLD_RANK", size, "OMPI_COMM_WORLD_LOCAL_RANK", one_host)
    # mpirun inside an allocation starts its proxies with srun, so ranks see Slurm's names too.
    if "SLURM_STEP_NUM_TASKS" in environ and "MPI_LOCALNRANKS" not in environ:
        if environ["SLURM_STEP_NUM_TASKS"] == "1":
            return None  # An interactive shell, say, which may launch ranks of its own.
        one_host = environ.get("SLURM_STEP_NUM_NODES") == "1"
        return found(SLURM, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", one_host)
    if "PMI_SIZE" in environ:
        name = INTEL_MPI if "I_MPI_HYDRA_UUID" in environ else MPICH
        one_host = environ.get("MPI_LOCALNRANKS") == environ["PMI_SIZE"]
        return found(name, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", one_host)
    if "PMI_PORT" in environ:
        return Launcher(MPICH, int(environ.get("PMI_ID", 0)), size=None, one_host=False)
    if "PMIX_RANK" in environ:
        return Launcher(PMIX, int(environ["PMIX_RANK"]), size=None, one_host=False)
    return None


def ancestry() -> tuple[int, ...]:
    """This process's ancestors up to the launcher's first process; the parent if none is known.

    When any of them ends, its child is adopted, and so the answer changes.
    """
    chain: list[int] = []
    pid = os.getppid()
    end = 0
    while pid > 0:
        name, _, rest = read(Path(f"/proc/{pid}/stat")).partition("(")[2].rpartition(")")
        if name.startswith(_PROGRAMS):
            end = len(chain) + 1
        elif end or not rest:
            break
        chain.append(pid)
        pid = int(rest.split()[1])
    return tuple(chain[:end]) or (os.getppid(),)


def usable_cpus(launcher: Launcher | None) -> frozenset[int]:
    """This process's affinity, unless that is just Open MPI's default of one core a rank."""
    affinity = frozenset(os.sched_getaffinity(0))
    # On other hosts the command line, and so the user's choice, cannot be seen.
    if not (binds_to_one_core(launcher) and launcher and launcher.one_host):
        return affinity
    mpirun = ancestry()[-1]
    words = read(Path(f"/proc/{mpirun}/cmdline")).split("\0")[1:]
    settings = [name for name in os.environ if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))]
    options = [*words, *(name for name in settings if name != "OMPI_MCA_cpu_type")]
    unwrapped = os.environ.get("OMPI_COMMAND") in {Path(p).name for p in sys.orig_argv[:2]}
    if not unwrapped or any(_BINDING.search(option) for option in options):
        return affinity
    return frozenset(os.sched_getaffinity(mpirun))


def binds_to_one_core(launcher: Launcher | None) -> bool:
    """Whether this process has a single core in a job where that is the launcher's default."""
    if not launcher or launcher.name != OPEN_MPI or launcher.size not in (1, 2):
        return False
    affinity = os.sched_getaffinity(0)
    core = read(Path(f"/sys/devices/system/cpu/cpu{min(affinity)}/topology/thread_siblings_list"))
    return affinity <= (parse_list(core) or {min(affinity)})
