"""Products with a `BlockFormat`. A few rows unpack codes as they go; more share an unpacked copy.

`g` is a group's exact sum of `(code - zero) * x`, with x in whole units. Group by group,
`out = fma(g * scale, unit, out)`. A type with offsets has `fma(g, scale, sum_x * raised)` in place
of `g * scale`, where `raised = fma(zero, scale, offset)`. A row scale multiplies `out` once,
after the last group.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.gguf.fields import WORD_INPUTS, Codebook
from cpuinfer.kernels.matmul.gguf.formats import BlockFormat
from cpuinfer.kernels.matmul.tile import (
    CACHE_LINE,
    FEW_ROWS,
    Arguments,
    Method,
    Tile,
)
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import by_register, loop, moved, pieces
from cpuinfer.kernels.simd.native import I8, I64
from cpuinfer.kernels.simd.vectors import FLOATS16, INTS16, Builder, Value, constant

_PACKED_PANELS = {"avx512": 2, "avx2": 1, "neon": 1}  # They share the loads of several rows' x.
_TURN_INPUTS = 512
_COPY_BYTES = 20 * 1024  # An unpacked copy's size, unless one block is more. It stays in the cache.
COPY_TILES = {"avx512": (6, 2), "avx2": (5, 1), "neon": (5, 1)}  # The most rows, and panels.
_LINE = 4 * LANES


class _Group(NamedTuple):
    """The functions that emit the loads of one panel's group."""

    operand: Callable[[int], Value]  # By term.
    scales: Callable[[], list[Value]]


def _format(method: Method) -> BlockFormat:
    assert isinstance(method.format, BlockFormat)
    return method.format


def _looks_up(format: BlockFormat) -> bool:
    return isinstance(format.block.code, Codebook)


def _packed_rows(method: Method) -> int:
    """Return the most rows that unpack codes as they go. More share a copy."""
    if method.dot.instruction_set != "avx512":
        return FEW_ROWS
    whole_bytes = (
        method.line_terms == 1 and _format(method).block.bytes > _format(method).block.inputs
    )
    return 48 if whole_bytes else 12


def _terms(method: Method) -> int:
    return method.format.groups[0] // method.dot.term_inputs


def _copy_lines(method: Method) -> int:
    """Count the lines of a group's copy: one for each operand and for each scale."""
    return _terms(method) + 1 + bool(_format(method).block.offset)


def _group_lines(format: BlockFormat, group: int) -> list[int]:
    """Return a group's share of the cache lines of a panel's block, as offsets."""
    size = LANES * format.block.bytes
    return [at for at in range(0, size, CACHE_LINE) if at * format.block_groups // size == group]


def _packed_groups(builder: Builder, method: Method, block: Value) -> list[_Group]:
    """Return the groups of a panel's block. They share loads, so take them in one run of code."""
    format = _format(method)
    read_codes, read_scales = (
        format.code_reader(builder, block),
        format.scale_reader(builder, block),
    )

    def operand(group: int, term: int) -> Value:
        word, part = divmod(term, method.line_terms)
        codes = read_codes(group * format.groups[0] + word * WORD_INPUTS)
        return method.dot.operand(builder, format, codes, part)

    def scales(group: int) -> list[Value]:
        scale, *offset = read_scales(group)
        if format.zero and offset:
            offset = [vectors.fma(builder, constant(FLOATS16, format.zero), scale, *offset)]
        return [scale, *offset]

    return [_Group(partial(operand, g), partial(scales, g)) for g in range(format.block_groups)]


def _copied_group(builder: Builder, method: Method, lines: Value) -> _Group:
    def line(kind: ir.Type, index: int) -> Value:
        return builder.load(builder.gep(builder.bitcast(lines, kind.as_pointer()), [I64(index)]))

    scales = range(_terms(method), _copy_lines(method))
    return _Group(partial(line, INTS16), lambda: [line(FLOATS16, index) for index in scales])


class _BlockTile(Tile):
    @contextmanager
    def accumulating(self, in_registers: bool) -> Iterator[None]:
        """Start `out` from zero unless it is resumed. Registers may stand in for it meanwhile."""
        builder, memory = self.builder, self.out
        if not in_registers:
            self.clear_unless_resumed()
            yield
            return
        slots = [cgutils.alloca_once(builder, FLOATS16, len(self.panels)) for _ in self.rows]
        self.out = [builder.bitcast(slot, memory[0].type) for slot in slots]

        def copy(targets: list[Value], sources: list[Value]) -> None:
            for row, panel in self.sums:
                place = I64(LANES * panel)
                vectors.store(
                    builder, targets[row], place, vectors.load(builder, sources[row], place)
                )

        self.clear_unless_resumed()
        with builder.if_then(builder.icmp_signed("!=", self.args.resume, I64(0))):
            copy(self.out, memory)
        yield
        copy(memory, self.out)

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
        """Add one term to a sum. Several rows are fenced, or LLVM spills in the unrolled group."""
        builder = self.builder
        instruction_set = target.instruction_set_of(builder.module)
        sums = self.dot.add(builder, self.format, builder.load(chain), w, x, term)

        def fenced(register: Value) -> Value:
            signature = ir.FunctionType(register.type, [register.type])
            constraints = f"={'w' if instruction_set == 'neon' else 'v'},0,~{{memory}}"
            return builder.asm(signature, "", constraints, [register], True)

        if len(self.rows) > 1 or 1 < len(self.panels) <= _PACKED_PANELS[self.dot.instruction_set]:
            sums = by_register(builder, target.REGISTER_BITS[instruction_set], fenced, sums)
        builder.store(sums, chain)


class PackedTile(_BlockTile):
    """A tile that reads blocks first:last as stored.

    With AVX-512 it takes two panels at once. Otherwise they take turns, a group at a time.
    """

    def grouped(self) -> None:
        builder, args, format = self.builder, self.args, _format(self.method)
        width, size = len(self.panels), LANES * format.block.bytes
        at_once = 1 < width <= _PACKED_PANELS[self.dot.instruction_set]
        # One more, since a group reads from all over its block.
        blocks_ahead = 1 + -(-target.streaming().ahead // (width * size))
        depth = builder.udiv(args.stride, I64(size))

        def add(group: int, blocks: list[Value], packed: list[list[_Group]], first: Value) -> None:
            upcoming = [builder.gep(block, [skipped]) for block in blocks]
            for line in _group_lines(format, group):
                self.prefetch(upcoming, blocks_ahead * size + line)
            number = builder.add(builder.mul(index, I64(format.block_groups)), I64(group))
            self.add_groups([groups[group] for groups in packed], number, first)

        with self.accumulating(in_registers=at_once), loop(builder, args.first, args.last) as index:
            # What lies beyond a panel's end is the start of the next tile's.
            beyond = builder.icmp_signed(">=", builder.add(index, I64(blocks_ahead)), depth)
            skipped = builder.select(beyond, builder.mul(args.stride, I64(width - 1)), I64(0))
            first_block = moved(builder, args.weights, index, size)
            if at_once:
                blocks = [moved(builder, first_block, args.stride, p) for p in self.panels]
                packed = [_packed_groups(builder, self.method, block) for block in blocks]
                for group in range(format.block_groups):
                    add(group, blocks, packed, I64(0))
            else:
                for group in range(format.block_groups):
                    with loop(builder, I64(0), I64(width)) as panel:
                        block = builder.gep(first_block, [builder.mul(panel, args.stride)])
                        add(group, [block], [_packed_groups(builder, self.method, block)], panel)


class CopyTile(_BlockTile):
    """A tile that reads groups first:last from a copy, which is [group - first][panel][lines].

    Meanwhile it prefetches the blocks that are copied next: from `upcoming` bytes beyond the copy,
    `pace` bytes for each group, in panels that are `stride` apart.
    """

    def grouped(self) -> None:
        builder, args, format = self.builder, self.args, _format(self.method)
        size = _copy_lines(self.method) * _LINE
        instruction_set = self.dot.instruction_set
        # Enough for the fewest rows that come here. With more, the same lines are asked for again.
        share = len(self.rows) / max(len(self.rows), _packed_rows(self.method) + 1)
        ahead = 0 if _looks_up(format) else share * LANES * format.block.bytes / format.block_groups
        with (
            self.accumulating(in_registers=instruction_set == "avx512"),
            loop(builder, I64(0), builder.sub(args.last, args.first)) as done,
        ):
            upcoming = builder.gep(
                args.weights, [builder.add(args.upcoming, builder.mul(done, args.pace))]
            )
            starts = [moved(builder, upcoming, args.stride, panel) for panel in self.panels]
            for offset in range(0, math.ceil(ahead), CACHE_LINE):
                self.prefetch(starts, offset)
            copies = moved(builder, args.weights, done, len(self.panels) * size)
            lines = [builder.gep(copies, [I64(panel * size)]) for panel in self.panels]
            groups = [_copied_group(builder, self.method, first_line) for first_line in lines]
            self.add_groups(groups, builder.add(args.first, done), I64(0))


def emit_block_product(
    builder: Builder, method: Method, rows: Value, panels: Value, args: Arguments
) -> None:
    format = _format(method)
    if _looks_up(format):
        # Looking codes up costs far more than copying them, and its long code is compiled once.
        _emit_through_copies(builder, method, rows, panels, args, lowest=1)
    else:
        most = _packed_rows(method)
        with builder.if_else(builder.icmp_signed(">", rows, I64(most))) as (many, few):
            with few:
                _emit_packed(builder, method, rows, panels, args)
            with many:
                _emit_through_copies(builder, method, rows, panels, args, lowest=3)
    if format.block.row_scale:
        _emit_row_scales(builder, format, rows, panels, args)


def _emit_packed(
    builder: Builder, method: Method, rows: Value, panels: Value, args: Arguments
) -> None:
    """Emit a product of a few rows, which unpacks codes as it goes.

    If they need several tiles, those take turns every few blocks, so that memory is never idle.
    """
    streams = target.streaming().block_panels
    together = _PACKED_PANELS[method.dot.instruction_set]
    width = builder.select(builder.icmp_signed("==", rows, I64(1)), I64(streams), I64(together))
    shapes = {(1, 1), (1, streams), *itertools.product(range(2, FEW_ROWS + 1), (1, together))}
    depth = builder.sub(args.last, args.first)
    turn = I64(_TURN_INPUTS // _format(method).block.inputs)
    turn = builder.select(builder.icmp_signed(">", rows, I64(FEW_ROWS)), turn, depth)
    with (
        _tile_widths(builder, panels, width) as (panel, count),
        pieces(builder, depth, lambda _: turn) as (done, blocks),
        _even_pieces(builder, rows, FEW_ROWS) as (row, height),
    ):
        first = builder.add(args.first, done)
        part = args.at(builder, row, panel)._replace(
            first=first, last=builder.add(first, blocks), resume=builder.or_(args.resume, done)
        )
        _call(builder, PackedTile, method, sorted(shapes), height, count, part)


def _emit_row_scales(
    builder: Builder, format: BlockFormat, rows: Value, panels: Value, args: Arguments
) -> None:
    """Multiply `out` by the row scales, if this product has taken the panels' last blocks."""
    end = builder.mul(args.last, I64(LANES * format.block.bytes))
    with (
        builder.if_then(builder.icmp_signed("==", end, _blocks_bytes(builder, format, args))),
        loop(builder, I64(0), panels) as panel,
        loop(builder, I64(0), rows) as row,
    ):
        part = args.at(builder, row, panel)
        scales = vectors.load(builder, builder.gep(part.weights, [end]), I64(0))
        sums = vectors.load(builder, part.out, I64(0))
        vectors.store(builder, part.out, I64(0), builder.fmul(sums, scales))


def _blocks_bytes(builder: Builder, format: BlockFormat, args: Arguments) -> Value:
    """Return the size of a panel without its row scales."""
    return builder.sub(args.stride, I64(LANES * format.row_scale_bytes))


def _emit_through_copies(
    builder: Builder, method: Method, rows: Value, panels: Value, args: Arguments, lowest: int
) -> None:
    """Emit a product that unpacks a few blocks at a time, and multiplies all rows by the copy.

    Inputs go in the outer loop, so that their share of x stays in the cache for all panels.
    `lowest` is the height of the lowest tile that these rows can need.
    """
    format = _format(method)
    tallest, width = COPY_TILES[method.dot.instruction_set]
    size, groups = LANES * format.block.bytes, format.block_groups
    block_lines = groups * width * _copy_lines(method)
    max_blocks = max(1, _COPY_BYTES // (block_lines * _LINE))
    buffer = cgutils.alloca_once(builder, INTS16, size=max_blocks * block_lines)
    shapes = list(itertools.product(range(lowest, tallest + 1), sorted({1, width})))
    depth = builder.sub(args.last, args.first)
    with (
        _even_pieces(builder, depth, max_blocks) as (done, blocks),
        _tile_widths(builder, panels, I64(width)) as (panel, count),
    ):
        first = builder.add(args.first, done)
        part = args.at(builder, I64(0), panel)
        source = moved(builder, part.weights, first, size)
        # Next come the following panels; after the last, the first again, or another task's.
        further = builder.mul(builder.add(first, blocks), I64(size))
        ended = builder.icmp_signed("==", further, _blocks_bytes(builder, format, args))
        further = builder.select(ended, builder.mul(panels, args.stride), further)
        upcoming = builder.select(
            builder.icmp_signed("==", builder.add(panel, count), panels),
            builder.gep(args.weights, [further]),
            builder.gep(source, [builder.mul(count, args.stride)]),
        )
        _copy(builder, method, source, upcoming, args.stride, count, blocks, buffer)
        distance = builder.sub(builder.ptrtoint(upcoming, I64), builder.ptrtoint(buffer, I64))
        with _even_pieces(builder, rows, tallest) as (row, height):
            share = builder.udiv(builder.mul(builder.mul(blocks, I64(size)), row), rows)
            tile_args = part.at(builder, row, I64(0))._replace(
                weights=builder.bitcast(buffer, I8.as_pointer()),
                first=builder.mul(first, I64(groups)),
                last=builder.mul(builder.add(first, blocks), I64(groups)),
                resume=builder.or_(args.resume, done),
                upcoming=builder.add(distance, share),
                pace=builder.udiv(builder.mul(height, I64(size // groups + 1)), rows),
            )
            _call(builder, CopyTile, method, shapes, height, count, tile_args)


def _copy(
    builder: Builder,
    method: Method,
    source: Value,
    upcoming: Value,
    stride: Value,
    panels: Value,
    blocks: Value,
    buffer: Value,
) -> None:
    format, size = _format(method), _copy_lines(method)
    block_bytes = LANES * format.block.bytes
    with loop(builder, I64(0), panels) as panel, loop(builder, I64(0), blocks) as index:
        offset = builder.add(builder.mul(panel, stride), builder.mul(index, I64(block_bytes)))
        block = builder.gep(source, [offset])
        for group, packed in enumerate(_packed_groups(builder, method, block)):
            if _looks_up(format):  # A few rows spend most of their time here.
                for line in _group_lines(format, group):
                    place = builder.add(offset, I64(line))
                    vectors.prefetch_stream(builder, builder.gep(upcoming, [place]))
            group_index = builder.add(builder.mul(index, I64(format.block_groups)), I64(group))
            target = moved(
                builder, buffer, builder.add(builder.mul(group_index, panels), panel), size
            )
            operands = [packed.operand(term) for term in range(_terms(method))]
            for line, value in enumerate(operands + packed.scales()):
                builder.store(builder.bitcast(value, INTS16), builder.gep(target, [I64(line)]))


def _call(
    builder: Builder,
    tile: type[Tile],
    method: Method,
    shapes: Iterable[tuple[int, int]],
    rows: Value,
    panels: Value,
    args: Arguments,
) -> None:
    for height, width in shapes:
        same_rows = builder.icmp_signed("==", rows, I64(height))
        same_panels = builder.icmp_signed("==", panels, I64(width))
        with builder.if_then(builder.and_(same_rows, same_panels)):
            builder.call(tile.function(builder.module, method, height, width), args)


@contextmanager
def _tile_widths(builder: Builder, panels: Value, width: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over `width` panels at a time, and over the last few one by one."""

    def size(left: Value) -> Value:
        return builder.select(builder.icmp_signed("<", left, width), I64(1), width)

    with pieces(builder, panels, size) as piece:
        yield piece


@contextmanager
def _even_pieces(builder: Builder, total: Value, limit: int) -> Iterator[tuple[Value, Value]]:
    def size(left: Value) -> Value:
        count = builder.udiv(builder.add(left, I64(limit - 1)), I64(limit))
        return builder.udiv(left, count)

    with pieces(builder, total, size) as piece:
        yield piece
