"""Covers a block of any size with tiles. Kernels call the result through its address, so each of
them is compiled once, whatever the format and the tile shapes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, Element
from cpuinfer.kernels.matmul.tile import (
    Arguments,
    Kind,
    Walk,
    emit_tile,
    line_bytes,
    loop,
    unpack,
)
from cpuinfer.kernels.runtime.compiler import compiled
from cpuinfer.kernels.simd import vectors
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
from cpuinfer.kernels.simd.target import CODE_TILES, TILES
from cpuinfer.kernels.simd.vectors import FLOATS16, Builder, Value

# With more rows than this, a grouped product takes at most WIDENED_TERMS terms a call, and
# unpacks their codes once for all its tiles.
UNPACKING_ROWS = 8
WIDENED_TERMS = 256
_WIDENED_LINES = WIDENED_TERMS + 2 * WIDENED_TERMS // LANES  # With scales and offsets.

_N = types.int64
_PARAMETERS = (_N, _N, FLOATS, _N, FLOATS, _N, BYTES, _N, _N, _N, _N, INTS, _N)


@primitive(types.void, _N, *_PARAMETERS)
def multiply(builder: Builder, function: Value, *arguments: Value) -> None:
    """multiply(product, rows, panels, *tile.Arguments)"""
    call_address(builder, function, ir.VoidType(), *arguments)


@cache
def product(kind: Kind, instruction_set: str) -> Any:
    """The compiled function for `multiply`, with the given instruction set's tile shapes."""
    # Numba caches a closure only if it holds plain values.
    key = " ".join((*(part.name for part in kind), instruction_set))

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
        given = (out, out_stride, x, x_stride, weights, stride, first, last, resume, pages, terms)
        _cover(key, rows, panels, given)

    cover.__qualname__ = key.replace(" ", "_").lower()
    return compiled(cover)


@intrinsic(prefer_literal=True)
def _cover(_typing: Any, key: Any, rows: Any, panels: Any, given: Any) -> Any:
    walk, code, scale, instruction_set = key.literal_value.split()
    kind = Kind(Walk[walk], Element[code], Element[scale])

    def emit(context: Any, builder: Builder, _signature: Any, values: Any) -> Any:
        arguments = Arguments(*cgutils.unpack_tuple(builder, values[3]))
        emit_product(builder, kind, instruction_set, values[1], values[2], arguments)
        return context.get_dummy_value()

    return types.void(key, rows, panels, given), emit


def emit_product(
    builder: Builder, kind: Kind, instruction_set: str, rows: Value, panels: Value, given: Arguments
) -> None:
    shapes = TILES[instruction_set]
    if kind.walk != Walk.GROUPED:
        own = CODE_TILES[instruction_set] if kind.term_inputs > 1 else shapes
        _emit_cover(builder, kind, own, rows, panels, given)
        return
    with builder.if_else(builder.icmp_signed(">", rows, I64(UNPACKING_ROWS))) as (many, few):
        with few:
            _emit_cover(builder, kind, CODE_TILES[instruction_set], rows, panels, given)
        with many:
            width = shapes[max(shapes)]
            with _pieces(builder, panels, lambda _: I64(width)) as (panel, count):
                part = _widened(
                    builder, kind, _at(builder, kind, given, I64(0), panel), count, width
                )
                _emit_cover(builder, Kind(kind.walk, Element.FP32), shapes, rows, count, part)


def _emit_cover(
    builder: Builder,
    kind: Kind,
    shapes: dict[int, int],
    rows: Value,
    panels: Value,
    given: Arguments,
) -> None:
    """Panels go in the outer loop, so that weights stay in the cache while rows pass over them."""
    tallest = max(shapes)
    heights = {left: _height(shapes, left) for left in range(1, 2 * tallest)}
    widths = {left: shapes[height] for left, height in heights.items()}
    width = _look_up(builder, rows, widths, shapes[tallest])
    with (
        _pieces(builder, panels, lambda _: width) as (panel, count),
        _pieces(builder, rows, lambda left: _look_up(builder, left, heights, tallest)) as (
            row,
            high,
        ),
    ):
        for height, wide in shapes.items():

            def step(left: Value, wide: int = wide) -> Value:
                return builder.select(builder.icmp_signed("<", left, I64(wide)), I64(1), I64(wide))

            with (
                builder.if_then(builder.icmp_signed("==", high, I64(height))),
                _pieces(builder, count, step) as (inner, taken),
            ):
                part = _at(builder, kind, given, row, builder.add(panel, inner))
                for size in {1, wide}:
                    with builder.if_then(builder.icmp_signed("==", taken, I64(size))):
                        own = _with_prefetch(builder, kind, part, row, height, rows, size)
                        builder.call(emit_tile(builder.module, kind, height, size), own)


def _with_prefetch(
    builder: Builder, kind: Kind, given: Arguments, row: Value, height: int, rows: Value, width: int
) -> Arguments:
    """Tiles that pass over the same panels share out the next ones, so memory never rests."""
    if kind.walk in (Walk.KEYS, Walk.VALUES):
        return given
    line = unit = I64(line_bytes(kind.code))
    if kind.walk != Walk.PLAIN:
        lines = builder.udiv(given.terms, I64(kind.line_terms))
        unit = builder.add(builder.mul(lines, line), I64(2 * line_bytes(kind.scale)))
    span = builder.mul(builder.sub(given.last, given.first), unit)
    alone = builder.icmp_signed("==", rows, I64(height))
    start = builder.add(builder.mul(given.first, unit), builder.udiv(builder.mul(span, row), rows))
    coming = builder.add(builder.mul(given.stride, I64(width)), start)
    pace = builder.add(builder.udiv(builder.mul(line, I64(height)), rows), I64(1))
    return given._replace(
        coming=builder.select(alone, I64(0), coming), pace=builder.select(alone, I64(0), pace)
    )


def _height(shapes: dict[int, int], left: int) -> int:
    """The next tile's rows. Two even tiles beat a tall one and a sliver."""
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


@contextmanager
def _pieces(
    builder: Builder, total: Value, size: Callable[[Value], Value]
) -> Iterator[tuple[Value, Value]]:
    """Loop over (start, count) up to `total`, in pieces of at most `size(what is left)`."""
    cursor = cgutils.alloca_once(builder, I64)
    builder.store(I64(0), cursor)
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    start = builder.load(cursor)
    left = builder.sub(total, start)
    builder.cbranch(builder.icmp_signed(">", left, I64(0)), body, after)
    builder.position_at_end(body)
    most = size(left)
    count = builder.select(builder.icmp_signed("<", left, most), left, most)
    yield start, count
    builder.store(builder.add(start, count), cursor)
    builder.branch(test)
    builder.position_at_end(after)


def _at(builder: Builder, kind: Kind, given: Arguments, row: Value, panel: Value) -> Arguments:
    """The arguments of the block that starts at this row and panel."""
    out = builder.add(builder.mul(row, given.out_stride), builder.mul(panel, I64(LANES)))
    moved = given._replace(
        out=builder.gep(given.out, [out]),
        x=builder.gep(given.x, [builder.mul(row, given.x_stride)]),
    )
    if kind.walk == Walk.KEYS:
        return moved._replace(pages=builder.gep(given.pages, [panel]))
    stride = I64(PAGE_TOKENS * line_bytes(kind.code)) if kind.walk == Walk.VALUES else given.stride
    return moved._replace(weights=builder.gep(given.weights, [builder.mul(panel, stride)]))


def _widened(builder: Builder, kind: Kind, given: Arguments, panels: Value, most: int) -> Arguments:
    """Copy groups first:last to the stack, exactly as tiles would unpack them."""
    _, code, scale = kind
    room = cgutils.alloca_once(builder, FLOATS16, size=most * _WIDENED_LINES)
    lines = builder.udiv(given.terms, I64(kind.line_terms))
    code_bytes = builder.mul(lines, I64(line_bytes(code)))
    group_bytes = builder.add(code_bytes, I64(2 * line_bytes(scale)))
    groups = builder.sub(given.last, given.first)
    with loop(builder, I64(0), panels) as panel, loop(builder, I64(0), groups) as group:
        offset = builder.mul(builder.add(given.first, group), group_bytes)
        source = builder.gep(given.weights, [builder.add(builder.mul(panel, given.stride), offset)])
        place = builder.mul(group, builder.add(given.terms, I64(2)))
        target = builder.gep(room, [builder.add(builder.mul(panel, I64(_WIDENED_LINES)), place)])
        with loop(builder, I64(0), lines) as line:
            at = builder.gep(source, [builder.mul(line, I64(line_bytes(code)))])
            vectors.prefetch(builder, builder.gep(at, [builder.mul(given.stride, I64(most))]))
            stored = vectors.read(builder, code, at, I64(0))
            for field in range(kind.line_terms):
                k = builder.add(builder.mul(line, I64(kind.line_terms)), I64(field))
                unpacked = builder.bitcast(unpack(builder, kind, stored, field), FLOATS16)
                builder.store(unpacked, builder.gep(target, [k]))
        end = builder.gep(source, [code_bytes])
        vectors.prefetch(builder, builder.gep(end, [builder.mul(given.stride, I64(most))]))
        for index in range(2):
            value = vectors.widen(
                builder, scale, vectors.read(builder, scale, end, I64(index * LANES))
            )
            builder.store(value, builder.gep(target, [builder.add(given.terms, I64(index))]))
    skipped = builder.mul(given.first, builder.add(given.terms, I64(kind.group_extras)))
    return given._replace(
        x=builder.gep(given.x, [skipped]),
        weights=builder.bitcast(room, I8.as_pointer()),
        stride=I64(_WIDENED_LINES * line_bytes(Element.FP32)),
        first=I64(0),
        last=groups,
    )
