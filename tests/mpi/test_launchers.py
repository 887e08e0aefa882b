import os
import shutil
import sys

import pytest

from cpuinfer.mpi.launcher import Launcher, detect
from tests.support.jobs import PROGRAM, job, run

HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "PMIX_RANK": "2",
}
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "0"}
# Other installations' mpirun programs, separated by colons.
OTHERS = [path for path in os.environ.get("CPUINFER_TEST_LAUNCHERS", "").split(":") if path]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, None),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "1"}, None),
        (SRUN, Launcher("Slurm", 0, 2, True, True)),
        (HYDRA, Launcher("MPICH", 1, 2, True, False)),
        (HYDRA | SRUN, Launcher("MPICH", 1, 2, True, False)),
        (HYDRA | {"I_MPI_HYDRA_UUID": "1"}, Launcher("Intel MPI", 1, 2, True, False)),
        (OPEN_MPI, Launcher("Open MPI", 2, 4, False, True)),
    ],
)
def test_the_launcher_is_known_from_the_environment(environ, expected):
    assert detect(environ) == expected


@pytest.mark.parametrize(
    ("environ", "text"),
    [
        (SRUN, "launched by Slurm but loaded MPICH"),
        (OPEN_MPI | {"MPI4PY_LIBMPI": "libmpi.so.12"}, "launched by Open MPI but loaded MPICH"),
        (OPEN_MPI | {"MPI4PY_LIBMPI": "/no/libmpi.so.40"}, "/no/libmpi.so.40: cannot open"),
    ],
)
def test_a_rank_that_cannot_reach_its_peers_names_the_mismatch_and_does_not_run(environ, text):
    folder = {"LD_LIBRARY_PATH": os.path.join(sys.prefix, "lib")}
    status, log = run([*PROGRAM, "idle"], environ | folder)
    assert status == 1
    assert text in log
    assert log.count("\n") == 1


@pytest.mark.parametrize("mpirun", OTHERS)
def test_another_launcher_runs_the_ranks_and_leaves_nothing_when_killed(mpirun):
    env = {"PATH": os.path.dirname(shutil.which(mpirun)) + os.pathsep + os.environ["PATH"]}
    status, log = run([mpirun, "-n", 2, *PROGRAM, "converse"], env)
    assert (status, log.count("\n")) == (0, 2), log
    with job([mpirun, "-n", 2, *PROGRAM, "idle"], env) as running:
        assert len(running.ready().ranks) == 2
        running.process.kill()
        assert running.wait() != 0
