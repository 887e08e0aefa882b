"""Packs matrices into panels: room for all first, so that their size is known, then the data."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np

from cpuinfer.errors import CpuinferError, MainModelError
from cpuinfer.kernels.layout import LANES, Element, padded
from cpuinfer.kernels.matmul.dots import Dot, basic_dot
from cpuinfer.kernels.matmul.formats import FORMATS, Format, Precision
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.kernels.matmul.matrix import PackedMatrix, make_matrix
from cpuinfer.kernels.matmul.packing import Quantize, Round, Slab
from cpuinfer.kernels.matmul.rotation import signs
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.runtime.memory import Arena
from cpuinfer.kernels.runtime.plan import Operation, Plan
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.model.weights.packed_file import Region
from cpuinfer.model.weights.tensors import AnyMatrix, BlockMatrix, Matrix, QuantizedMatrix

# A dtype -> that of the matrices whose errors reach the logits undamped, or choose an expert.
HIGH_PRECISION_DTYPES = {"int4": "int8", "w8a8": "int8"}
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
_CHUNK_WEIGHTS = 2 << 20  # The most that a thread reads at a time,
_ALL_CHUNKS_WEIGHTS = 64 << 20  # and all of them together.


class MatrixSlice(NamedTuple):
    """Some outputs of a matrix. They start a new panel."""

    matrix: AnyMatrix
    rows: range

    @property
    def panels(self) -> int:
        return padded(len(self.rows)) // LANES


class Storage(NamedTuple):
    """A format and its group size. Matrices that agree in this can be packed together."""

    format: Format
    group: int


def storage(matrix: AnyMatrix, dtype: str) -> Storage:
    if isinstance(matrix, Matrix):
        return Storage(FORMATS[dtype], FORMATS[dtype].group_for(matrix.shape[1]))
    if isinstance(matrix, BlockMatrix):
        return Storage(BLOCK_FORMATS[matrix.kind], *BLOCK_FORMATS[matrix.kind].groups)
    format = FORMATS[f"given-{matrix.code}"]
    if dtype == "w8a8":
        format = FORMATS.get(f"{format.name}-a8", format)
    # A wider group is stored as several with the same scale, which changes no weight.
    whole_row = matrix.group >= matrix.shape[1]
    return Storage(format, next(g for g in format.groups if whole_row or matrix.group % g == 0))


class _Job(NamedTuple):
    part: MatrixSlice
    storage: Storage
    out: np.ndarray  # [panels, bytes]
    gain: np.ndarray | None

    def chunks(self, weights: int) -> Iterator["_Job"]:
        matrix, rows = self.part
        step = padded(max(matrix.least_rows, weights // matrix.shape[1]))
        for start in range(0, len(rows), step):
            out = self.out[start // LANES : (start + step) // LANES]
            yield self._replace(part=MatrixSlice(matrix, rows[start : start + step]), out=out)

    def pack(self, pool: Pool) -> None:
        matrix, rows = self.part
        if isinstance(matrix, QuantizedMatrix):
            _keep_codes(matrix, rows, self.storage, self.out)
        elif isinstance(matrix, BlockMatrix):
            _keep_blocks(matrix, rows, self.out)
        else:
            _convert(pool, matrix, rows, self.storage, self.out, self.gain)


class Loader:
    """Reserves and packs weights. `choose` gives a format's instruction; else it is basic."""

    def __init__(
        self,
        instruction_set: str,
        choose: Callable[[Format], Dot] | None = None,
        *,
        experts_on_disk: bool = False,
    ) -> None:
        self.instruction_set = instruction_set
        self.experts_on_disk = experts_on_disk  # Routed ones are read from a `PackedFile`.
        self.layout: list[object] = []  # With the checkpoint, it decides every packed byte.
        self.dots: dict[Format, Dot] = {}  # Of the formats in use.
        self._choose = choose or (lambda format: basic_dot(format, instruction_set))
        self._arena, self._expert_arena = Arena(), Arena()
        self._jobs: list[_Job] = []

    @property
    def bytes(self) -> int:
        return self._arena.used + self.expert_bytes

    @property
    def expert_bytes(self) -> int:
        return self._expert_arena.used

    @property
    def resident_bytes(self) -> int:
        return self._arena.used if self.experts_on_disk else self.bytes

    @property
    def regions(self) -> list[Region]:
        resident = [Region(memory, False) for memory in self._arena.regions]
        return resident + [Region(memory, True) for memory in self._expert_arena.regions]

    def dot(self, format: Format) -> Dot:
        if format not in self.dots:
            self.dots[format] = self._choose(format)
        return self.dots[format]

    def reserve(
        self,
        experts: Sequence[Sequence[MatrixSlice]],
        dtype: str,
        *,
        gated: bool = False,
        gain: np.ndarray | None = None,
        routed: bool = False,
    ) -> PackedMatrix:
        """Reserve a matrix per expert, with its parts side by side or, if gated, alternating.

        `gain` is the weight of the norm before it, which tells the quantiser what inputs matter.
        """
        first = experts[0][0].matrix
        shared, inputs = storage(first, dtype), first.shape[1]
        format, group = shared
        method = Method(self.dot(format).arranged(format), self.dot(format))
        panel_bytes = method.format.panel_bytes(inputs, group)
        shape = (len(experts), sum(part.panels for part in experts[0]), panel_bytes)
        arena = self._expert_arena if routed else self._arena
        data = arena.take(math.prod(shape)).reshape(shape)
        parts_read = [(part.matrix.name, part.rows) for part in experts[0]]
        self.layout.append((parts_read, shape, gated, method.key))
        for parts, panels in zip(experts, data, strict=True):
            start = 0
            for index, part in enumerate(parts):
                if storage(part.matrix, dtype) != shared:
                    raise CpuinferError(
                        f"{first.name} and {part.matrix.name} are quantised differently, "
                        "which is not supported among the experts of a layer"
                    )
                out = panels[index::2] if gated else panels[start : start + part.panels]
                self._jobs.append(_Job(part, Storage(method.format, group), out, gain))
                start += part.panels
        return make_matrix(data, inputs, group, method)

    def fill(self, pool: Pool, advance: Callable[[float], None]) -> None:
        """Read and pack everything reserved, on as many threads as the pool has.

        Each takes a few megabytes at a time. Reads, NumPy and kernels all release the GIL.
        """
        weights = min(_CHUNK_WEIGHTS, _ALL_CHUNKS_WEIGHTS // len(pool.cores))
        chunks = [chunk for job in self._jobs for chunk in job.chunks(weights)]
        per_thread = threading.local()

        def pack(chunk: _Job) -> int:
            if not hasattr(per_thread, "pool"):
                per_thread.pool = Pool(pool.cores[:1], pinned=False)
            chunk.pack(per_thread.pool)
            return chunk.out.size

        threads = ThreadPoolExecutor(min(len(pool.cores), _most_at_once(chunks)), "loading")
        try:
            for size in threads.map(pack, chunks):
                advance(size)
        finally:
            threads.shutdown(cancel_futures=True)


def _most_at_once(chunks: Sequence[_Job]) -> int:
    """Count the chunks that fit in memory at once. Those stored by columns are larger."""
    weights = sum(len(chunk.part.rows) * chunk.part.matrix.shape[1] for chunk in chunks)
    return max(1, _ALL_CHUNKS_WEIGHTS * len(chunks) // max(1, weights))


def _convert(
    pool: Pool,
    matrix: Matrix,
    rows: range,
    target: Storage,
    out: np.ndarray,
    gain: np.ndarray | None,
) -> None:
    inputs = matrix.shape[1]
    source = np.ascontiguousarray(matrix.read(rows.start, rows.stop), matrix.dtype)
    if len(rows) % LANES or inputs % LANES:
        source = np.pad(source, ((0, -len(rows) % LANES), (0, -inputs % LANES)))
    faults = np.zeros(len(out), np.int64)
    slab = Slab(
        source=source,
        element=_ELEMENTS[matrix.dtype],
        stride=source.shape[1],
        inputs=inputs,
        panels=len(out),
        out=out,
        panel_bytes=out.strides[0],
        faults=faults,
    )
    pool.run(Plan([_packer(slab, target, gain)]))
    if faults.any():
        if not np.isfinite(source.astype(np.float32)).all():
            raise CpuinferError(f"{matrix.name} holds a NaN or an infinity; the file is damaged")
        raise MainModelError(f"{matrix.name} holds weights beyond fp16's range", "use --dtype bf16")


def _packer(slab: Slab, target: Storage, gain: np.ndarray | None) -> Operation:
    format, group = target
    if not group:
        flushed = format.precision == Precision.BF16
        return Round(slab=slab, code=format.code, fields=format.fields, flushed=flushed)
    importance = np.ones(slab.inputs + group, np.float32)
    if gain is not None and gain.any() and not format.rotated:
        relative = gain / np.abs(gain).max()
        importance = relative * relative + np.float32(1e-4)
    trials = np.array(_TRIALS[format.code], np.float32)
    return Quantize(
        slab=slab,
        bits=format.code.bits,
        group=group,
        code_bytes=format.code_bytes(group),
        group_bytes=format.panel_bytes(group, group),
        signs=signs(group) if format.rotated else None,
        importance=importance,
        trials=trials,
        trial_count=len(trials),
    )


def _keep_codes(matrix: QuantizedMatrix, rows: range, target: Storage, out: np.ndarray) -> None:
    codes, scales, offsets = matrix.read(rows.start, rows.stop)
    if not (np.isfinite(scales).all() and np.isfinite(offsets).all()):
        raise CpuinferError(f"{matrix.name} has a NaN or an infinite scale; the file is damaged")
    if target.format.code == Element.FP8 and ((codes & 0x7F) == 0x7F).any():
        raise CpuinferError(f"{matrix.name} holds a NaN; the file is damaged")
    groups = np.arange(0, matrix.shape[1], target.group) // matrix.group
    more_rows = (0, len(out) * LANES - len(rows))
    codes = np.pad(codes, (more_rows, (0, len(groups) * target.group - matrix.shape[1])))
    scales, offsets = (np.pad(x[:, groups], (more_rows, (0, 0))) for x in (scales, offsets))
    target.format.pack(codes, scales, offsets, out)


def _keep_blocks(matrix: BlockMatrix, rows: range, out: np.ndarray) -> None:
    format, stored = BLOCK_FORMATS[matrix.kind], matrix.read(rows.start, rows.stop)
    if more := len(out) * LANES - len(rows):
        stored = np.pad(stored, ((0, more), (0, 0)))
    if not format.is_finite(stored):
        raise CpuinferError(f"{matrix.name} has a NaN or an infinite scale; the file is damaged")
    format.interleave(stored, out)
