"""The one tile under every matrix product: `rows x panels` accumulators held in registers.

Each output is one chain of FMAs over ascending k, so a tile's shape cannot change a bit. For a
grouped format, `g` is that chain over one group's codes, from zero, and then
`out = fma(sum_x, offset, fma(g, scale, out))`. For an integer one, x is in whole units and `g`
is exact: `out = fma(fma(g, scale, sum_x * offset), unit, out)`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from cpuinfer.kernels.layout import INT4_WEIGHTS, INT8_WEIGHTS, LANES, PAGE_TOKENS, Element
from cpuinfer.kernels.matmul import integers
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.native import I8, I32, I64
from cpuinfer.kernels.simd.vectors import FLOATS16, INTS16, Builder, Value, constant

_CACHE_LINE = 64
# Here tiles of several rows keep their instructions in the order in which they are emitted.
# A single row has registers to spare, and is faster when LLVM may interleave its panels.
_FENCED = "avx512"
_FLOATS, _BYTES = ir.FloatType().as_pointer(), I8.as_pointer()


class Walk(IntEnum):
    """Where panel p keeps input k."""

    PLAIN = 0  # In a plain panel at weights + p * stride.
    GROUPED = 1  # Likewise in a grouped panel. x is laid out by `Prepare`.
    KEYS = 2  # In a plain panel at weights + pages[p] * stride.
    VALUES = 3  # In the page at weights + pages[k / 16] * stride, which is [panel][16][16].
    PAIRED = 4  # As GROUPED, but a term is two inputs. x is laid out by `PrepareIntegers`.
    QUADS = 5  # Likewise with four.


GROUPED_WALKS = {1: Walk.GROUPED, 2: Walk.PAIRED, 4: Walk.QUADS}  # By inputs to a term.
_INTEGER_FORMATS = {Walk.PAIRED: INT8_WEIGHTS, Walk.QUADS: INT4_WEIGHTS}


class Kind(NamedTuple):
    walk: Walk
    code: Element
    scale: Element = Element.FP32

    @property
    def term_inputs(self) -> int:
        return _INTEGER_FORMATS[self.walk].term_inputs if self.walk in _INTEGER_FORMATS else 1

    @property
    def line_terms(self) -> int:
        """How many words of x meet one line of a panel. FP32 also holds codes that are unpacked."""
        return max(1, self.code.fields // self.term_inputs)

    @property
    def group_extras(self) -> int:
        """How many words of x follow a group's terms."""
        return min(self.term_inputs, 2)


class Arguments(NamedTuple):
    """out[rows, 16 * panels] (+)= x[rows, first:last] @ weights[first:last]."""

    out: Value
    out_stride: Value
    x: Value
    x_stride: Value
    weights: Value
    stride: Value  # In bytes.
    first: Value  # For a grouped format these two count groups.
    last: Value
    resume: Value  # Whether chains continue from `out`, or start from zero.
    pages: Value
    terms: Value  # Of a group.
    # Panels that come next are prefetched from this far beyond each of the tile's own, at `pace`
    # bytes for each line that it reads.
    coming: Value = I64(0)
    pace: Value = I64(0)


_ARGUMENT_TYPES = (_FLOATS, I64, _FLOATS, I64, _BYTES, *[I64] * 4, I32.as_pointer(), *[I64] * 3)


def field_shift(code: Element, field: int) -> int:
    """Tiles mask a code where it lies in its word, so they read it as `code << field_shift`.

    The top field would reach the sign bit, and is moved down.
    """
    return field * code.bits if field < code.fields - 1 else 0


def unpack(builder: Builder, kind: Kind, stored: Value, field: int) -> Value:
    code = kind.code
    if kind.term_inputs > 1 and code.fields > 1:
        return integers.unpack(builder, kind.term_inputs, stored, field)
    if code.fields == 1:
        return vectors.widen(builder, code, stored)
    if field == code.fields - 1:
        bits = builder.lshr(stored, constant(INTS16, 32 - code.bits))
    else:
        bits = builder.and_(stored, constant(INTS16, code.largest << field * code.bits))
    return builder.sitofp(bits, FLOATS16)


def unrolled_lines(panels: int, instruction_set: str) -> int:
    """In wider tiles, unrolling makes LLVM load far ahead and spill, unless they are fenced."""
    return 4 if panels == 1 or instruction_set == _FENCED else 1


def line_bytes(code: Element) -> int:
    """The bytes that a tile reads from a panel at once: `code.fields` inputs."""
    return LANES * code.bits * code.fields // 8


def emit_tile(module: ir.Module, kind: Kind, rows: int, panels: int) -> ir.Function:
    """A function of `Arguments`. It is never inlined, so its loop has all the registers."""
    name = "tile_{}_{}_{}_{}x{}".format(*(part.name.lower() for part in kind), rows, panels)
    if name in module.globals:
        return module.globals[name]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), _ARGUMENT_TYPES), name)
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    builder = Builder(function.append_basic_block())
    tile = _Tile(builder, kind, rows, panels, Arguments(*function.args))
    emit: dict[Walk, Callable[[], None]] = {
        Walk.PLAIN: tile.plain,
        Walk.GROUPED: tile.grouped,
        Walk.PAIRED: tile.grouped,
        Walk.QUADS: tile.grouped,
        Walk.KEYS: tile.keys,
        Walk.VALUES: tile.values,
    }
    emit[kind.walk]()
    builder.ret_void()
    return function


@contextmanager
def loop(builder: Builder, start: Value, stop: Value, unroll: int = 1) -> Iterator[Value]:
    """A counted loop that LLVM unrolls just as often as it is told."""
    before = builder.block
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    yield index
    following = builder.add(index, I64(1), flags=["nsw"])
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    # A loop's metadata starts with itself, which llvmlite can only make after the fact.
    module = builder.module
    node = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (
        node,
        module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.count"), I32(unroll)]),
    )
    branch.set_metadata("llvm.loop", node)
    builder.position_at_end(after)


class _Tile:
    def __init__(
        self, builder: Builder, kind: Kind, rows: int, panels: int, given: Arguments
    ) -> None:
        self.builder, self.kind, self.given = builder, kind, given
        self.rows, self.panels = range(rows), range(panels)
        instruction_set = target.instruction_set_of(builder.module)
        self.fenced = instruction_set == _FENCED and rows > 1
        self.line, self.unroll = line_bytes(kind.code), unrolled_lines(panels, instruction_set)
        # Bytes that a panel is prefetched by.
        self.ahead = (3072 if self.unroll > 1 else 1536) // panels
        self.x = [self.move(given.x, given.x_stride, row) for row in self.rows]
        self.out = [self.move(given.out, given.out_stride, row) for row in self.rows]
        self.integer = kind.term_inputs > 1
        self.lanes = INTS16 if self.integer else FLOATS16
        # LLVM promotes these stack slots to registers.
        self.sums = {
            (row, panel): cgutils.alloca_once(builder, self.lanes)
            for row in self.rows
            for panel in self.panels
        }

    def plain(self) -> None:
        builder, given, size = self.builder, self.given, I64(self.unroll)
        panels = [self.move(given.weights, given.stride, panel) for panel in self.panels]
        runs = builder.udiv(builder.sub(given.last, given.first), size)
        with self.chains():
            with loop(builder, I64(0), runs) as run:
                done = builder.mul(run, size)
                for index in range(self.unroll):
                    k = builder.add(builder.add(given.first, done), I64(index))
                    lines = [self.move(panel, k, self.line) for panel in panels]
                    if index * self.line % _CACHE_LINE == 0:
                        self.prefetch(lines, self.ahead)
                    if index == self.unroll // 4:
                        self.prefetch_coming(panels, done)
                    self.multiply(lines, k)
            with loop(builder, builder.add(given.first, builder.mul(runs, size)), given.last) as k:
                self.multiply([self.move(panel, k, self.line) for panel in panels], k)

    def keys(self) -> None:
        given = self.given
        panels = [self.page(I64(panel)) for panel in self.panels]
        coming = [self.page(I64(panel + len(self.panels))) for panel in self.panels]
        with self.chains(), loop(self.builder, given.first, given.last) as k:
            self.prefetch([self.move(page, k, self.line) for page in coming], 0)
            self.multiply([self.move(panel, k, self.line) for panel in panels], k)

    def values(self) -> None:
        builder, given = self.builder, self.given
        tokens = I64(PAGE_TOKENS)
        pages = builder.udiv(builder.add(given.last, I64(PAGE_TOKENS - 1)), tokens)
        with self.chains(), loop(builder, builder.udiv(given.first, tokens), pages) as index:
            page, coming = self.page(index), self.page(builder.add(index, I64(2)))
            start = builder.mul(index, tokens)
            first = self.extreme(">", builder.sub(given.first, start), I64(0))
            last = self.extreme("<", builder.sub(given.last, start), tokens)
            with loop(builder, first, last) as slot:
                places = [builder.add(slot, I64(panel * PAGE_TOKENS)) for panel in self.panels]
                self.prefetch([self.move(coming, place, self.line) for place in places], 0)
                lines = [self.move(page, place, self.line) for place in places]
                self.multiply(lines, builder.add(start, slot))

    def grouped(self) -> None:
        builder, given, (_, code, scale) = self.builder, self.given, self.kind
        line_terms = I64(self.kind.line_terms)
        if layout := _INTEGER_FORMATS.get(self.kind.walk):
            given = given._replace(terms=I64(layout.group // layout.term_inputs))
        lines = builder.udiv(given.terms, line_terms)
        code_bytes = builder.mul(lines, I64(self.line))
        group_bytes = builder.add(code_bytes, I64(2 * line_bytes(scale)))
        unroll = self.unroll if self.kind.walk == Walk.QUADS and len(self.rows) > 2 else 1
        panels = [self.move(given.weights, given.stride, panel) for panel in self.panels]
        with builder.if_then(builder.icmp_signed("==", given.resume, I64(0))):
            for row, panel in self.sums:
                vectors.store(builder, self.out[row], I64(LANES * panel), constant(FLOATS16, 0))
        with loop(builder, given.first, given.last) as group:
            starts = [builder.gep(panel, [builder.mul(group, group_bytes)]) for panel in panels]
            first_k = builder.mul(group, builder.add(given.terms, I64(self.kind.group_extras)))
            done = builder.mul(builder.sub(group, given.first), builder.add(lines, I64(1)))
            self.clear()
            with loop(builder, I64(0), lines, unroll) as line:
                places = [self.move(start, line, self.line) for start in starts]
                if code != Element.FP32:  # Widened codes are in the cache already.
                    self.prefetch(places, self.ahead)
                    self.prefetch_coming(panels, builder.add(done, line))
                self.multiply(places, builder.add(first_k, builder.mul(line, line_terms)))
            ends = [builder.gep(start, [code_bytes]) for start in starts]
            self.prefetch(ends, self.ahead)
            self.scale_group(ends, builder.add(first_k, given.terms))

    def scale_group(self, ends: list[Value], sum_index: Value) -> None:
        builder, element = self.builder, self.kind.scale
        for panel, end in enumerate(ends):
            place = I64(LANES * panel)
            scale, offset = (
                vectors.widen(builder, element, vectors.read(builder, element, end, I64(index)))
                for index in (0, LANES)
            )
            for row in self.rows:
                g, out = builder.load(self.sums[row, panel]), self.out[row]
                sum_x, result = self.broadcast(row, sum_index), vectors.load(builder, out, place)
                if self.integer:
                    g = integers.finish(builder, self.kind.term_inputs, g)
                    g, unit = builder.sitofp(g, FLOATS16), builder.add(sum_index, I64(1))
                    units = vectors.fma(builder, g, scale, builder.fmul(sum_x, offset))
                    result = vectors.fma(builder, units, self.broadcast(row, unit), result)
                else:
                    result = vectors.fma(builder, g, scale, result)
                    result = vectors.fma(builder, sum_x, offset, result)
                vectors.store(builder, out, place, result)

    def multiply(self, lines: list[Value], k: Value) -> None:
        """Advance every chain by one line of each panel, whose first term is k."""
        builder, kind = self.builder, self.kind
        # A single row finishes one line before it reads the next, which needs fewer registers.
        for panels in [self.panels] if len(self.rows) > 1 else [[p] for p in self.panels]:
            stored = [vectors.read(builder, kind.code, lines[panel], I64(0)) for panel in panels]
            for field in range(kind.line_terms):
                weights = [unpack(builder, kind, line, field) for line in stored]
                for row in self.rows:
                    x = self.broadcast(row, builder.add(k, I64(field)))
                    for panel, weight in zip(panels, weights, strict=True):
                        self.advance(self.sums[row, panel], x, weight)

    def advance(self, chain: Value, x: Value, weight: Value) -> None:
        builder, sums = self.builder, self.builder.load(chain)
        if self.integer:
            sums = integers.dot(builder, self.kind.term_inputs, weight, x, sums)
        else:
            sums = vectors.fma(builder, x, weight, sums)
        if self.fenced:  # An empty statement that neither this sum nor a later load may cross.
            signature = ir.FunctionType(self.lanes, [self.lanes])
            sums = builder.asm(signature, "", "=v,0,~{memory}", [sums], True)
        builder.store(sums, chain)

    @contextmanager
    def chains(self) -> Iterator[None]:
        builder = self.builder
        self.clear()
        with builder.if_then(builder.icmp_signed("!=", self.given.resume, I64(0))):
            for (row, panel), chain in self.sums.items():
                builder.store(vectors.load(builder, self.out[row], I64(LANES * panel)), chain)
        yield
        for (row, panel), chain in self.sums.items():
            vectors.store(builder, self.out[row], I64(LANES * panel), builder.load(chain))

    def clear(self) -> None:
        for chain in self.sums.values():
            self.builder.store(constant(self.lanes, 0), chain)

    def broadcast(self, row: int, k: Value) -> Value:
        return vectors.splat(self.builder, self.builder.load(self.builder.gep(self.x[row], [k])))

    def prefetch(self, lines: list[Value], ahead: int) -> None:
        for line in lines:
            vectors.prefetch(self.builder, self.builder.gep(line, [I64(ahead)]))

    def prefetch_coming(self, panels: list[Value], lines_done: Value) -> None:
        builder, given = self.builder, self.given
        offset = builder.add(given.coming, builder.mul(lines_done, given.pace))
        if len(self.rows) > 2:  # Lower tiles seldom share their panels.
            self.prefetch([builder.gep(panel, [offset]) for panel in panels], 0)

    def page(self, index: Value) -> Value:
        builder, given = self.builder, self.given
        page = builder.sext(builder.load(builder.gep(given.pages, [index])), I64)
        return builder.gep(given.weights, [builder.mul(page, given.stride)])

    def move(self, pointer: Value, count: Value, size: int) -> Value:
        return self.builder.gep(pointer, [self.builder.mul(count, I64(size))])

    def extreme(self, comparison: str, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.icmp_signed(comparison, a, b), a, b)
