"""Detects files that are replaced or overwritten while they are in use."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from cpuinfer.checkpoint.files.text import unreadable
from cpuinfer.errors import CpuinferError


class FileVersion(NamedTuple):
    """A file as it was at one moment. Any write changes its ctime, which no program can restore."""

    path: Path
    stamp: tuple[int, int, int, int]  # Inode, size, mtime and ctime.

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            return cls(path, _stamp(path.stat()))
        except OSError as error:
            raise unreadable(path, error) from None

    @property
    def size(self) -> int:
        return self.stamp[1]

    @property
    def ctime(self) -> float:
        return self.stamp[3] / 1e9

    @contextmanager
    def open(self, buffering: int = 0) -> Iterator[BinaryIO]:
        """Opens the file, and raises afterwards unless all that was read is of this version."""
        try:
            with open(self.path, "rb", buffering) as file:
                try:
                    yield file
                finally:  # A change also explains whatever else went wrong.
                    if _stamp(os.fstat(file.fileno())) != self.stamp:
                        raise _changed(self.path)
        except OSError as error:
            raise unreadable(self.path, error) from None

    def check(self) -> None:
        """Raises unless the path still leads to this version."""
        if self.of(self.path) != self:
            raise _changed(self.path)


class Snapshot:
    """The versions of a folder's files that match some glob patterns."""

    def __init__(self, folder: Path, patterns: Iterable[str]) -> None:
        self._folder, self._patterns = folder, tuple(patterns)
        self._versions = self._scan()

    def check(self) -> None:
        """Raises if one of the files has changed, appeared or gone."""
        if differing := self._scan() ^ self._versions:
            raise _changed(min(differing).path)

    def _scan(self) -> set[FileVersion]:
        versions = set()
        for pattern in self._patterns:
            with suppress(OSError, CpuinferError):  # Whoever needs the file reports that.
                for path in filter(Path.exists, self._folder.glob(pattern)):
                    versions.add(FileVersion.of(path))
        return versions


class HeldFile:
    """A file that stays open for serving, so that renaming or deleting it does no harm."""

    def __init__(self, version: FileVersion) -> None:
        self.path = version.path
        self._overwritten = False
        with version.open() as file:
            self.descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self.descriptor)
            self._status = os.fstat(self.descriptor)
            self._metadata = self._read_metadata(self._status)

    def check(self) -> None:
        """Raises, now and ever after, if the contents may have changed since it was opened."""
        try:
            before, now = self._status, os.fstat(self.descriptor)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            self._overwritten = True
        elif now.st_ctime_ns != before.st_ctime_ns:
            # Unless mv, rm, ln, chmod or chown explains it, a writer has restored the mtime.
            metadata = self._read_metadata(now)
            self._overwritten |= metadata == self._metadata
            self._status, self._metadata = now, metadata
        if self._overwritten:
            raise CpuinferError(
                f"{self.path} was modified while the model was reading from it; start again, and "
                "replace the files of a running model with mv, not in place"
            )

    def _read_metadata(self, status: os.stat_result) -> tuple[object, ...]:
        name = os.path.realpath(f"/proc/self/fd/{self.descriptor}")
        return name, status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _stamp(status: os.stat_result) -> tuple[int, int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _changed(path: Path) -> CpuinferError:
    return CpuinferError(
        f"{path} changed while the model was loading; start again once its files are all in place"
    )
