"""Starting ranks with the bundled launcher."""

import os
import shutil
from importlib.metadata import PackageNotFoundError, files

from cpuinfer.errors import CpuinferError


def launcher_command(ranks: int) -> list[str]:
    """The words that go before a command to run it on `ranks` ranks of this host."""
    try:
        bundled = [os.path.realpath(f.locate()) for f in files("mpich") or () if f.name == "mpirun"]
    except PackageNotFoundError:
        bundled = []
    if bundled:
        # Inside a batch allocation, mpirun would otherwise spread the ranks over its hosts.
        return [bundled[0], "-launcher", "fork", "-hosts", "127.0.0.1", "-n", str(ranks)]
    if other := shutil.which("mpirun"):
        return [other, "-n", str(ranks)]
    raise CpuinferError("several ranks need mpirun, which is missing: pip install mpich")
