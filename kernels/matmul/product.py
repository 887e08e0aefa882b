"""A product of any number of rows and panels, covered with tiles.

Kernels call a product through its address, so each of them is compiled once, whatever the format
and the tile shapes.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, Element
from cpuinfer.kernels.matmul.float_dots import Shapes
from cpuinfer.kernels.matmul.formats import Format
from cpuinfer.kernels.matmul.gguf.tiles import emit_block_product
from cpuinfer.kernels.matmul.matrix_tiles import thread_set_up, tile_class
from cpuinfer.kernels.matmul.tile import CACHE_LINE, Arguments, Method, Walk
from cpuinfer.kernels.runtime.compiler import specialised
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import loop, moved, pieces
from cpuinfer.kernels.simd.native import (
    BYTES,
    FLOATS,
    I8,
    I64,
    INTS,
    Bytes,
    Floats,
    Ints,
    call_address,
    primitive,
)
from cpuinfer.kernels.simd.vectors import FLOATS16, Builder, Value

# With more rows than this, a product that `widens` takes at most WIDENED_TERMS terms a call, and
# unpacks their codes once for all its tiles.
UNPACKING_ROWS = 8
WIDENED_TERMS = 256
_WIDENED_LINES = WIDENED_TERMS + 2 * WIDENED_TERMS // LANES  # With scales and offsets.
_START_BYTES = 2048  # A lone tile prefetches so much of each panel after its own.

_N = types.int64
_PARAMETERS = (_N, _N, FLOATS, _N, FLOATS, _N, BYTES, _N, _N, _N, _N, INTS, _N)


class _Extent(NamedTuple):
    """A rectangle of the output: its size, and where it starts."""

    rows: Value
    panels: Value
    row: Value = I64(0)
    panel: Value = I64(0)


@primitive(types.void, _N, *_PARAMETERS)
def multiply(builder: Builder, function: Value, *arguments: Value) -> None:
    """Call a product: multiply(product, rows, panels, *tile.Arguments)."""
    call_address(builder, function, ir.VoidType(), *arguments)


@cache
def product(method: Method) -> int:
    """Compile a method's product, and return its address for `multiply`."""

    @primitive(types.void, _N, _N, None)
    def emit(builder: Builder, rows: Value, panels: Value, args: Value) -> None:
        emitter = emit_block_product if method.format.in_blocks else emit_product
        emitter(builder, method, rows, panels, Arguments(*cgutils.unpack_tuple(builder, args)))

    def cover(
        rows: int,
        panels: int,
        out: Floats,
        out_stride: int,
        x: Floats,
        x_stride: int,
        weights: Bytes,
        stride: int,
        first: int,
        last: int,
        resume: bool,
        pages: Ints,
        terms: int,
    ) -> None:
        args = (out, out_stride, x, x_stride, weights, stride, first, last, resume, pages, terms)
        emit(rows, panels, args)

    return specialised(cover, method.key, method.format, method.dot)


def widens(format: Format) -> bool:
    """Say whether a format's codes become floats to be multiplied."""
    return bool(format.groups) and not format.precision.peak


def emit_product(
    builder: Builder, method: Method, rows: Value, panels: Value, args: Arguments
) -> None:
    if not widens(method.format):
        with thread_set_up(builder, method.dot, rows):
            _emit_cover(builder, method, rows, panels, args)
        return
    floats = replace(method.format, name="widened", code=Element.FP32, fields=1, scale=Element.FP32)
    with builder.if_else(builder.icmp_signed(">", rows, I64(UNPACKING_ROWS))) as (many, few):
        with few:
            _emit_cover(builder, method, rows, panels, args)
        with many:
            shapes = method.dot.shapes(floats)
            width = shapes[max(shapes)]
            with pieces(builder, panels, lambda _: I64(width)) as (panel, count):
                part = _at(builder, method, args, I64(0), panel)
                part = _widened(builder, method, part, count, width)
                _emit_cover(builder, method._replace(format=floats), rows, count, part)


def _emit_cover(
    builder: Builder, method: Method, rows: Value, panels: Value, args: Arguments
) -> None:
    """Emit the loops over tiles. Panels are outermost, so that weights stay in the cache."""
    shapes = method.dot.shapes(method.format)
    whole = _Extent(rows, panels)
    tallest = max(shapes)
    heights = {left: _height(shapes, left) for left in range(1, 2 * tallest)}
    widths = {left: shapes[height] for left, height in heights.items()}
    # With shorter lines, one panel's chain of FMAs would not keep up with memory.
    whole_lines = method.walk == Walk.MATRIX and method.format.line_bytes == CACHE_LINE
    if whole_lines:
        widths |= dict.fromkeys(target.streaming().one_panel_rows, 1)
    width = _look_up(builder, rows, widths, shapes[tallest])

    def next_height(left: Value) -> Value:
        return _look_up(builder, left, heights, tallest)

    with (
        pieces(builder, panels, lambda _: width) as (panel, count),
        pieces(builder, rows, next_height) as (row, tile_rows),
    ):
        for height, tile_panels in shapes.items():

            def step(left: Value, tile_panels: int = tile_panels) -> Value:
                return builder.select(
                    builder.icmp_signed("<", left, I64(tile_panels)), I64(1), I64(tile_panels)
                )

            with (
                builder.if_then(builder.icmp_signed("==", tile_rows, I64(height))),
                pieces(builder, count, step) as (inner, taken),
            ):
                first = builder.add(panel, inner)
                part = _at(builder, method, args, row, first)
                for size in {1, tile_panels}:
                    with builder.if_then(builder.icmp_signed("==", taken, I64(size))):
                        extent = _Extent(I64(height), I64(size), row, first)
                        tile_args = _with_prefetch(builder, method, part, whole, extent)
                        tile = tile_class(method, height)
                        builder.call(tile.function(builder.module, method, height, size), tile_args)


def _with_prefetch(
    builder: Builder, method: Method, args: Arguments, whole: _Extent, tile: _Extent
) -> Arguments:
    """Give a tile its share of the prefetching, among the tiles that pass over the same panels.

    They prefetch the following panels; after the last, more of the first ones, or another task's.
    A tile that is alone prefetches only their start.
    """
    if method.walk != Walk.MATRIX:
        return args
    line = unit = I64(method.format.line_bytes)
    if method.format.groups:
        lines = builder.udiv(args.terms, I64(method.line_terms))
        unit = builder.add(builder.mul(lines, line), I64(method.format.scales_bytes))
    start, stop = builder.mul(args.first, unit), builder.mul(args.last, unit)
    span = builder.sub(stop, start)
    beside = builder.mul(args.stride, tile.panels)
    ended = builder.icmp_signed(">=", stop, args.stride)
    beyond = builder.select(
        ended, I64(0), builder.sub(stop, builder.mul(args.stride, whole.panels))
    )
    last = builder.icmp_signed("==", builder.add(tile.panel, tile.panels), whole.panels)
    upcoming = builder.add(beside, builder.select(last, beyond, start))
    upcoming = builder.add(upcoming, builder.udiv(builder.mul(span, tile.row), whole.rows))
    pace = builder.select(
        builder.icmp_signed("==", whole.rows, tile.rows),
        builder.udiv(builder.mul(line, I64(_START_BYTES)), builder.add(span, I64(1))),
        builder.udiv(builder.mul(line, tile.rows), whole.rows),
    )
    return args._replace(upcoming=upcoming, pace=builder.add(pace, I64(1)))


def _height(shapes: Shapes, left: int) -> int:
    """Choose the next tile's rows. Two even tiles beat a tall one and a sliver."""
    half = (left + 1) // 2
    if left > max(shapes) and half in shapes and left - half in shapes:
        return half
    return max(height for height in shapes if height <= left)


def _look_up(builder: Builder, key: Value, table: dict[int, int], otherwise: int) -> Value:
    value = I64(otherwise)
    for known, result in table.items():
        if result != otherwise:
            value = builder.select(builder.icmp_signed("==", key, I64(known)), I64(result), value)
    return value


def _at(builder: Builder, method: Method, args: Arguments, row: Value, panel: Value) -> Arguments:
    """Return the arguments of the part that starts at this row and panel, for any `Walk`."""
    if method.walk == Walk.KEYS:
        return args.at(builder, row, panel)._replace(
            weights=args.weights, pages=builder.gep(args.pages, [panel])
        )
    page_panel = I64(method.format.code_bytes(PAGE_TOKENS))
    by_panel = args._replace(stride=page_panel) if method.walk == Walk.VALUES else args
    return by_panel.at(builder, row, panel)._replace(stride=args.stride)


def _widened(
    builder: Builder, method: Method, args: Arguments, panels: Value, max_panels: int
) -> Arguments:
    """Copy groups first:last to the stack, exactly as tiles would unpack them."""
    format = method.format
    buffer = cgutils.alloca_once(builder, FLOATS16, size=max_panels * _WIDENED_LINES)
    lines = builder.udiv(args.terms, I64(method.line_terms))
    code_bytes = builder.mul(lines, I64(format.line_bytes))
    group_bytes = builder.add(code_bytes, I64(format.scales_bytes))
    groups = builder.sub(args.last, args.first)
    with loop(builder, I64(0), panels) as panel, loop(builder, I64(0), groups) as group:
        offset = builder.mul(builder.add(args.first, group), group_bytes)
        source = builder.gep(args.weights, [builder.add(builder.mul(panel, args.stride), offset)])
        place = builder.mul(group, builder.add(args.terms, I64(2)))
        copy = builder.gep(buffer, [builder.add(builder.mul(panel, I64(_WIDENED_LINES)), place)])
        with loop(builder, I64(0), lines) as line:
            at = moved(builder, source, line, format.line_bytes)
            vectors.prefetch_stream(builder, moved(builder, at, args.stride, max_panels))
            stored = format.line(builder, at)
            for field in range(method.line_terms):
                k = builder.add(builder.mul(line, I64(method.line_terms)), I64(field))
                builder.store(format.floats(builder, stored, field), builder.gep(copy, [k]))
        end = builder.gep(source, [code_bytes])
        vectors.prefetch_stream(builder, moved(builder, end, args.stride, max_panels))
        for index, value in enumerate(format.scales(builder, end)):
            builder.store(value, builder.gep(copy, [builder.add(args.terms, I64(index))]))
    skipped = builder.mul(args.first, builder.add(args.terms, I64(method.dot.group_extras)))
    return args._replace(
        x=builder.gep(args.x, [skipped]),
        weights=builder.bitcast(buffer, I8.as_pointer()),
        stride=I64(_WIDENED_LINES * 4 * LANES),
        first=I64(0),
        last=groups,
    )
