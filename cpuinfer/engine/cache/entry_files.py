"""A folder of checksummed files with a bounded size, which several processes may share."""

import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from cpuinfer.errors import CpuinferError
from cpuinfer.terminal import notice

_OURS = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{16}\.part)")  # No other file is ever touched.
_CHECKSUM_BYTES = 16
_ABANDONED_SECONDS = 600  # After which a half-written file is deleted.
_SLACK = 0.05  # Of the limit: written between two looks at the folder, and so kept free.


class EntryFiles:
    """Entries by their names. A file's time of modification says when it was last of use.

    Any thread may read, and one may write. Whatever goes wrong with a file costs only its entry.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            os.scandir(folder).close()
        except OSError as error:
            raise CpuinferError(f"--kv-cache-dir {folder}: {error.strerror}") from None
        self._folder = folder
        self._max_bytes = max_bytes
        self._room = 0.0  # What may be written before the next look.
        self._complained = False

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._path(name))

    def touch(self, name: str, used_at_ns: int) -> bool:
        """Mark an entry as used, and say whether it exists."""
        with suppress(OSError):
            if os.stat(self._path(name)).st_mtime_ns < used_at_ns:
                os.utime(self._path(name), ns=(used_at_ns, used_at_ns))
        return name in self

    def read(self, name: str, size: int) -> np.ndarray | None:
        stored = np.empty(size + _CHECKSUM_BYTES, np.uint8)
        entry, checksum = stored[:size], stored[size:]
        with suppress(OSError):
            with open(self._path(name), "rb", opener=_without_waiting) as file:
                whole = file.readinto(stored.data) == len(stored)
            if whole and checksum.tobytes() == _checksum(name, entry):
                return entry
            os.unlink(self._path(name))  # So that it is saved again.
        return None

    def write(self, name: str, entry: np.ndarray, used_at_ns: int) -> None:
        size = len(entry) + _CHECKSUM_BYTES
        if size > self._max_bytes:
            return
        partial = self._folder / f"{name}.{secrets.token_hex(8)}.part"
        try:
            if size > self._room:
                self._room = min(max(size, self._max_bytes * _SLACK), self._max_bytes)
                self._evict(self._max_bytes - self._room)
            self._room -= size
            with open(partial, "xb", opener=_for_owner) as file:
                file.write(entry.data)
                file.write(_checksum(name, entry))
            os.utime(partial, ns=(used_at_ns, used_at_ns))
            os.replace(partial, self._path(name))
        except OSError as error:
            with suppress(OSError):
                os.unlink(partial)
            if not self._complained:
                self._complained = True
                notice(f"Note: state cannot be saved in {self._folder}: {error.strerror}")

    def _evict(self, most_bytes: float) -> None:
        """Delete the least recently used files, until the rest take no more than so much."""
        files = []
        for file in os.scandir(self._folder):
            with suppress(OSError):  # Another server has just deleted it.
                if not _OURS.fullmatch(file.name):
                    continue
                status = file.stat()
                if file.name.endswith(".kv"):
                    files.append((status.st_mtime_ns, status.st_size, file.path))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(file.path)
        kept = 0
        for _, size, path in sorted(files, reverse=True):
            kept += size
            if kept > most_bytes:
                with suppress(OSError):
                    os.unlink(path)

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}.kv"


def _checksum(name: str, entry: np.ndarray) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    digest.update(entry.data)
    return digest.digest()


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
