"""Finds where each tensor lies in safetensors files.

The headers are parsed here because the safetensors library gives no file offsets, and the pages
that it maps count as resident memory.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from cpuinfer.checkpoint.files.stored import DiskArray
from cpuinfer.checkpoint.files.text import refuse_pointer, require_size
from cpuinfer.checkpoint.files.versions import FileVersion
from cpuinfer.errors import CpuinferError

_HEADER_LIMIT = 100_000_000  # The format's own.
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_headers(files: Iterable[Path | FileVersion]) -> dict[str, DiskArray]:
    """Lists the tensors. As in transformers, the last file that has one wins, over any index."""
    versions = (FileVersion.of(file) if isinstance(file, Path) else file for file in files)
    return {tensor.name: tensor for version in versions for tensor in _read_header(version)}


def _read_header(version: FileVersion) -> list[DiskArray]:
    with version.open(buffering=-1) as file:
        return parse_header(version, file)


def parse_header(version: FileVersion, file: BinaryIO) -> list[DiskArray]:
    """Parses the header of `version`, whose bytes `file` reads."""
    path, size = version.path, version.size
    damaged = CpuinferError(f"{path} is not a safetensors file, or is damaged; download it again")
    try:
        first = file.read(64)
        refuse_pointer(path, first)
        length = int.from_bytes(first[:8], "little")
        if length > _HEADER_LIMIT:
            raise damaged
        require_size(path, size, 8 + length)
        file.seek(8)
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = [_entry(version, 8 + length, name, entry) for name, entry in header.items()]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged from None
    end = 8 + length
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise damaged
        end += tensor.nbytes
    require_size(path, size, end)
    return tensors


def _entry(file: FileVersion, data_start: int, name: str, entry: dict[str, Any]) -> DiskArray:
    start, stop = entry["data_offsets"]
    shape = tuple(entry["shape"])
    if entry["dtype"] not in _DTYPES:
        raise CpuinferError(f"tensor {name} has type {entry['dtype']!r}, which is not supported")
    if not all(type(number) is int and number >= 0 for number in (start, stop, *shape)):
        raise ValueError(name)
    tensor = DiskArray(name, file, data_start + start, shape, np.dtype(_DTYPES[entry["dtype"]]))
    if tensor.nbytes != stop - start:
        raise ValueError(name)
    return tensor
