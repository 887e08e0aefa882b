"""Packs matrices into panels: room for all first, so that their size is known, then the data."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import INT4_WEIGHTS, INT8_WEIGHTS, LANES, Element, WeightFormat, padded
from cpuinfer.kernels.matmul.linear import Weights, make_weights
from cpuinfer.kernels.matmul.packing import Batch, Quantize, Round, pack_codes
from cpuinfer.kernels.runtime.memory import Arena
from cpuinfer.kernels.runtime.plan import Operation, Plan
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.model.tensors import Matrix, QuantizedMatrix

FORMATS = {
    "fp16": WeightFormat(Element.FP16),
    "bf16": WeightFormat(Element.BF16),
    "int8": INT8_WEIGHTS,
    "int4": INT4_WEIGHTS,
}
CODES = {"int4": Element.UINT4, "int8": Element.UINT8, "fp8": Element.FP8}
_ELEMENTS = {
    np.dtype(np.float32): Element.FP32,
    np.dtype(np.float16): Element.FP16,
    np.dtype(ml_dtypes.bfloat16): Element.BF16,
}
# How far in the two ends of a group's range are tried, in steps of the plain grid.
_TRIALS = {
    Element.UINT8: [(0, 0)],
    Element.UINT4: [(low, high) for low in (-0.2, 0.2, 0.6) for high in (-0.2, 0.2, 0.6)],
}
_WIDEST_GROUP = 128
_CHUNK_WEIGHTS = 4 << 20


class Part(NamedTuple):
    """Some outputs of a matrix. They start a new panel."""

    matrix: Matrix | QuantizedMatrix
    rows: range

    @property
    def panels(self) -> int:
        return padded(len(self.rows)) // LANES


class _Job(NamedTuple):
    part: Part
    layout: WeightFormat
    out: np.ndarray  # [panels, bytes]
    gain: np.ndarray | None


class Loader:
    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self.layouts: set[WeightFormat] = set()
        self._arena = Arena()
        self._jobs: list[_Job] = []

    @property
    def bytes(self) -> int:
        return self._arena.used

    def reserve(
        self,
        experts: Sequence[Sequence[Part]],
        dtype: str,
        *,
        gated: bool = False,
        gain: np.ndarray | None = None,
    ) -> Weights:
        """One matrix per expert, each its parts side by side, or with their panels alternating.

        `gain` is the weight of the norm before it, which tells the quantiser what inputs matter.
        """
        first = experts[0][0].matrix
        layout, inputs = _layout(first, dtype), first.shape[1]
        self.layouts.add(layout)
        shape = (len(experts), sum(part.panels for part in experts[0]), layout.panel_bytes(inputs))
        data = self._arena.take(math.prod(shape)).reshape(shape)
        for parts, panels in zip(experts, data, strict=True):
            start = 0
            for index, part in enumerate(parts):
                if _layout(part.matrix, dtype) != layout:
                    raise CpuinferError(
                        f"{first.name} and {part.matrix.name} are quantised differently, "
                        "which is not supported for matrices that share an input"
                    )
                out = panels[index::2] if gated else panels[start : start + part.panels]
                self._jobs.append(_Job(part, layout, out, gain))
                start += part.panels
        return make_weights(data, shape[1], inputs, layout, self.instruction_set)

    def fill(self, pool: Pool, advance: Callable[[float], None]) -> None:
        """Read and pack everything reserved, a few megabytes at a time."""
        jobs, self._jobs = self._jobs, []
        for (matrix, rows), layout, out, gain in jobs:
            step = padded(max(matrix.least_rows, _CHUNK_WEIGHTS // matrix.shape[1]))
            for start in range(0, len(rows), step):
                chunk = rows[start : start + step]
                target = out[start // LANES : (start + step) // LANES]
                if isinstance(matrix, QuantizedMatrix):
                    _keep_codes(matrix, chunk, layout, target)
                else:
                    _convert(pool, matrix, chunk, layout, target, gain)
                advance(target.size)


def _layout(matrix: Matrix | QuantizedMatrix, dtype: str) -> WeightFormat:
    if isinstance(matrix, Matrix):
        return FORMATS[dtype]
    # A wider group is stored as several with the same scale, which changes no weight.
    whole_row = matrix.group >= matrix.shape[1]
    group = _WIDEST_GROUP if whole_row else math.gcd(matrix.group, _WIDEST_GROUP)
    return WeightFormat(CODES[matrix.code], group, Element.FP32)


def _convert(
    pool: Pool,
    matrix: Matrix,
    rows: range,
    layout: WeightFormat,
    out: np.ndarray,
    gain: np.ndarray | None,
) -> None:
    inputs = matrix.shape[1]
    # Rows a power of two apart would share cache sets while the kernel reads down 16 of them.
    source = np.empty((len(out) * LANES, padded(inputs) | 2 * LANES), matrix.dtype)
    source[: len(rows), :inputs] = matrix.read(rows.start, rows.stop)
    source[len(rows) :] = 0
    faults = np.zeros(len(out), np.int64)
    batch = Batch(
        source=source,
        element=_ELEMENTS[matrix.dtype],
        stride=source.shape[1],
        inputs=inputs,
        panels=len(out),
        out=out,
        panel_bytes=out.strides[0],
        faults=faults,
    )
    pool.run(Plan([_packer(batch, layout, gain)]))
    if faults.any():
        if not np.isfinite(source[:, :inputs].astype(np.float32)).all():
            raise CpuinferError(f"{matrix.name} holds a NaN or an infinity; the file is damaged")
        raise CpuinferError(f"{matrix.name} holds weights beyond fp16's range; use --dtype bf16")


def _packer(batch: Batch, layout: WeightFormat, gain: np.ndarray | None) -> Operation:
    if not layout.group:
        return Round(batch=batch, code=layout.code)
    importance = np.ones(batch.inputs, np.float32)
    if gain is not None and gain.any():
        relative = gain / np.abs(gain).max()
        importance = relative * relative + np.float32(1e-4)
    trials = np.array(_TRIALS[layout.code], np.float32)
    return Quantize(
        batch=batch,
        bits=layout.code.bits,
        group=layout.group,
        importance=importance,
        trials=trials,
        trial_count=len(trials),
    )


def _keep_codes(
    matrix: QuantizedMatrix, rows: range, layout: WeightFormat, out: np.ndarray
) -> None:
    codes, scales, offsets = matrix.read(rows.start, rows.stop)
    if not (np.isfinite(scales).all() and np.isfinite(offsets).all()):
        raise CpuinferError(f"{matrix.name} has a NaN or an infinite scale; the file is damaged")
    if layout.code == Element.FP8 and ((codes & 0x7F) == 0x7F).any():
        raise CpuinferError(f"{matrix.name} holds a NaN; the file is damaged")
    groups = np.arange(0, matrix.shape[1], layout.group) // matrix.group
    more_rows = (0, len(out) * LANES - len(rows))
    codes = np.pad(codes, (more_rows, (0, len(groups) * layout.group - matrix.shape[1])))
    scales, offsets = (np.pad(x[:, groups], (more_rows, (0, 0))) for x in (scales, offsets))
    pack_codes(layout, codes, scales, offsets, out)
