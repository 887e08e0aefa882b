"""Tiles for the instructions that multiply several rows at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.float_dots import Dot
from cpuinfer.kernels.matmul.integer_dots import Amx, I8mm
from cpuinfer.kernels.matmul.page_tiles import IntegerPageTile
from cpuinfer.kernels.matmul.tile import Method, Tile, Walk
from cpuinfer.kernels.simd.emit import cast, joined, loop, pick
from cpuinfer.kernels.simd.native import I8, I64
from cpuinfer.kernels.simd.vectors import INTS16, Builder, Value

_ROW_BYTES = 4 * LANES
# Palette 1, and eight registers of 16 rows of 64 bytes.
_AMX_CONFIGURATION = bytes([1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[LANES] * 8, *[0] * 8])


def tile_class(method: Method, rows: int) -> type[Tile]:
    dot = method.dot
    if method.walk != Walk.MATRIX:
        return IntegerPageTile if method.format.precision.peak else Tile
    if isinstance(dot, Amx) and rows == LANES:
        return _AmxTile
    return _I8mmTile if isinstance(dot, I8mm) and rows > 1 else Tile


@contextmanager
def thread_set_up(builder: Builder, dot: Dot, rows: Value) -> Iterator[None]:
    """Emit the configuring and the release of AMX's registers around a product that uses them."""
    if not isinstance(dot, Amx):
        yield
        return
    needed = builder.icmp_signed(">=", rows, I64(LANES))
    with builder.if_then(needed):
        settings = cgutils.make_bytearray(_AMX_CONFIGURATION)
        dot.run(builder, "ldtilecfg", cgutils.global_constant(builder, "amx", settings))
    yield
    with builder.if_then(needed):
        dot.run(builder, "tilerelease")


class _I8mmTile(Tile):
    """A tile of `usmmla`, which multiplies two terms of two outputs by those of two rows.

    The sums of an even row and the next one are together [output][row].
    """

    @property
    def lines_at_once(self) -> int:
        return 2 // self.line_terms

    def multiply(self, lines: list[Value], k: Value) -> None:
        builder, format = self.builder, self.format
        for panel, start in enumerate(lines):
            first, second = (
                self.dot.operand(builder, format, format.line(builder, line), term)
                for index in range(self.lines_at_once)
                for line in self.lines([start], I64(index))
                for term in range(self.line_terms)
            )
            zipped = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
            w = cast(builder, pick(builder, first, zipped, second), I8)
            for row in self.rows[::2]:
                x = joined(builder, [self._two_terms(row, k), self._two_terms(row + 1, k)] * 8)
                sums = self.dot.accumulate(builder, I8mm.MATRICES, self._pair(row, panel), w, x)
                for half in (0, 1):
                    part = pick(builder, sums, range(half * LANES, (half + 1) * LANES))
                    builder.store(part, self.sums[row + half, panel])

    def group_sum(self, row: int, panel: int) -> Value:
        return pick(self.builder, self._pair(row - row % 2, panel), range(row % 2, 2 * LANES, 2))

    def _pair(self, row: int, panel: int) -> Value:
        halves = [self.builder.load(self.sums[row + half, panel]) for half in (0, 1)]
        return joined(self.builder, halves)

    def _two_terms(self, row: int, k: Value) -> Value:
        place = self.builder.gep(self.x[row], [k])
        return self.builder.load(
            self.builder.bitcast(place, ir.VectorType(I8, 8).as_pointer()), align=4
        )


class _AmxTile(Tile):
    """A tile of AMX. Registers 0 to 3 hold a panel's sums each, 4 holds x, and the rest codes."""

    dot: Amx

    @property
    def lines_at_once(self) -> int:
        return LANES

    def start_group(self, first_k: Value, terms: Value) -> None:
        for panel in self.panels:
            self._amx("tilezero", panel)

    def multiply(self, lines: list[Value], k: Value) -> None:
        stride = self.builder.mul(self.args.x_stride, I64(4))
        self._amx("tileloadd64", 4, self.builder.gep(self.x[0], [k]), stride)
        for panel, line in enumerate(lines):
            register = 5 + panel % 3
            self._amx("tileloadd64", register, line, I64(_ROW_BYTES))
            self._amx("tdpbsud", panel, 4, register)

    def end_group(self, ends: list[Value], extras: Value) -> None:
        builder, args = self.builder, self.args
        buffers = [cgutils.alloca_once(builder, INTS16, size=LANES) for _ in ends]
        for panel, buffer in enumerate(buffers):
            self._amx("tilestored64", panel, buffer, I64(_ROW_BYTES))
        scales = [self.format.scales(builder, end) for end in ends]
        with loop(builder, I64(0), I64(LANES)) as row:
            x = builder.gep(args.x, [builder.mul(row, args.x_stride)])
            out = builder.gep(args.out, [builder.mul(row, args.out_stride)])
            sums = [builder.load(builder.gep(buffer, [row])) for buffer in buffers]
            self.add_sums(sums, scales.__getitem__, builder.gep(x, [extras]), out)

    def _amx(self, instruction: str, *operands: int | Value) -> None:
        self.dot.run(self.builder, instruction, *operands)
