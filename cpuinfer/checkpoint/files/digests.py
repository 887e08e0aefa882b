"""Computes the SHA-256 of weight files, and caches it for as long as a file stays untouched."""

import hashlib
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from cpuinfer.checkpoint.files.versions import FileVersion
from cpuinfer.kernels.runtime import cache
from cpuinfer.terminal import progress

_CHUNK_BYTES = 1 << 22
# File times are coarse: a file this young could change again and keep them.
_SETTLED_SECONDS = 2
_WORTH_SETTLING_BYTES = 1 << 27  # Waiting for such a file saves the next start from reading it.


class Hashing:
    """Hashes files in the background, a thread to each, unless their digests are cached."""

    def __init__(self, files: Iterable[FileVersion], threads: int) -> None:
        self._unread = {file: file.size for file in files}
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(threads, "hashing")
        self._digests = {file: self._threads.submit(self._find, file) for file in self._unread}

    def digests(self, quiet: bool = False) -> dict[FileVersion, str]:
        """Waits for each file's digest, in hex."""
        left = sum(self._unread.values())
        with progress("Fingerprinting", left, enabled=not quiet, unit="bytes") as advance:
            while wait(self._digests.values(), timeout=0.1).not_done:
                before, left = left, sum(self._unread.values())
                advance(before - left)
            advance(left)
        return {file: digest.result() for file, digest in self._digests.items()}

    def close(self) -> None:
        """Cancels the hashing that is not done."""
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def _find(self, file: FileVersion) -> str:
        name = hashlib.sha256(ascii((os.path.realpath(file.path), file.stamp)).encode()).hexdigest()
        folder = cache.cache_root() / "digests"
        if not (digest := cache.read(name, folder)):
            settled = file.ctime + _SETTLED_SECONDS
            if file.size > _WORTH_SETTLING_BYTES:
                self._closed.wait(min(settled - time.time(), _SETTLED_SECONDS))
            is_settled = time.time() >= settled
            digest = self._read(file)
            if is_settled and not self._closed.is_set():
                with suppress(OSError):
                    cache.write(name, digest, folder)
        self._unread[file] = 0
        return digest.hex()

    def _read(self, file: FileVersion) -> bytes:
        digest, chunk = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
        with file.open() as stream:
            while not self._closed.is_set() and (count := os.readv(stream.fileno(), [chunk])):
                digest.update(chunk[:count])
                self._unread[file] -= count
        return digest.digest()
