"""Products with a `BlockFormat`. A few rows unpack codes as they go; more share an unpacked copy.

`g` is a group's exact sum of `(code - zero) * x`, with x in whole units. Group by group,
`out = fma(g * scale, unit, out)`. A type with offsets has `fma(g, scale, sum_x * raised)` in place
of `g * scale`, where `raised = fma(zero, scale, offset)`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.gguf.formats import WORD_INPUTS, BlockFormat
from cpuinfer.kernels.matmul.tile import (
    CACHE_LINE,
    FEW_ROWS,
    Arguments,
    Method,
    Tile,
    prefetch_bytes,
)
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import by_register, loop, moved, pieces
from cpuinfer.kernels.simd.native import I8, I64
from cpuinfer.kernels.simd.vectors import FLOATS16, INTS16, Builder, Value, constant

_STREAMS = 4  # Panels that a single row reads side by side.
_COPY_BYTES = 20 * 1024  # Of an unpacked copy, unless one block is more. It stays in the cache.
COPY_TILES = {"avx512": (6, 4), "avx2": (5, 1), "neon": (5, 1)}  # The most rows, and panels.
_LINE = 4 * LANES


class _Group(NamedTuple):
    """Emits the reads of one panel's group."""

    operand: Callable[[int], Value]  # By term.
    scales: Callable[[], list[Value]]


def _format(method: Method) -> BlockFormat:
    assert isinstance(method.format, BlockFormat)
    return method.format


def _terms(method: Method) -> int:
    return method.format.groups[0] // method.dot.term_inputs


def _copy_lines(method: Method) -> int:
    """A group's copy has a line for each operand and for each scale."""
    return _terms(method) + 1 + bool(_format(method).block.offset)


def _packed_group(builder: Builder, method: Method, block: Value, group: int) -> _Group:
    format = _format(method)

    def operand(term: int) -> Value:
        word, part = divmod(term, method.line_terms)
        codes = format.codes(builder, block, group * format.groups[0] + word * WORD_INPUTS)
        return method.dot.operand(builder, format, codes, part)

    def scales() -> list[Value]:
        own = format.group_scales(builder, block, group)
        if format.zero and format.block.offset:
            own[1] = vectors.fma(builder, constant(FLOATS16, format.zero), *own)
        return own

    return _Group(operand, scales)


def _copied_group(builder: Builder, method: Method, lines: Value) -> _Group:
    def line(kind: ir.Type, index: int) -> Value:
        return builder.load(builder.gep(builder.bitcast(lines, kind.as_pointer()), [I64(index)]))

    scales = range(_terms(method), _copy_lines(method))
    return _Group(partial(line, INTS16), lambda: [line(FLOATS16, index) for index in scales])


class _BlockTile(Tile):
    def add_groups(self, groups: list[_Group], index: Value, first_panel: Value) -> None:
        """Add group `index` of some neighbouring panels to `out`."""
        builder, terms = self.builder, _terms(self.method)
        xs = [moved(builder, x, index, terms + self.method.group_extras) for x in self.x]
        for row, x in enumerate(xs):
            start = self.broadcast(x, I64(terms + 2)) if self.format.zero else FLOATS16(None)
            for panel in range(len(groups)):
                builder.store(builder.bitcast(start, INTS16), self.sums[row, panel])
        for term in range(terms):
            operands = [group.operand(term) for group in groups]
            for row, x in enumerate(xs):
                word = self.broadcast(x, I64(term))
                for panel, w in enumerate(operands):
                    self.advance(self.sums[row, panel], w, word, term)
        scales = cache(lambda panel: groups[panel].scales())
        for row, x in enumerate(xs):
            sums = [self.group_sum(row, panel) for panel in range(len(groups))]
            out = moved(builder, self.out[row], first_panel, LANES)
            self.add_sums(sums, scales, builder.gep(x, [I64(terms)]), out)

    def advance(self, chain: Value, w: Value, x: Value, term: int) -> None:
        """A whole group is unrolled, so unless several rows keep their order, LLVM spills."""
        builder, here = self.builder, target.instruction_set_of(self.builder.module)
        sums = self.dot.add(builder, self.format, builder.load(chain), w, x, term)

        def fenced(register: Value) -> Value:
            signature = ir.FunctionType(register.type, [register.type])
            constraints = f"={'w' if here == 'neon' else 'v'},0,~{{memory}}"
            return builder.asm(signature, "", constraints, [register], True)

        if len(self.rows) > 1:
            sums = by_register(builder, target.REGISTER_BITS[here], fenced, sums)
        builder.store(sums, chain)


class PackedTile(_BlockTile):
    """Reads blocks first:last as they are stored. Its panels take turns, a group at a time."""

    def grouped(self) -> None:
        builder, given, format = self.builder, self.given, _format(self.method)
        width, groups, size = len(self.panels), format.block_groups, LANES * format.block.bytes
        blocks_ahead, lines = -(-prefetch_bytes() // (width * size)), range(0, size, CACHE_LINE)
        self.clear_unless_resumed()
        with loop(builder, given.first, given.last) as index:
            # What lies beyond a panel's end is the start of the next tile's.
            beyond = builder.icmp_signed(">=", builder.add(index, I64(blocks_ahead)), given.last)
            skipped = builder.select(beyond, builder.mul(given.stride, I64(width - 1)), I64(0))
            blocks = moved(builder, given.weights, index, size)
            for group in range(groups):
                with loop(builder, I64(0), I64(width)) as panel:
                    block = builder.gep(blocks, [builder.mul(panel, given.stride)])
                    for line in lines:
                        if line * groups // size == group:
                            coming = builder.gep(block, [skipped])
                            self.prefetch([coming], blocks_ahead * size + line)
                    among_all = builder.add(builder.mul(index, I64(groups)), I64(group))
                    own = _packed_group(builder, self.method, block, group)
                    self.add_groups([own], among_all, panel)


class CopyTile(_BlockTile):
    """Reads groups first:last from a copy, which is [group - first][panel][lines].

    Meanwhile it prefetches the blocks that are copied next: from `coming` bytes beyond the copy,
    `pace` bytes for each group, in panels that are `stride` apart.
    """

    def grouped(self) -> None:
        builder, given, format = self.builder, self.given, _format(self.method)
        size = _copy_lines(self.method) * _LINE
        prefetches = -(-LANES * format.block.bytes // format.block_groups // (2 * CACHE_LINE))
        apart = builder.udiv(given.pace, I64(prefetches))
        self.clear_unless_resumed()
        with loop(builder, I64(0), builder.sub(given.last, given.first)) as done:
            coming = builder.gep(
                given.weights, [builder.add(given.coming, builder.mul(done, given.pace))]
            )
            for panel in self.panels:
                own = moved(builder, coming, given.stride, panel)
                self.prefetch([moved(builder, own, apart, i) for i in range(prefetches)], 0)
            copies = moved(builder, given.weights, done, len(self.panels) * size)
            lines = [builder.gep(copies, [I64(panel * size)]) for panel in self.panels]
            groups = [_copied_group(builder, self.method, own) for own in lines]
            self.add_groups(groups, builder.add(given.first, done), I64(0))


def emit_block_product(
    builder: Builder, method: Method, rows: Value, panels: Value, given: Arguments
) -> None:
    with builder.if_else(builder.icmp_signed(">", rows, I64(FEW_ROWS))) as (many, few):
        with few:
            streams = 1 if target.reads_one_stream() else _STREAMS
            width = builder.select(builder.icmp_signed("==", rows, I64(1)), I64(streams), I64(1))
            shapes = sorted({(1, streams), *((height, 1) for height in range(1, FEW_ROWS + 1))})
            with _tile_widths(builder, panels, width) as (panel, count):
                own = given.at(builder, I64(0), panel)
                _call(builder, PackedTile, method, shapes, rows, count, own)
        with many:
            _emit_through_copies(builder, method, rows, panels, given)


def _emit_through_copies(
    builder: Builder, method: Method, rows: Value, panels: Value, given: Arguments
) -> None:
    """Inputs go in the outer loop, so that their share of x stays in the cache for all panels."""
    format, (tallest, width) = _format(method), COPY_TILES[method.dot.instruction_set]
    size, groups = LANES * format.block.bytes, format.block_groups
    block_lines = groups * width * _copy_lines(method)
    most = max(1, _COPY_BYTES // (block_lines * _LINE))
    room = cgutils.alloca_once(builder, INTS16, size=most * block_lines)
    shapes = [(high, wide) for high in range(3, tallest + 1) for wide in sorted({1, width})]
    depth = builder.sub(given.last, given.first)
    with (
        _even_pieces(builder, depth, most) as (done, blocks),
        _tile_widths(builder, panels, I64(width)) as (panel, count),
    ):
        first, part = builder.add(given.first, done), given.at(builder, I64(0), panel)
        source = moved(builder, part.weights, first, size)
        _copy(builder, method, source, given.stride, count, blocks, room)
        # Next come the following panels; after the last, the first again, or another task's.
        further = builder.mul(builder.add(first, blocks), I64(size))
        ended = builder.icmp_signed("==", further, given.stride)
        further = builder.select(ended, builder.mul(panels, given.stride), further)
        coming = builder.select(
            builder.icmp_signed("==", builder.add(panel, count), panels),
            builder.gep(given.weights, [further]),
            builder.gep(source, [builder.mul(count, given.stride)]),
        )
        distance = builder.sub(*(builder.ptrtoint(own, I64) for own in (coming, room)))
        with _even_pieces(builder, rows, tallest) as (row, high):
            share = builder.udiv(builder.mul(builder.mul(blocks, I64(size)), row), rows)
            own = part.at(builder, row, I64(0))._replace(
                weights=builder.bitcast(room, I8.as_pointer()),
                first=builder.mul(first, I64(groups)),
                last=builder.mul(builder.add(first, blocks), I64(groups)),
                resume=builder.or_(given.resume, done),
                coming=builder.add(distance, share),
                pace=builder.udiv(builder.mul(high, I64(size // groups + 1)), rows),
            )
            _call(builder, CopyTile, method, shapes, high, count, own)


def _copy(
    builder: Builder,
    method: Method,
    source: Value,
    stride: Value,
    panels: Value,
    blocks: Value,
    room: Value,
) -> None:
    format, size = _format(method), _copy_lines(method)
    with loop(builder, I64(0), panels) as panel, loop(builder, I64(0), blocks) as index:
        block = builder.gep(source, [builder.mul(panel, stride)])
        block = moved(builder, block, index, LANES * format.block.bytes)
        for group in range(format.block_groups):
            own = _packed_group(builder, method, block, group)
            among_all = builder.add(builder.mul(index, I64(format.block_groups)), I64(group))
            target = moved(builder, room, builder.add(builder.mul(among_all, panels), panel), size)
            for line, value in enumerate([*map(own.operand, range(_terms(method))), *own.scales()]):
                builder.store(builder.bitcast(value, INTS16), builder.gep(target, [I64(line)]))


def _call(
    builder: Builder,
    tile: type[Tile],
    method: Method,
    shapes: Iterable[tuple[int, int]],
    rows: Value,
    panels: Value,
    given: Arguments,
) -> None:
    for high, wide in shapes:
        fits = (builder.icmp_signed("==", *own) for own in ((rows, I64(high)), (panels, I64(wide))))
        with builder.if_then(builder.and_(*fits)):
            builder.call(tile.function(builder.module, method, high, wide), given)


@contextmanager
def _tile_widths(builder: Builder, panels: Value, width: Value) -> Iterator[tuple[Value, Value]]:
    """So many panels at a time, and the last few one by one."""

    def size(left: Value) -> Value:
        return builder.select(builder.icmp_signed("<", left, width), I64(1), width)

    with pieces(builder, panels, size) as piece:
        yield piece


@contextmanager
def _even_pieces(builder: Builder, total: Value, most: int) -> Iterator[tuple[Value, Value]]:
    def size(left: Value) -> Value:
        count = builder.udiv(builder.add(left, I64(most - 1)), I64(most))
        return builder.udiv(left, count)

    with pieces(builder, total, size) as piece:
        yield piece
