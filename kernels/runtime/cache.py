"""The checksummed disk cache. A file that is damaged or cannot be written costs only time."""

import fcntl
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import llvmlite
import numba

from cpuinfer.kernels.simd import target

_CHECKSUM_BYTES = 32
_UNUSED_SECONDS = 30 * 24 * 3600


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cpuinfer")


@cache
def cache_folder() -> Path:
    """Return the default folder, named after the CPU and the compiler. It may not exist yet."""
    compiler = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
    parts = (*compiler, target.feature_flags(), *sorted(target.features()))
    name = f"{target.cpu_name()}-{digest(part.encode() for part in parts)}"
    return cache_root() / "kernels" / name


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def read(name: str, folder: Path | None = None) -> bytes | None:
    """Return what `write` has stored under this name, or None if it is missing or damaged."""
    path = (folder or cache_folder()) / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # Marks it as used.
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(name, data) else None


def write(name: str, data: bytes, folder: Path | None = None) -> None:
    """Store data with its checksum, or raise OSError. Writers whose data differ need `locked`."""
    _prune()
    path = (folder or cache_folder()) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_checksum(name, data) + data)


def is_writable() -> bool:
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    return os.access(cache_folder(), os.W_OK)


@contextmanager
def locked(name: str, wait: bool = True) -> Iterator[bool]:
    """Lock a file, so that one process makes it. Without `wait`, yield False if another has it."""
    with ExitStack() as stack:
        acquired = True
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(cache_folder() / name, "ab"))
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            acquired = not isinstance(error, BlockingIOError)
        yield acquired


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


@cache
def _prune() -> None:
    """Once in a process: delete what no CPU or version has used for a month."""
    for path in list(cache_folder().parent.glob("*/*")):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                path.unlink()
                if path.parent != cache_folder():
                    path.parent.rmdir()
