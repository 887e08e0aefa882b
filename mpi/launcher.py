"""The launcher that started this process, as told by the environment and the process tree."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cpuinfer.mpi.topology import read

OPEN_MPI, INTEL_MPI, MPICH, SLURM, PMIX = "Open MPI", "Intel MPI", "MPICH", "Slurm", "PMIx"
_PROGRAMS = ("mpirun", "mpiexec", "hydra_", "prte", "orte", "slurmstepd")


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int | None  # PMIx alone does not tell
    one_host: bool


def detect(environ: Mapping[str, str]) -> Launcher | None:
    """The launcher, or None if the process was started directly."""

    def found(name: str, rank: str, size: str, local_size: str) -> Launcher:
        one_host = environ.get(local_size) == environ[size]
        one_host |= name == SLURM and environ.get("SLURM_STEP_NUM_NODES") == "1"
        return Launcher(name, int(environ.get(rank, 0)), int(environ[size]), one_host)

    if "OMPI_COMM_WORLD_SIZE" in environ:
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        return found(OPEN_MPI, *names)
    # mpirun inside an allocation starts its proxies with srun, so ranks see Slurm's names too.
    if "SLURM_STEP_NUM_TASKS" in environ and "MPI_LOCALNRANKS" not in environ:
        return found(SLURM, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "")
    if "PMI_SIZE" in environ:
        intel = any(name.startswith(("I_MPI_INFO_", "I_MPI_HYDRA_UUID")) for name in environ)
        return found(INTEL_MPI if intel else MPICH, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if "PMI_PORT" in environ:
        return Launcher(MPICH, int(environ.get("PMI_ID", 0)), None, False)
    if "PMIX_RANK" in environ:
        return Launcher(PMIX, int(environ["PMIX_RANK"]), None, False)
    return None


def ancestry() -> tuple[int, ...]:
    """This process's ancestors up to the launcher's first process; the parent if none is known.

    When any of them ends, its child is adopted, and so the answer changes.
    """
    chain: list[int] = []
    pid, end = os.getppid(), 0
    while pid > 0:
        name, _, rest = read(Path(f"/proc/{pid}/stat")).partition("(")[2].rpartition(")")
        if name.startswith(_PROGRAMS):
            end = len(chain) + 1
        elif end or not rest:
            break
        chain.append(pid)
        pid = int(rest.split()[1])
    return tuple(chain[:end]) or (os.getppid(),)
