"""The one tile under every matrix product: `rows x panels` sums held in registers.

Each output is one chain of FMAs over ascending k, so a tile's shape cannot change a bit. For a
grouped format, `g` is that chain over one group's codes, from zero, and then
`out = fma(sum_x, offset, fma(g, scale, out))`. If activations are integers, x is in whole units and
`g` is exact: `out = fma(fma(g, scale, sum_x * offset), unit, out)`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, Element
from cpuinfer.kernels.matmul.float_dots import Dot
from cpuinfer.kernels.matmul.formats import Format
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import loop, moved
from cpuinfer.kernels.simd.native import I8, I32, I64
from cpuinfer.kernels.simd.vectors import FLOATS16, Builder, Value, constant

CACHE_LINE = 64
FEW_ROWS = 4  # Up to here a product is one tile high, and waits for memory alone.
# Here tiles of several rows keep their instructions in the order in which they are emitted.
# A single row has registers to spare, and is faster when LLVM may interleave its panels.
_FENCED = "avx512"
_FLOATS, _BYTES = ir.FloatType().as_pointer(), I8.as_pointer()


class Walk(Enum):
    """The addressing of a product's weights: where panel p keeps input k."""

    MATRIX = 0  # In the panel at weights + p * stride.
    KEYS = 1  # In a plain panel at weights + pages[p] * stride.
    VALUES = 2  # In the page at weights + pages[k / 16] * stride, which is [panel][16][16].


class Method(NamedTuple):
    """A format, an instruction and an addressing: all that a product is compiled for."""

    format: Format
    dot: Dot
    walk: Walk = Walk.MATRIX

    @property
    def key(self) -> str:
        return re.sub(r"\W", "_", f"{self.format.name} {self.dot.key} {self.walk.name}").lower()

    @property
    def line_terms(self) -> int:
        return self.dot.line_terms(self.format)

    @property
    def group_extras(self) -> int:
        """The words after a group's terms: the instruction's, and for GGUF `zero_correction`."""
        return self.dot.group_extras + (1 if self.format.in_blocks else 0)


class Arguments(NamedTuple):
    """A tile's arguments: out[rows, 16 * panels] (+)= x[rows, first:last] @ weights[first:last]."""

    out: Value
    out_stride: Value
    x: Value
    x_stride: Value
    weights: Value
    stride: Value  # In bytes.
    first: Value  # These two count groups, or the lines of a plain panel.
    last: Value
    resume: Value  # Whether chains continue from `out`, or start from zero.
    pages: Value
    terms: Value  # The terms in a group.
    # Panels that come next are prefetched from this far beyond each of the tile's own, at `pace`
    # bytes for each line that it reads.
    upcoming: Value = I64(0)
    pace: Value = I64(0)

    def at(self, builder: Builder, row: Value, panel: Value) -> "Arguments":
        """Return the arguments of the part that starts at this row and panel."""
        out = builder.add(builder.mul(row, self.out_stride), builder.mul(panel, I64(LANES)))
        return self._replace(
            out=builder.gep(self.out, [out]),
            x=builder.gep(self.x, [builder.mul(row, self.x_stride)]),
            weights=builder.gep(self.weights, [builder.mul(panel, self.stride)]),
        )


_ARGUMENT_TYPES = (_FLOATS, I64, _FLOATS, I64, _BYTES, *[I64] * 4, I32.as_pointer(), *[I64] * 3)


def unrolled_lines(panels: int, instruction_set: str) -> int:
    """Return the unroll factor. It makes LLVM spill in wider tiles, unless they are fenced."""
    return 4 if panels == 1 or instruction_set == _FENCED else 1


class Tile:
    """Emits the code of one tile: a loop for each `Walk`, around an instruction's `Dot`."""

    @classmethod
    def function(cls, module: ir.Module, method: Method, rows: int, panels: int) -> ir.Function:
        """Return the tile's function of `Arguments`. Never inlined, it has all the registers."""
        name = f"{cls.__name__.strip('_').lower()}_{method.key}_{rows}x{panels}"
        if name in module.globals:
            return module.globals[name]
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), _ARGUMENT_TYPES), name)
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        target.enable(function, method.dot.features)
        builder = Builder(function.append_basic_block())
        tile = cls(builder, method, rows, panels, Arguments(*function.args))
        walks: dict[Walk, Callable[[], None]] = {
            Walk.MATRIX: tile.grouped if method.format.groups else tile.plain,
            Walk.KEYS: tile.keys,
            Walk.VALUES: tile.values,
        }
        walks[method.walk]()
        builder.ret_void()
        return function

    def __init__(
        self, builder: Builder, method: Method, rows: int, panels: int, args: Arguments
    ) -> None:
        self.builder, self.args, self.method = builder, args, method
        self.format, self.dot, self.line_terms = method.format, method.dot, method.line_terms
        self.rows, self.panels = range(rows), range(panels)
        instruction_set = target.instruction_set_of(builder.module)
        self.fenced = instruction_set == self.dot.instruction_set == _FENCED and rows > 1
        self.line = self.format.line_bytes
        self.unroll = unrolled_lines(panels, instruction_set)
        # Bytes that a panel is prefetched by.
        self.ahead = (target.streaming().ahead if self.unroll > 1 else 1536) // panels
        self.x = [moved(builder, args.x, args.x_stride, row) for row in self.rows]
        self.out = [moved(builder, args.out, args.out_stride, row) for row in self.rows]
        # LLVM promotes these stack slots to registers.
        self.sums = {
            (row, panel): cgutils.alloca_once(builder, self.dot.sums)
            for row in self.rows
            for panel in self.panels
        }

    @property
    def lines_at_once(self) -> int:
        """The number of lines that `multiply` takes."""
        return 1

    @property
    def run(self) -> int:
        """The lines in a pass of a group's loop. Those that need no unpacking are soon done."""
        direct = self.fenced and self.format.precision.peak and self.line_terms == 1
        return max(self.lines_at_once, self.unroll if direct else 1)

    def plain(self) -> None:
        builder, args = self.builder, self.args
        size = I64(self.unroll)
        panels = [moved(builder, args.weights, args.stride, panel) for panel in self.panels]
        runs = builder.udiv(builder.sub(args.last, args.first), size)
        with self.chains():
            with loop(builder, I64(0), runs) as run:
                done = builder.mul(run, size)
                for index in range(self.unroll):
                    k = builder.add(builder.add(args.first, done), I64(index))
                    lines = self.lines(panels, k)
                    if index * self.line % CACHE_LINE == 0:
                        self.prefetch(lines, self.ahead)
                    offset = index % (2 * CACHE_LINE // self.line)
                    if offset == self.unroll // 4:
                        self.prefetch_upcoming(panels, builder.add(done, I64(index - offset)))
                    self.multiply(lines, k)
            with loop(builder, builder.add(args.first, builder.mul(runs, size)), args.last) as k:
                self.multiply(self.lines(panels, k), k)

    def keys(self) -> None:
        args = self.args
        panels = [self.page(I64(panel)) for panel in self.panels]
        upcoming = [self.page(I64(panel + len(self.panels))) for panel in self.panels]
        with self.chains(), loop(self.builder, args.first, args.last) as k:
            self.prefetch(self.lines(upcoming, k), 0)
            self.multiply(self.lines(panels, k), self.builder.mul(k, I64(self.line_terms)))

    def values(self) -> None:
        builder, args = self.builder, self.args
        tokens = I64(PAGE_TOKENS)
        pages = builder.udiv(builder.add(args.last, I64(PAGE_TOKENS - 1)), tokens)
        with self.chains(), loop(builder, builder.udiv(args.first, tokens), pages) as index:
            page, upcoming = self.page(index), self.page(builder.add(index, I64(2)))
            start = builder.mul(index, tokens)
            first = self.extreme(">", builder.sub(args.first, start), I64(0))
            last = self.extreme("<", builder.sub(args.last, start), tokens)
            with loop(builder, first, last) as slot:
                places = [builder.add(slot, I64(panel * PAGE_TOKENS)) for panel in self.panels]
                slot_bytes = len(self.panels) * self.line  # Memory is fastest when read in order.
                for offset in range(0, slot_bytes, CACHE_LINE):
                    self.prefetch([moved(builder, upcoming, slot, slot_bytes)], offset)
                lines = [moved(builder, page, place, self.line) for place in places]
                self.multiply(lines, builder.add(start, slot))

    def grouped(self) -> None:
        builder, args, format = self.builder, self.args, self.format
        terms, unroll = args.terms, 1
        if len(format.groups) == 1:
            terms = I64(format.groups[0] // self.dot.term_inputs)
            roomy = self.dot.term_inputs == 4 and self.dot.instruction_set != "neon"
            unroll = self.unroll if roomy and len(self.rows) > 2 else 1
        lines = builder.udiv(terms, I64(self.line_terms))
        code_bytes = builder.mul(lines, I64(self.line))
        group_bytes = builder.add(code_bytes, I64(format.scales_bytes))
        panels = [moved(builder, args.weights, args.stride, panel) for panel in self.panels]
        self.clear_unless_resumed()
        with loop(builder, args.first, args.last) as group:
            starts = [builder.gep(panel, [builder.mul(group, group_bytes)]) for panel in panels]
            first_k = builder.mul(group, builder.add(terms, I64(self.dot.group_extras)))
            done = builder.mul(builder.sub(group, args.first), builder.add(lines, I64(1)))
            self.start_group(first_k, terms)
            with loop(builder, I64(0), builder.udiv(lines, I64(self.run)), unroll) as run:
                self.multiply_run(panels, starts, first_k, done, builder.mul(run, I64(self.run)))
            ends = [builder.gep(start, [code_bytes]) for start in starts]
            self.prefetch(ends, self.ahead)
            self.end_group(ends, builder.add(first_k, terms))

    def multiply_run(
        self, panels: list[Value], starts: list[Value], first_k: Value, done: Value, first: Value
    ) -> None:
        """Multiply `run` lines of a group. `done` counts the lines of earlier groups."""
        builder = self.builder
        for index in range(self.run):
            line = builder.add(first, I64(index)) if index else first
            places = self.lines(starts, line)
            if self.format.code != Element.FP32:  # Widened codes are in the cache already.
                self.prefetch(places, self.ahead)
                if index % 2 == 0:
                    self.prefetch_upcoming(panels, builder.add(done, line))
            if index % self.lines_at_once == 0:
                k = builder.add(first_k, builder.mul(line, I64(self.line_terms)))
                self.multiply(places, k)

    def clear_unless_resumed(self) -> None:
        builder = self.builder
        with builder.if_then(builder.icmp_signed("==", self.args.resume, I64(0))):
            for row, panel in self.sums:
                vectors.store(builder, self.out[row], I64(LANES * panel), constant(FLOATS16, 0))

    def start_group(self, first_k: Value, terms: Value) -> None:
        builder = self.builder
        for (row, _), chain in self.sums.items():
            sum_x = builder.gep(builder.gep(self.x[row], [first_k]), [terms])
            builder.store(self.dot.start(builder, self.format, sum_x), chain)

    def end_group(self, ends: list[Value], extras: Value) -> None:
        scales = cache(lambda panel: self.format.scales(self.builder, ends[panel]))
        for row in self.rows:
            sums = [self.group_sum(row, panel) for panel in self.panels]
            self.add_sums(sums, scales, self.builder.gep(self.x[row], [extras]), self.out[row])

    def group_sum(self, row: int, panel: int) -> Value:
        return self.builder.load(self.sums[row, panel])

    def add_sums(
        self, sums: list[Value], scales: Callable[[int], Sequence[Value]], extras: Value, out: Value
    ) -> None:
        """Add a row's sums of one group to `out`. `scales` gives a panel's scale and any offset.

        The row's extras are read once, since LLVM would read them again after every store; callers
        cache `scales` likewise. Reading the extras before they are needed slows `int4` on AVX2.
        """
        builder = self.builder
        extra = cache(lambda index: self.broadcast(extras, I64(index)))
        for panel, g in enumerate(sums):
            place = I64(LANES * panel)
            scale, *offset = scales(panel)
            sum_x = extra(0)
            result = vectors.load(builder, out, place)
            if self.format.precision.peak:
                g = builder.sitofp(self.dot.finish(builder, self.format, g), FLOATS16)
                if offset:
                    units = vectors.fma(builder, g, scale, builder.fmul(sum_x, *offset))
                else:
                    units = builder.fmul(g, scale)
                result = vectors.fma(builder, units, extra(1), result)
            else:
                result = vectors.fma(builder, g, scale, result)
                result = vectors.fma(builder, sum_x, offset[0], result)
            vectors.store(builder, out, place, result)

    def multiply(self, lines: list[Value], k: Value) -> None:
        """Advance every chain by one line of each panel, whose first term is k."""
        builder, format = self.builder, self.format
        # A single row finishes one line before it reads the next, which needs fewer registers.
        passes = [self.panels] if len(self.rows) > 1 else [range(p, p + 1) for p in self.panels]
        for panels in passes:
            stored = [format.line(builder, lines[panel]) for panel in panels]
            for term in range(self.line_terms):
                operands = [self.dot.operand(builder, format, line, term) for line in stored]
                for row in self.rows:
                    x = self.broadcast(self.x[row], builder.add(k, I64(term)))
                    for panel, w in zip(panels, operands, strict=True):
                        self.advance(self.sums[row, panel], w, x, term)

    def advance(self, chain: Value, w: Value, x: Value, term: int) -> None:
        builder = self.builder
        sums = self.dot.add(builder, self.format, builder.load(chain), w, x, term)
        if self.fenced:  # An empty statement that neither this sum nor a later load may cross.
            signature = ir.FunctionType(sums.type, [sums.type])
            sums = builder.asm(signature, "", "=v,0,~{memory}", [sums], True)
        builder.store(sums, chain)

    @contextmanager
    def chains(self) -> Iterator[None]:
        builder = self.builder
        for chain in self.sums.values():
            builder.store(constant(FLOATS16, 0), chain)
        with builder.if_then(builder.icmp_signed("!=", self.args.resume, I64(0))):
            for (row, panel), chain in self.sums.items():
                builder.store(vectors.load(builder, self.out[row], I64(LANES * panel)), chain)
        yield
        for (row, panel), chain in self.sums.items():
            vectors.store(builder, self.out[row], I64(LANES * panel), builder.load(chain))

    def lines(self, panels: list[Value], index: Value) -> list[Value]:
        return [moved(self.builder, panel, index, self.line) for panel in panels]

    def broadcast(self, x: Value, k: Value) -> Value:
        return vectors.splat(self.builder, self.builder.load(self.builder.gep(x, [k])))

    def prefetch(self, lines: list[Value], ahead: int) -> None:
        for line in lines:
            vectors.prefetch_stream(self.builder, self.builder.gep(line, [I64(ahead)]))

    def prefetch_upcoming(self, panels: list[Value], lines_done: Value) -> None:
        builder, args = self.builder, self.args
        offset = builder.add(args.upcoming, builder.mul(lines_done, args.pace))
        lowest = FEW_ROWS if self.fenced and len(self.panels) == 1 else 2
        if len(self.rows) > lowest:  # Lower tiles seldom share their panels.
            self.prefetch([builder.gep(panel, [offset]) for panel in panels], 0)

    def page(self, index: Value) -> Value:
        builder, args = self.builder, self.args
        page = builder.sext(builder.load(builder.gep(args.pages, [index])), I64)
        return builder.gep(args.weights, [builder.mul(page, args.stride)])

    def extreme(self, comparison: str, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.icmp_signed(comparison, a, b), a, b)
