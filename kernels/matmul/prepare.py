"""Rounds activations to a format's precision, and lays them out as its instruction takes them."""

from functools import cache, reduce

from llvmlite import ir
from numba import types

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.matmul.formats import Precision, flushed_bf16
from cpuinfer.kernels.matmul.integer_dots import Integers
from cpuinfer.kernels.matmul.matrix import PackedMatrix
from cpuinfer.kernels.matmul.rotation import rotated
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.ops.norm import Norm, norm_row
from cpuinfer.kernels.runtime.compiler import specialised
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row, row_tasks, task_rows
from cpuinfer.kernels.simd.emit import cast
from cpuinfer.kernels.simd.functions import ROUNDER, load_until
from cpuinfer.kernels.simd.native import (
    FLOATS,
    I32,
    I64,
    Bytes,
    Floats,
    address,
    as_floats,
    call,
    helper,
    primitive,
)
from cpuinfer.kernels.simd.vectors import (
    FLOATS16,
    Builder,
    Value,
    Vector,
    at_least,
    constant,
    fma,
    largest,
    load,
    magnitude,
    splat,
    store,
    total,
)

_NARROWEST_PART = 256
_FEWEST_PARTS = 4  # Fewer would save less than a barrier costs.
SMALLEST_RANGE = 1e-30
_FLOAT = ir.FloatType()
_ROUNDERS = constant(FLOATS16, ROUNDER)


class Prepare(Operation):
    """Rounds and lays out activations. Threads that outnumber the rows share each, by groups."""

    x: Rows
    out: Rows
    function: int
    group: int
    start: int  # The columns to round.
    stop: int
    part_width: int = 0

    def tasks(self, threads: int) -> int:
        return _cut(self, threads)

    def run(self, task: int, scratch: Bytes) -> None:
        rows, start, stop = _part(self, task)
        for index in task_rows(self.x, rows):
            _prepare_part(self, index, start, stop, as_floats(scratch))

    def scratch_bytes(self) -> int:
        return 4 * self.group


class NormAndPrepare(Operation):
    """Runs a `Norm` and then a `Prepare` on each row or part, while it is in this core's cache.

    Every part sums the whole row, so a norm in place keeps its rows whole.
    """

    norm: Norm
    prepare: Prepare

    def tasks(self, threads: int) -> int:
        in_place = address(self.norm.x.data) == address(self.norm.out.data)
        return _cut(self.prepare, 1 if in_place else threads)

    def run(self, task: int, scratch: Bytes) -> None:
        rows, start, stop = _part(self.prepare, task)
        for index in task_rows(self.norm.out, rows):
            norm_row(self.norm, index, start, stop, as_floats(scratch))
            _prepare_part(self.prepare, index, start, stop, as_floats(scratch))

    def scratch_bytes(self) -> int:
        return max(self.norm.scratch_bytes(), self.prepare.scratch_bytes())


@helper
def _cut(op: Prepare, threads: int) -> int:
    """Choose the width of a row's parts, and count the tasks."""
    width = op.stop - op.start
    if not width:
        return 0
    parts = min(threads // max(op.x.count[0], 1), width // _NARROWEST_PART)
    parts = parts if parts >= _FEWEST_PARTS else 1
    op.part_width = op.group * ceil_div(width, op.group * parts)
    return row_tasks(op.x) * ceil_div(width, op.part_width)


@helper
def _part(op: Prepare, task: int) -> tuple[int, int, int]:
    """Return a task's number among the tasks of whole rows, and its columns."""
    rows, part = divmod(task, ceil_div(op.stop - op.start, op.part_width))
    start = op.start + part * op.part_width
    return rows, start, min(op.stop, start + op.part_width)


@helper
def _prepare_part(op: Prepare, index: int, start: int, stop: int, spare: Floats) -> None:
    call(op.function, row(op.x, index), start, stop, spare, row(op.out, index))


def prepared_width(weights: PackedMatrix) -> int:
    """Count a prepared row's 32-bit words; 0 if the matrix takes activations as they are."""
    format, dot, _ = weights.method
    if weights.group:
        return weights.depth * format.block_groups * (weights.terms + weights.method.group_extras)
    return 0 if format.precision == Precision.FP32 else padded(weights.inputs) // dot.term_inputs


def prepare(x: Rows, out: Rows, weights: PackedMatrix, columns: range | None = None) -> Prepare:
    function, group = preparer(weights.method, weights.group), weights.group or LANES
    start, stop = (0, x.width) if columns is None else (columns.start, columns.stop)
    return Prepare(x=x, out=out, function=function, group=group, start=start, stop=stop)


@cache
def preparer(method: Method, group: int) -> int:
    """Return the address of a kernel that prepares part of a row, keeping a group in registers."""
    format, dot, _ = method
    size = group or LANES
    words = size // dot.term_inputs + (method.group_extras if group else 0)
    emit = _emit_floats if group else _emit_bf16
    if format.precision.peak:
        emit = _emit_integers

    @primitive(types.void, FLOATS, FLOATS)
    def put(builder: Builder, x: Value, out: Value) -> None:
        emit(builder, method, [load(builder, x, I64(k)) for k in range(0, size, LANES)], out)

    def prepare_part(x: Floats, first: int, stop: int, spare: Floats, out: Floats) -> None:
        for start in range(first, stop, size):
            values = x + start
            if start + size > stop:
                values = spare
                for k in range(0, size, LANES):
                    store(spare, k, _padded(x, start + k, stop))
            put(values, out + start // size * words)

    return specialised(prepare_part, f"{method.key} {group}", format, dot)


def _emit_bf16(builder: Builder, method: Method, xs: list[Value], out: Value) -> None:
    put_terms(builder, method, [flushed_bf16(builder, x) for x in xs], out)


def _emit_floats(builder: Builder, method: Method, xs: list[Value], out: Value) -> None:
    """Store a group's inputs, then their sum: its vectors in order, then the fixed tree."""
    extras = put_terms(builder, method, xs, out)
    builder.store(total(builder, reduce(builder.fadd, xs, FLOATS16(None))), extras)


def _emit_integers(builder: Builder, method: Method, xs: list[Value], out: Value) -> None:
    """Store a group as terms of integers, then their sum, then the value of one unit.

    A NaN or an infinity makes both a NaN, and with them every output of the row.
    """
    format, dot, _ = method
    xs = rotated(builder, xs) if format.rotated else xs
    peaks = constant(FLOATS16, SMALLEST_RANGE)
    for x in xs:
        peaks = at_least(builder, peaks, magnitude(builder, x))
    unit = builder.fdiv(largest(builder, peaks), _FLOAT(format.precision.peak))
    inverse = splat(builder, builder.fdiv(_FLOAT(1), unit))
    shifted = [fma(builder, x, inverse, _ROUNDERS) for x in xs]
    sums = reduce(builder.fadd, (builder.fsub(x, _ROUNDERS) for x in shifted))
    extras = put_terms(builder, method, shifted, out)
    sum_x = total(builder, sums)
    builder.store(sum_x, extras)
    builder.store(builder.fadd(builder.fmul(sum_x, _FLOAT(0)), unit), builder.gep(extras, [I64(1)]))
    if format.in_blocks:
        assert isinstance(dot, Integers)
        raised = builder.fadd(sums, _ROUNDERS)
        x = builder.sub(cast(builder, raised, I32), cast(builder, _ROUNDERS, I32))
        place = builder.bitcast(builder.gep(extras, [I64(2)]), I32.as_pointer())
        builder.store(dot.zero_correction(builder, format, x), place)


def put_terms(builder: Builder, method: Method, xs: list[Value], out: Value) -> Value:
    """Store the vectors as terms, and return the place after them."""
    for x in xs:
        terms = method.dot.terms(builder, method.format, x)
        builder.store(terms, builder.bitcast(out, terms.type.as_pointer()), align=1)
        out = builder.gep(out, [I64(LANES // method.dot.term_inputs)])
    return out


@helper
def _padded(x: Floats, index: int, width: int) -> Vector:
    return load_until(x, index, width, 0.0) if index < width else splat(0.0)
