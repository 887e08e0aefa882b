"""Compiles kernels once per machine, into a cache that cannot go stale."""

import atexit
import fcntl
import hashlib
import inspect
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba

from cpuinfer.kernels import target
from cpuinfer.kernels.native import Function, native_type


@cache
def cache_folder() -> Path:
    """A writable folder named after everything that decides the machine code."""
    here = Path(__file__).parent
    digest = hashlib.sha256()
    # Numba's own index goes by path and time, so two installs must not share a folder.
    for part in (here, numba.__version__, llvmlite.__version__, target.cpu_features()):
        digest.update(str(part).encode())
    for source in sorted(here.glob("*.py")):
        digest.update(source.read_bytes())
    name = f"{target.cpu_name()}-{digest.hexdigest()[:16]}"
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "cpuinfer", "kernels", name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="cpuinfer-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def never_compiled() -> bool:
    return not any(cache_folder().iterdir())


@contextmanager
def _own_cache() -> Iterator[None]:
    """Point Numba at our folder, one process at a time."""
    with open(cache_folder() / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
        try:
            yield
        finally:
            numba.config.CACHE_DIR = theirs


@cache
def compiled(function: Function, owner: type | None = None) -> Any:
    """`function` as a C function, typed by its annotations; `self` is an `owner`."""
    target.instruction_set()
    declared = inspect.signature(function)
    parameters = [
        native_type(owner if name == "self" else parameter.annotation)
        for name, parameter in declared.parameters.items()
    ]
    signature = native_type(declared.return_annotation)(*parameters)
    build = numba.cfunc(signature, cache=True, error_model="numpy")
    with _own_cache():
        try:
            return build(function)
        except (EOFError, pickle.UnpicklingError):  # Cut short by a crash or a full disk.
            for file in cache_folder().rglob("*.nb[ic]"):
                file.unlink()
            return build(function)
