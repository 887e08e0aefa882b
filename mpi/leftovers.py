"""What launchers and MPI libraries leave open, and would leave behind if the job were killed."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from cpuinfer.mpi.host.topology import read

_SEGMENTS = re.compile(r"/dev/shm/(?:mpich_shm_|Intel_MPI_|sm_segment\.|vader_segment\.)\S+$", re.M)


def close_inherited_sockets() -> None:
    """Hydra leaks its listening port and its control link to the ranks, which would keep both."""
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
