"""Finds a large embedding table that stays on disk: one tensor, or several with some rows each."""

from collections.abc import Callable, Sequence
from itertools import count, takewhile

import ml_dtypes
import numpy as np

from cpuinfer.checkpoint.files.stored import FLOATS, DiskArray, TensorFiles
from cpuinfer.checkpoint.files.versions import HeldFile
from cpuinfer.model.weights.tensors import DiskTable, TablePart

_FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


def find_table(store: TensorFiles, module: str, shape: tuple[int, ...]) -> Callable[[], DiskTable]:
    """Checks a table's tensors, and returns what opens them. -1 rows means any number."""
    names = takewhile(store.has_module, (f"{module}.shard_{index}" for index in count()))
    parts = [store.weight(name) for name in list(names) or [module]]
    lengths = [sum(part.shape[:1]) for part in parts]
    rows, width = shape
    each = max(lengths)
    last = (rows if rows >= 0 else max(sum(lengths), 1)) - each * (len(parts) - 1)
    dtype = parts[0].expect(parts[0].shape, *FLOATS.values(), _FP8).dtype
    for part in parts:
        part.expect((last if part is parts[-1] else each, width), dtype)
    scale = store[module + ".weight_scale"].expect((1,)).finite()[0] if dtype == _FP8 else 1
    return lambda: open_table(parts, float(scale))


def open_table(parts: Sequence[DiskArray], scale: float = 1.0) -> DiskTable:
    files = {version: HeldFile(version) for version in {part.file for part in parts}}
    opened = [TablePart(files[part.file], part.offset, part.shape[0]) for part in parts]
    return DiskTable(opened, parts[0].dtype, parts[0].shape[1], scale)
