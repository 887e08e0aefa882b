"""Reads small text and JSON files, and words the errors for files that cannot be read."""

import json
from pathlib import Path
from typing import Any

from cpuinfer.errors import CpuinferError

LFS_POINTER = b"version https://git-lfs"


def unreadable(path: Path, error: OSError) -> CpuinferError:
    return CpuinferError(f"cannot read {path}: {error.strerror or error}")


def refuse_pointer(path: Path, first_bytes: bytes) -> None:
    """Refuses the stand-in that a clone without Git LFS leaves in place of a large file."""
    if first_bytes.startswith(LFS_POINTER):
        raise CpuinferError(
            f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
        )


def require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CpuinferError(
            f"{path} is cut off: it has {size:,} bytes and needs at least {needed:,}; "
            "delete it and download it again"
        )


def read_text(path: Path) -> str:
    """Reads a UTF-8 file without its byte order mark, and with every line ending in LF."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeDecodeError as error:
        raise CpuinferError(
            f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8"
        ) from None
    refuse_pointer(path, text[:64].encode())
    return text


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CpuinferError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise CpuinferError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}")
    return value
