"""Products with the keys and values of a KV cache, and the tile for an `int8-dot` one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, Element
from cpuinfer.kernels.matmul.dots import basic_dot
from cpuinfer.kernels.matmul.float_dots import Dot
from cpuinfer.kernels.matmul.formats import FORMATS, Format
from cpuinfer.kernels.matmul.integer_dots import Amx, Integers
from cpuinfer.kernels.matmul.tile import Method, Tile, Walk
from cpuinfer.kernels.simd import vectors
from cpuinfer.kernels.simd.emit import loop
from cpuinfer.kernels.simd.native import I32, I64, call_named
from cpuinfer.kernels.simd.vectors import FLOATS16

# In `int8-dot`, these formats have the same codes and activations, and so the same instructions.
INTEGER_FORMATS = {Walk.KEYS: FORMATS["w8a8"], Walk.VALUES: FORMATS["int8"]}


def float_method(walk: Walk, element: Element, instruction_set: str) -> Method:
    format = Format(f"kv-{element.name}", element)
    return Method(format, basic_dot(format, instruction_set), walk)


def integer_method(walk: Walk, choose: Callable[[Format], Dot]) -> Method:
    format = INTEGER_FORMATS[walk]
    dot = choose(format)
    if isinstance(dot, Amx):  # Its tiles need 16 rows of long groups.
        dot = Integers("vpdpbusd", dot.instruction_set, dot.features[:1], dot.intrinsic)
    return Method(format, dot, walk)


class IntegerPageTile(Tile):
    """Writes `g * unit`, where `g` is a row's exact sum of `(code - 128) * x`.

    `terms` words into a row are the sum of its x, and its unit. For values, `first` and `last`
    count pages.
    """

    def values(self) -> None:
        builder, page_lines = self.builder, PAGE_TOKENS // self.format.fields
        with self.chains(), loop(builder, self.args.first, self.args.last) as index:
            page, upcoming = self.page(index), self.page(builder.add(index, I64(2)))
            first_k = builder.mul(index, I64(page_lines * self.line_terms))
            for line in range(page_lines):
                places = [I64((panel * page_lines + line) * self.line) for panel in self.panels]
                for panel in self.panels:
                    self.prefetch([upcoming], (line * len(self.panels) + panel) * self.line)
                lines = [builder.gep(page, [place]) for place in places]
                self.multiply(lines, builder.add(first_k, I64(line * self.line_terms)))

    @contextmanager
    def chains(self) -> Iterator[None]:
        builder = self.builder
        self.start_group(I64(0), self.args.terms)
        yield
        for row in self.rows:
            extras = builder.gep(self.x[row], [self.args.terms])
            sum_x = call_named(builder, "llvm.fptosi.sat.i32.f32", I32, builder.load(extras))
            excess = vectors.splat(builder, builder.mul(sum_x, I32(128)))
            unit = self.broadcast(extras, I64(1))
            for panel in self.panels:
                g = self.dot.finish(builder, self.format, self.group_sum(row, panel))
                result = builder.fmul(builder.sitofp(builder.sub(g, excess), FLOATS16), unit)
                vectors.store(builder, self.out[row], I64(LANES * panel), result)
