"""Loads and starts the launcher's MPI library, and closes what the two leave open."""

import ctypes
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.host.topology import read
from cpuinfer.mpi.launcher import LOCAL, OPEN_MPI, SLURM, Launcher, ancestry

# Shared memory, or else loopback. Left alone, each library listens on every network interface.
_ONE_HOST = {
    "UCX_TLS": "self,sm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_osc": "sm",
    "I_MPI_FABRICS": "shm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}
_SEGMENTS = re.compile(r"/dev/shm/(?:mpich_shm_|Intel_MPI_|sm_segment\.|vader_segment\.)\S+$", re.M)


def load(launcher: Launcher | None) -> Any:
    """Import `mpi4py.MPI` without starting it."""
    if launcher and launcher.one_host:
        for name, value in _ONE_HOST.items():
            os.environ.setdefault(name, value)
    if launcher and launcher.name == OPEN_MPI:
        os.environ.setdefault("MPI4PY_LIBMPI", _beside_launcher("libmpi.so.40") or "libmpi.so.40")
    elif launcher and launcher.is_mpirun and (path := _beside_launcher("libmpi.so.12")):
        # The bundled library would work too, but this one is tuned for the site's network.
        os.environ.setdefault("MPI4PY_LIBMPI", path)

    import mpi4py

    mpi4py.rc(initialize=False, finalize=False, errors="fatal")
    try:
        from mpi4py import MPI
    except (ImportError, OSError, RuntimeError) as error:
        cause = "; ".join(str(error).splitlines())
        raise CpuinferError(
            f"{cause}. Set MPI4PY_LIBMPI to the launcher's libmpi, or use --tensor-parallel-size"
        ) from None
    return MPI


def describe(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def start(launcher: Launcher) -> Any:
    """Initialise MPI and return `mpi4py.MPI`, or name the mismatch with the launcher."""
    mpi = load(launcher)
    is_open_mpi = mpi.get_vendor()[0] == OPEN_MPI
    if (launcher.name == OPEN_MPI) != is_open_mpi and launcher.is_mpirun:
        raise _mismatch(launcher, mpi)

    # Through ctypes, which releases the GIL: the watchdog must run while this waits for peers.
    provided = ctypes.c_int()
    ctypes.CDLL(mpi.__file__).MPI_Init_thread(
        None, None, mpi.THREAD_MULTIPLE, ctypes.byref(provided)
    )
    if launcher.size not in (None, mpi.COMM_WORLD.size):
        mpi.Finalize()
        raise _mismatch(launcher, mpi)
    if provided.value < mpi.THREAD_MULTIPLE:
        mpi.Finalize()
        raise CpuinferError(f"{describe(mpi)} was built without MPI_THREAD_MULTIPLE")
    return mpi


def abort(mpi: Any, status: int) -> None:
    """Call MPI_Abort through ctypes, so that other threads go on if MPI is stuck."""
    ctypes.CDLL(mpi.__file__).MPI_Abort(ctypes.c_void_p(mpi.COMM_WORLD.handle), status)


def close_inherited_sockets() -> None:
    """Close the listening port and the control link that Hydra leaks to its ranks."""
    if "PMI_FD" not in os.environ:
        return
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2}:
        with suppress(OSError):  # Not a socket.
            if descriptor != int(os.environ["PMI_FD"]) and os.get_inheritable(descriptor):
                inherited = socket.socket(fileno=descriptor)
                if inherited.family in (socket.AF_INET, socket.AF_INET6):
                    inherited.close()
                inherited.detach()


def unlink_segments() -> None:
    """Remove the names of MPI's shared memory, once every rank has mapped it."""
    for name in set(_SEGMENTS.findall(read(Path("/proc/self/maps")))):
        with suppress(OSError):  # Another rank was first.
            os.unlink(name)


def _mismatch(launcher: Launcher, mpi: Any) -> CpuinferError:
    remedy = "use that library's mpirun, or set MPI4PY_LIBMPI to the launcher's libmpi"
    if launcher.name == LOCAL:
        remedy = "unset MPI4PY_LIBMPI to use the bundled MPICH, or use that library's mpirun"
    if launcher.name == SLURM:
        remedy = "give srun the library's protocol, such as --mpi=pmi2, or use mpirun"
    return CpuinferError(
        f"the ranks were launched by {launcher.name} but loaded {describe(mpi)}, "
        f"so they cannot find each other: {remedy}"
    )


def _beside_launcher(name: str) -> str | None:
    """The library of this name in the launcher's own installation."""
    for pid in ancestry():
        prefix = Path(os.path.realpath(f"/proc/{pid}/exe")).parent.parent
        for folder in ("lib", "lib64", "lib/release"):
            if (prefix / folder / name).exists():
                return str(prefix / folder / name)
    return None
