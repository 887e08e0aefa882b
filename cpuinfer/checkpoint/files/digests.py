"""SHA-256 of weight files, remembered for as long as a file stays untouched."""

import hashlib
import os
import threading
import time
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from cpuinfer.checkpoint.files.text import unreadable
from cpuinfer.terminal import progress

_CHUNK_BYTES = 1 << 22
# File times are coarse: a file this young could change again and keep them.
_SETTLED_SECONDS = 2
_WORTH_SETTLING_BYTES = 1 << 27  # Waiting for such a file saves the next start from reading it.


class Hashing:
    """Hashes files in the background, a thread to each. Without a writable cache, every time."""

    def __init__(self, paths: Iterable[Path], threads: int) -> None:
        self._states = {path: _state(path) for path in paths}
        self._unread = {path: state.st_size for path, state in self._states.items()}
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(threads, "hashing")
        self._digests = {path: self._threads.submit(self._find, path) for path in self._states}

    def digests(self, quiet: bool = False) -> dict[Path, str]:
        """Waits for each file's, in hex."""
        left = sum(self._unread.values())
        with progress("Fingerprinting", left, enabled=not quiet, unit="bytes") as advance:
            while wait(self._digests.values(), timeout=0.1).not_done:
                before, left = left, sum(self._unread.values())
                advance(before - left)
            advance(left)
        return {path: digest.result() for path, digest in self._digests.items()}

    def close(self) -> None:
        """Gives up what is not done."""
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def _find(self, path: Path) -> str:
        state = self._states[path]
        if not (digest := _recall(note := _note(path, state))):
            settled = state.st_ctime + _SETTLED_SECONDS
            if state.st_size > _WORTH_SETTLING_BYTES:
                self._closed.wait(min(settled - time.time(), _SETTLED_SECONDS))
            lasting, digest = time.time() >= settled, self._read(path)
            if lasting and not self._closed.is_set():
                _remember(note, digest)
        self._unread[path] = 0
        return digest

    def _read(self, path: Path) -> str:
        digest, chunk = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
        try:
            with open(path, "rb", buffering=0) as file:
                while not self._closed.is_set() and (count := file.readinto(chunk)):
                    digest.update(chunk[:count])
                    self._unread[path] -= count
        except OSError as error:
            raise unreadable(path, error) from None
        return digest.hexdigest()


def _state(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise unreadable(path, error) from None


def _note(path: Path, state: os.stat_result) -> Path:
    """Where the digest is kept. Any write changes the file's ctime, and so this name."""
    key = (
        os.path.realpath(path),
        state.st_ino,
        state.st_size,
        state.st_mtime_ns,
        state.st_ctime_ns,
    )
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "cpuinfer", "digests", hashlib.sha256(ascii(key).encode()).hexdigest())


def _recall(note: Path) -> str:
    """Empty unless the note is whole and sound, so processes may write the same one at once."""
    with suppress(OSError, ValueError):
        if (text := note.read_text()) == _sealed(note, text[:64]):
            return text[:64]
    return ""


def _remember(note: Path, digest: str) -> None:
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(_sealed(note, digest))


def _sealed(note: Path, digest: str) -> str:
    """With a checksum, since a damaged digest would silently give another fingerprint."""
    return f"{digest} {zlib.crc32((note.name + digest).encode()):08x}"
