"""Rounds activations to a format's precision, and lays them out as its instruction takes them."""

from functools import cache

from numba import types

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.matmul.formats import Precision, flushed_bf16
from cpuinfer.kernels.matmul.integer_dots import Integers
from cpuinfer.kernels.matmul.matrix import PackedMatrix
from cpuinfer.kernels.matmul.rotation import mix, mix_lanes, signs
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.ops.norm import Norm, norm_row
from cpuinfer.kernels.runtime.compiler import specialised
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.emit import cast
from cpuinfer.kernels.simd.functions import ROUNDER, load_until
from cpuinfer.kernels.simd.native import (
    FLOATS,
    I32,
    Bytes,
    Floats,
    as_floats,
    call,
    helper,
    primitive,
)
from cpuinfer.kernels.simd.vectors import (
    FLOATS16,
    VECTOR,
    Builder,
    Value,
    Vector,
    at_least,
    constant,
    first_lane,
    fma,
    largest,
    load,
    magnitude,
    splat,
    store,
    total,
)

_SMALLEST_RANGE = 1e-30
_ROUNDERS = constant(FLOATS16, ROUNDER)


class Prepare(Operation):
    x: Rows
    out: Rows
    function: int
    group: int
    signs: Floats  # For a rotated format.

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            _prepare_row(self, index, as_floats(scratch))

    def scratch_bytes(self) -> int:
        return 4 * self.group


class NormAndPrepare(Operation):
    """Both on each row, while it is in this core's cache."""

    norm: Norm
    prepare: Prepare

    def tasks(self, threads: int) -> int:
        return row_tasks(self.norm.out)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.norm.out, task):
            norm_row(self.norm, index, as_floats(scratch))
            _prepare_row(self.prepare, index, as_floats(scratch))

    def scratch_bytes(self) -> int:
        return max(self.norm.scratch_bytes(), self.prepare.scratch_bytes())


@helper
def _prepare_row(op: Prepare, index: int, spare: Floats) -> None:
    call(op.function, row(op.x, index), op.x.width, op.group, op.signs, spare, row(op.out, index))


def prepared_width(weights: PackedMatrix) -> int:
    """In 32-bit words; 0 if the matrix takes activations as they are."""
    format, dot, _ = weights.method
    if weights.group:
        return weights.depth * format.block_groups * (weights.terms + weights.method.group_extras)
    return 0 if format.precision == Precision.FP32 else padded(weights.inputs) // dot.term_inputs


def prepare(x: Rows, out: Rows, weights: PackedMatrix) -> Prepare:
    own = signs(weights.group) if weights.method.format.rotated else None
    return Prepare(x=x, out=out, function=_preparer(weights.method), group=weights.group, signs=own)


@cache
def _preparer(method: Method) -> int:
    """The address of the function that prepares one row."""
    format, dot, _ = method
    words, extras = LANES // dot.term_inputs, method.group_extras
    peak, rotated = float(format.precision.peak), format.rotated

    @primitive(types.void, FLOATS, VECTOR)
    def put(builder: Builder, out: Value, x: Value) -> None:
        terms = dot.terms(builder, format, x)
        builder.store(terms, builder.bitcast(out, terms.type.as_pointer()), align=1)

    @primitive(types.void, FLOATS, VECTOR)
    def put_lowering(builder: Builder, out: Value, shifted: Value) -> None:
        if format.in_blocks:
            assert isinstance(dot, Integers)
            x = builder.sub(*(cast(builder, own, I32) for own in (shifted, _ROUNDERS)))
            builder.store(dot.lowering(builder, format, x), builder.bitcast(out, I32.as_pointer()))

    def to_bf16(x: Floats, width: int, _: int, _signs: Floats, _spare: Floats, out: Floats) -> None:
        for k in range(0, width, LANES):
            put(out, flushed_bf16(_padded(x, k, width)))
            out = out + words

    def to_groups(
        x: Floats, width: int, group: int, _signs: Floats, _spare: Floats, out: Floats
    ) -> None:
        """A group becomes its inputs, then their sum: its vectors in order, then the fixed tree."""
        for start in range(0, width, group):
            sums = splat(0.0)
            for k in range(start, start + group, LANES):
                value = _padded(x, k, width)
                put(out, value)
                out, sums = out + words, sums + value
            out[0] = total(sums)
            out = out + extras

    def to_integers(
        x: Floats, width: int, group: int, signs: Floats, spare: Floats, out: Floats
    ) -> None:
        """A group becomes terms of integers, then their sum, then the value of one unit.

        A NaN or an infinity makes both a NaN, and with them every output of the row.
        """
        for start in range(0, width, group):
            values = x + start
            if rotated or start + group > width:
                for k in range(0, group, LANES):
                    value = _padded(x, start + k, width)
                    store(spare, k, mix_lanes(value * load(signs, k)) if rotated else value)
                if rotated:
                    mix(spare, group // LANES)
                values = spare
            peaks, sums = splat(_SMALLEST_RANGE), splat(0.0)
            for k in range(0, group, LANES):
                peaks = at_least(peaks, magnitude(load(values, k)))
            unit = splat(largest(peaks)) / peak
            inverse = 1.0 / unit
            for k in range(0, group, LANES):
                shifted = fma(load(values, k), inverse, ROUNDER)
                put(out, shifted)
                out, sums = out + words, sums + (shifted - ROUNDER)
            out[0] = total(sums)
            out[1] = first_lane(fma(out[0], 0.0, unit))
            put_lowering(out + 2, sums + ROUNDER)
            out = out + extras

    function = to_integers if peak else to_groups if format.groups else to_bf16
    return specialised(function, method.key, format, dot)


@helper
def _padded(x: Floats, index: int, width: int) -> Vector:
    return load_until(x, index, width, 0.0) if index < width else splat(0.0)
