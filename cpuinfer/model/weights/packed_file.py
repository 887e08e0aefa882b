"""A file of one rank's packed weights, which later starts map or copy in place of packing."""

import fcntl
import hashlib
import mmap
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.runtime.memory import advise, map_over

_CHUNK_BYTES = 32 << 20  # Hashed at a time.
_CHECKSUM_BYTES = 32


class Region(NamedTuple):
    memory: np.ndarray  # Whole huge pages, so that the file's can be mapped as such.
    on_demand: bool  # It may stay on disk until a kernel reads it.


class PackedFile:
    """Regions of memory one after the other, then a checksum of them and of the file's name."""

    def __init__(self, path: Path, regions: Sequence[Region], threads: int) -> None:
        self.path = path
        self._regions = regions = [region for region in regions if len(region.memory)]
        *self._offsets, self._end = accumulate((len(r.memory) for r in regions), initial=0)
        self._threads = threads
        self._descriptor: int | None = None
        self._stamp = (0, 0)
        self._leased = False

    @property
    def size(self) -> int:
        return self._end + _CHECKSUM_BYTES

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other process that is writing this file. Raises OSError."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path.with_suffix(".lock"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def load(self, copy: bool) -> bool:
        """Map the file over the regions, or `copy` those not on demand. False if it is damaged."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with suppress(OSError):
            self._hold(descriptor)
            if self._stamp[0] == self.size and self._load(descriptor, copy):
                return True
        self.close()
        self._unmap()
        return False

    def write(self, pack: Callable[[], None]) -> None:
        """Have `pack` fill the regions, straight into a new file. Raises OSError."""
        partial = self.path.with_suffix(".part")
        partial.unlink(missing_ok=True)
        descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o444)
        try:
            os.posix_fallocate(descriptor, 0, self.size)  # Or a full disk would end in SIGBUS.
            for region, offset in zip(self._regions, self._offsets, strict=True):
                map_over(region.memory, descriptor, offset, writable=True)
                advise(region.memory, mmap.MADV_HUGEPAGE)
            pack()
            os.pwrite(descriptor, self._checksum(lambda *_: None), self._end)
            partial.replace(self.path)
        finally:
            self._unmap()
            os.close(descriptor)
            partial.unlink(missing_ok=True)

    def check(self) -> None:
        """Raise if the file has been written to, or another program waits to do so."""
        if self._descriptor is None:
            return
        wanted = self._leased and fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK
        if wanted or _stamp(self._descriptor) != self._stamp:
            raise CpuinferError(f"{self.path} was modified while the model was reading from it")

    def close(self) -> None:
        if self._descriptor is not None:
            if self._leased:
                with suppress(OSError):  # A mapping would keep it.
                    fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(self._descriptor)
        self._descriptor, self._leased = None, False

    def _hold(self, descriptor: int) -> None:
        """Take a lease, which makes a writer wait, so that no step reads a file as it changes."""
        self._descriptor = descriptor
        with suppress(OSError):  # Another user's file, or a file system without leases.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # It is ignored by default.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._leased = True
        self._stamp = _stamp(descriptor)

    def _load(self, descriptor: int, copy: bool) -> bool:
        def bring_in(region: Region, chunk: np.ndarray, offset: int) -> None:
            if copy and not region.on_demand:
                os.preadv(descriptor, [chunk.data], offset)

        for region, offset in zip(self._regions, self._offsets, strict=True):
            if region.on_demand or not copy:
                map_over(region.memory, descriptor, offset, writable=False)
                advise(region.memory, mmap.MADV_HUGEPAGE)
        if self._checksum(bring_in) != os.pread(descriptor, _CHECKSUM_BYTES, self._end):
            return False
        for region in self._regions:
            if region.on_demand and copy:  # Kernels ask for just the experts that they need.
                advise(region.memory, mmap.MADV_NOHUGEPAGE)
                advise(region.memory, mmap.MADV_RANDOM)
        return True

    def _checksum(self, bring_in: Callable[[Region, np.ndarray, int], None]) -> bytes:
        def digest(place: tuple[Region, int, int]) -> bytes:
            region, offset, start = place
            chunk = region.memory[start : start + _CHUNK_BYTES]
            bring_in(region, chunk, offset + start)
            return xxhash.xxh3_128_digest(chunk.data)

        places = [
            (region, offset, start)
            for region, offset in zip(self._regions, self._offsets, strict=True)
            for start in range(0, len(region.memory), _CHUNK_BYTES)
        ]
        with ThreadPoolExecutor(self._threads, "checksum") as threads:
            digests = b"".join(threads.map(digest, places))
        return hashlib.sha256(self.path.name.encode() + digests).digest()

    def _unmap(self) -> None:
        for region in self._regions:
            map_over(region.memory, None, 0, writable=True)
            advise(region.memory, mmap.MADV_HUGEPAGE)


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
