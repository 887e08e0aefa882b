"""Which safetensors files hold a checkpoint, and where each tensor lies in them.

The headers are parsed here because the safetensors library gives no file offsets, and the pages
that it maps count as resident memory.
"""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from cpuinfer.checkpoint.files.stored import Stored
from cpuinfer.checkpoint.files.text import read_json, refuse_pointer, unreadable
from cpuinfer.errors import CpuinferError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_HEADER_LIMIT = 100_000_000  # The format's own.
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CONVERT = (
    "import sys, transformers as t; _, old, new = sys.argv; "
    "t.AutoModelForCausalLM.from_pretrained(old).save_pretrained(new); "
    "t.AutoTokenizer.from_pretrained(old).save_pretrained(new)"
)


def shard_names(folder: Path, names: Collection[str], source: str) -> list[str]:
    """The weight files among `names`, the files of `source`. An index is read from `folder`."""
    if SINGLE in names:
        return [SINGLE]
    if INDEX in names:
        return _indexed(folder / INDEX)
    found = sorted(n for n in names if n.endswith(".safetensors") and "/" not in n)
    if len(found) == 1 or (found and all(re.search(r"-\d+-of-\d+\.", n) for n in found)):
        return found
    if found:
        raise CpuinferError(f"{source} has several safetensors files, but no {SINGLE} or {INDEX}")
    if any(re.fullmatch(r"pytorch_model.*\.bin|.*\.(pt|pth)", name) for name in names):
        raise CpuinferError(
            f"{source} has only pickled weights, which can run code when read; with torch and "
            f'transformers installed, convert them: python -c "{_CONVERT}" '
            f"{shlex.quote(source)} converted"
        )
    gguf = " (GGUF is not supported)" if any(name.endswith(".gguf") for name in names) else ""
    raise CpuinferError(f"{source} has no weights in safetensors files{gguf}")


def _indexed(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise CpuinferError(f"{index} has no weight_map")
    for name in places.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CpuinferError(f"{index} names {name!r}, which is not a file in its folder")
    return sorted(set(places.values()))


def weight_files(folder: Path) -> tuple[Path, ...]:
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise unreadable(folder, error) from None
    paths = tuple(folder / name for name in shard_names(folder, names, str(folder)))
    for path in paths:
        if not os.path.isfile(path):
            raise CpuinferError(f"{path} is missing; download the checkpoint again")
    return paths


def read_headers(paths: Iterable[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in paths:
        for tensor in _read_header(path):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise CpuinferError(f"tensor {tensor.name} is in both {first.path} and {path.name}")
    return tensors


def _read_header(path: Path) -> list[Stored]:
    damaged = CpuinferError(f"{path} is not a safetensors file, or is damaged; download it again")
    try:
        with open(path, "rb") as file:
            size, first = os.fstat(file.fileno()).st_size, file.read(64)
            refuse_pointer(path, first)
            length = int.from_bytes(first[:8], "little")
            if length > _HEADER_LIMIT:
                raise damaged
            _require_size(path, size, 8 + length)
            file.seek(8)
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = [_entry(path, 8 + length, name, entry) for name, entry in header.items()]
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged from None
    end = 8 + length
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise damaged
        end += tensor.nbytes
    _require_size(path, size, end)
    return tensors


def _entry(path: Path, data_start: int, name: str, entry: dict[str, Any]) -> Stored:
    (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
    if entry["dtype"] not in _DTYPES:
        raise CpuinferError(f"tensor {name} has type {entry['dtype']!r}, which is not supported")
    if not all(type(number) is int and number >= 0 for number in (start, stop, *shape)):
        raise ValueError(name)
    tensor = Stored(name, path, data_start + start, shape, np.dtype(_DTYPES[entry["dtype"]]))
    if tensor.nbytes != stop - start:
        raise ValueError(name)
    return tensor


def _require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CpuinferError(
            f"{path} is cut off: it has {size:,} bytes and needs at least {needed:,}; "
            "delete it and download it again"
        )
