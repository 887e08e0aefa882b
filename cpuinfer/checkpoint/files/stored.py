"""Arrays that stay on disk. Reads go into fresh arrays, so the file never counts as resident."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from cpuinfer.checkpoint.files.versions import FileVersion
from cpuinfer.errors import CpuinferError

FLOATS = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
_WEIGHT_SUFFIXES = (".weight", "", ".qweight", ".weight_packed")
# Columns cost a system call for each row. With this many at a time, their own bytes cost more.
LEAST_COLUMNS = 1024
_TRANSPOSED_ROWS = 64  # Few enough to stay in the cache while they are transposed.


@dataclass(frozen=True)
class DiskArray:
    """A row-major, little-endian array at `offset` in a file."""

    name: str
    file: FileVersion
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def expect(self, shape: tuple[int, ...], *dtypes: np.dtype) -> "DiskArray":
        """Checks its shape and its type (by default, any float), and returns it."""
        dtypes = dtypes or tuple(FLOATS.values())
        if self.dtype not in dtypes:
            wanted = " or ".join(dtype.name for dtype in dtypes)
            raise CpuinferError(f"tensor {self.name} is {self.dtype.name}, not {wanted}")
        if self.shape != shape:
            raise CpuinferError(
                f"tensor {self.name} has shape {list(self.shape)}, "
                f"but the model's config implies {list(shape)}"
            )
        return self

    def at(self, index: int) -> "DiskArray":
        """Returns one entry of the first axis, still on disk."""
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return replace(self, name=f"{self.name}[{index}]", offset=offset, shape=self.shape[1:])

    def whole(self) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        with self.file.open() as file:
            self._fill(file.fileno(), _bytes(out), self.offset)
        return out

    def finite(self) -> np.ndarray:
        """Reads all of it as float32, and refuses NaN and infinity."""
        values = self.whole().astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise CpuinferError(f"tensor {self.name} holds NaN or infinity; the file is damaged")
        return values

    def rows(self, start: int, stop: int) -> np.ndarray:
        assert 0 <= start <= stop <= self.shape[0]
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:])).whole()

    def columns(self, start: int, stop: int) -> np.ndarray:
        """Reads [:, start:stop] of a matrix, and no other byte."""
        height, width = self.shape
        assert 0 <= start <= stop <= width
        if stop - start == width:
            return self.whole()
        out = np.empty((height, stop - start), self.dtype)
        stride, size = width * self.dtype.itemsize, (stop - start) * self.dtype.itemsize
        view = _bytes(out)
        first = self.offset + start * self.dtype.itemsize
        with self.file.open() as file:
            for row in range(height):
                self._fill(file.fileno(), view[row * size : (row + 1) * size], first + row * stride)
        return out

    def transposed(self, start: int, stop: int) -> np.ndarray:
        """Reads rows start:stop of a matrix's transpose, into a contiguous array."""
        columns = self.columns(start, stop)
        out = np.empty(columns.shape[::-1], self.dtype)
        for row in range(0, len(columns), _TRANSPOSED_ROWS):
            out[:, row : row + _TRANSPOSED_ROWS] = columns[row : row + _TRANSPOSED_ROWS].T
        return out

    def _fill(self, file: int, view: memoryview, offset: int) -> None:
        while view:
            count = os.preadv(file, [view], offset)
            if not count:
                raise CpuinferError(f"{self.path} ends inside {self.name}; download it again")
            view, offset = view[count:], offset + count


class TensorFiles:
    """A checkpoint's tensors by name. It notes which were asked for."""

    def __init__(self, tensors: Mapping[str, DiskArray], source: str) -> None:
        self._tensors, self._source = tensors, source
        self.unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> DiskArray:
        if name not in self._tensors:
            raise CpuinferError(f"{self._source} has no tensor {name}, which its config calls for")
        self.unused.discard(name)
        return self._tensors[name]

    def weight(self, module: str) -> DiskArray:
        return self[module if module in self else module + ".weight"]

    def has_module(self, module: str) -> bool:
        return any(module + suffix in self for suffix in _WEIGHT_SUFFIXES)

    def entry(self, index: int, count: int) -> "TensorFiles":
        """Returns one expert's view of the tensors whose first axis runs over `count` experts."""
        return _View(
            self, lambda stack: stack.expect((count, *stack.shape[1:]), stack.dtype).at(index)
        )

    def transposed(self) -> "TensorFiles":
        """Returns a view in which each matrix is transposed."""
        return _View(
            self,
            lambda array: _Transposed(
                array.name, array.file, array.offset, array.shape[::-1], array.dtype
            ),
        )


class _View(TensorFiles):
    def __init__(self, whole: TensorFiles, change: Callable[[DiskArray], DiskArray]) -> None:
        vars(self).update(vars(whole))
        self._whole, self._change = whole, change

    def __getitem__(self, name: str) -> DiskArray:
        return self._change(self._whole[name])


class _Transposed(DiskArray):
    """A matrix that is stored column by column, and is read only by `rows`."""

    def rows(self, start: int, stop: int) -> np.ndarray:
        stored = DiskArray(self.name, self.file, self.offset, self.shape[::-1], self.dtype)
        return stored.transposed(start, stop)


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
