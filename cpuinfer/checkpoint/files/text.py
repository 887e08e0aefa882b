"""Small text files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from cpuinfer.errors import CpuinferError

LFS_POINTER = b"version https://git-lfs"


def unreadable(path: Path, error: OSError) -> CpuinferError:
    return CpuinferError(f"cannot read {path}: {error.strerror or error}")


def refuse_pointer(path: Path, first_bytes: bytes) -> None:
    """Refuse the stand-in that a clone without Git LFS leaves in place of a large file."""
    if first_bytes.startswith(LFS_POINTER):
        raise CpuinferError(
            f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
        )


def read_text(path: Path) -> str:
    """The file's text without a byte order mark, and with every line ending in LF."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_pointer(path, data)
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise CpuinferError(f"{path} is not UTF-8 text (at byte {error.start})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CpuinferError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CpuinferError(f"{path} must hold a JSON object")
    return value
