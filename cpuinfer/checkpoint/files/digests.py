"""SHA-256 of weight files, remembered for as long as a file stays untouched."""

import hashlib
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from cpuinfer.checkpoint.files.text import unreadable
from cpuinfer.terminal import progress

_CHUNK_BYTES = 1 << 22
# File times are coarse: a file this young could change again and keep them.
_SETTLED_SECONDS = 2


def file_digests(paths: Sequence[Path], *, quiet: bool = False) -> list[str]:
    """The hex digest of each file. Without a writable cache they are computed every time."""
    states = {path: _state(path) for path in paths}
    digests = {path: _recall(_note(path, state)) for path, state in states.items()}
    if missing := [path for path, digest in digests.items() if not digest]:
        total = sum(states[path].st_size for path in missing)
        with progress("Fingerprinting", total, enabled=not quiet, unit="bytes") as advance:
            for path in missing:
                settled = time.time() - states[path].st_ctime > _SETTLED_SECONDS
                digests[path] = _digest(path, advance)
                if settled:
                    _remember(_note(path, states[path]), digests[path])
    return [digests[path] for path in paths]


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


def _digest(path: Path, advance: Callable[[int], object]) -> str:
    digest, chunk = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
    try:
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(chunk):
                digest.update(chunk[:count])
                advance(count)
    except OSError as error:
        raise unreadable(path, error) from None
    return digest.hexdigest()
