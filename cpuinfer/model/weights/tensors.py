"""Tensors by the role that they play: what blocks ask for, and what a checkpoint gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from cpuinfer.model.weights.shard import Split


class MatrixSpec(NamedTuple):
    """A matrix that is packed for products."""

    outputs: int
    inputs: int
    split: Split | None = Split()
    bias: bool = False
    experts: int = 0  # If any, each has such a matrix.
    after: str | None = None  # The norm before it, whose weight tells the quantiser what matters.
    high_precision: bool = False  # Its errors reach the logits undamped, or change the experts.
    rotary: range = range(0)  # The dimensions of each head that RoPE rotates.
    adaptable: bool = True  # It is multiplied as it is, by the rows of tokens.

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (self.experts, self.outputs) if self.experts else (self.outputs,)


class ArraySpec(NamedTuple):
    """A small tensor that every rank reads whole, such as a norm's weight."""

    shape: tuple[int, ...]
    bias: bool = False
    on_disk: bool = False  # It is large instead, and stays in its file. It may have -1 rows: any.
    integers: bool = False


Table = Mapping[str, MatrixSpec | ArraySpec]  # By role. A role occurs once in a layer.


@dataclass(frozen=True)
class Matrix:
    """A matrix [outputs, inputs] of float32, float16 or bfloat16, read a few rows at a time."""

    name: str  # As in the file, for messages.
    shape: tuple[int, int]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]  # Rows start:stop, with any strides.
    least_rows: int = 1  # Fewer at a time are slow to read.


class Codes(NamedTuple):
    """Rows of a quantised matrix: weight = code * scale + offset, by group of inputs."""

    codes: np.ndarray  # uint8 [rows, inputs]: unsigned integers, or the bytes of float8_e4m3fn
    scales: np.ndarray  # float32 [rows, ceil(inputs / group)]
    offsets: np.ndarray  # float32, as scales


@dataclass(frozen=True)
class QuantizedMatrix:
    name: str
    shape: tuple[int, int]
    code: Literal["int4", "int8", "fp8"]
    group: int  # A multiple of 16, or all the inputs.
    read: Callable[[int, int], Codes]
    least_rows: int = 1


@dataclass(frozen=True)
class BlockMatrix:
    """A matrix in one of GGUF's quantised types. Its rows are whole blocks."""

    name: str
    shape: tuple[int, int]
    kind: str  # As GGUF names it: a key of `BLOCK_FORMATS`.
    read: Callable[[int, int], np.ndarray]  # uint8 [rows, bytes of a row], as GGUF stores them.
    least_rows: int = 1


def with_row_scales(rows: np.ndarray, scale: float | np.float32) -> np.ndarray:
    """Append a tensor's scale to each row of blocks, as a `BlockMatrix` of NVFP4 gives them."""
    return np.hstack([rows, np.full((len(rows), 1), scale, np.float32).view(np.uint8)])


AnyMatrix = Matrix | QuantizedMatrix | BlockMatrix
M = TypeVar("M", bound=AnyMatrix)


def picked(matrix: M, rows: range | np.ndarray) -> M:
    """Return these rows of a matrix, in this order. A read also reads the rows in between."""

    def read(start: int, stop: int) -> Any:
        wanted = rows[start:stop]
        if isinstance(wanted, range):
            first, last = wanted.start, wanted[-1]
            offsets = slice(None, None, wanted.step)
        else:
            first, last = int(wanted.min()), int(wanted.max())
            offsets = wanted - first
        block = matrix.read(first, last + 1)
        if isinstance(block, Codes):
            return Codes(*(part[offsets] for part in block))
        return block[offsets]

    changes: dict[str, Any] = {"shape": (len(rows), matrix.shape[1]), "read": read}
    return replace(matrix, **changes)


class TableFile(Protocol):
    """An open file from which kernels read rows."""

    path: Path
    descriptor: int

    def check(self) -> None:
        """Raises if its contents may have changed since it was opened."""


class TablePart(NamedTuple):
    file: TableFile
    offset: int
    rows: int


class DiskTable(NamedTuple):
    """A table's rows, unchecked, as floats or GGUF blocks. Only the last part may be shorter."""

    parts: Sequence[TablePart]
    dtype: np.dtype
    columns: int  # Elements of `dtype` in a row.
    scale: float = 1.0  # Of FP8 codes, and NVFP4's weights.


class Tensors(Protocol):
    """The source of all tensors that a model's tables list. Outside layers, `layer` is None."""

    def matrix(
        self, role: str, layer: int | None = None, expert: int | None = None
    ) -> AnyMatrix: ...

    def array(self, role: str, layer: int | None = None) -> np.ndarray:
        """Return a small tensor, as finite float32 or as int64."""

    def disk_table(self, role: str, layer: int | None = None) -> DiskTable: ...

    def bias(self, role: str, layer: int | None = None) -> np.ndarray:
        """Return a tensor's bias, as finite float32."""
