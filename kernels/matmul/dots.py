"""The instructions that multiply, and the tile shapes that suit each. They change speed only.

An instruction takes a *term* in each 32-bit lane: one float, two bf16, two 16-bit integers or four
8-bit ones. Integer sums are exact, so each instruction may add them up in its own way.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from llvmlite import ir

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.formats import FORMATS, Format, Precision
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import by_register, cast, joined, pick
from cpuinfer.kernels.simd.native import I8, I16, I32, call_named
from cpuinfer.kernels.simd.vectors import FLOATS16, INTS16, Builder, Value, constant

Shapes = dict[int, int]  # Rows -> panels of the tiles that keep their sums in registers.

_SHAPES = {
    "avx512": {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 6: 2, 8: 2, 12: 2},
    "avx2": {1: 4, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1},
    "neon": {1: 4, 2: 2, 3: 1, 4: 1, 5: 1},
}
# Where a line is multiplied as it is stored, a wide tile needs the fewest loads.
_DIRECT_SHAPES = _SHAPES | {"avx512": dict.fromkeys(range(1, 7), 4)}
# Unpacking codes takes registers too.
_UNPACKING_SHAPES = {
    "avx512": {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 6: 2, 8: 2},
    "avx2": {1: 4, 2: 1, 3: 1, 4: 1},
    "neon": {1: 2, 2: 1, 3: 1},
}


@dataclass(frozen=True)
class Dot:
    """Fused multiply-adds. A subclass overrides what its instruction does otherwise."""

    name: str
    instruction_set: str
    features: tuple[str, ...] = ()  # What it needs beyond that, by LLVM's names.
    intrinsic: str = ""

    term_inputs: ClassVar[int] = 1
    sums: ClassVar[ir.VectorType] = FLOATS16  # Of one row and panel.

    @property
    def key(self) -> str:
        return f"{type(self).__name__}_{self.name}_{self.instruction_set}"

    def usable(self) -> bool:
        here = self.instruction_set == target.instruction_set()
        return here and target.features().issuperset(self.features)

    def takes(self, format: Format) -> bool:
        return not format.precision.peak

    def arranged(self, format: Format) -> Format:
        """The format as it lies in memory for this instruction."""
        return format

    def shapes(self, format: Format) -> Shapes:
        unpacks = format.groups and format.code != Element.FP32
        return (_UNPACKING_SHAPES if unpacks else _SHAPES)[self.instruction_set]

    @property
    def largest_tile(self) -> tuple[int, int]:
        """The rows and panels, if operands need no unpacking."""
        return max(_DIRECT_SHAPES[self.instruction_set].items())

    def line_terms(self, format: Format) -> int:
        """How many words of a row meet one line of a panel."""
        return format.fields // self.term_inputs

    @property
    def group_extras(self) -> int:
        """How many words of a row follow a group's terms: their sum, and for integers the unit."""
        return 1

    def terms(self, builder: Builder, format: Format, x: Value) -> Value:
        """16 rounded activations as they are stored. Integers come in the low bits of x."""
        factors = [1 / format.float_factor(lane % format.fields) for lane in range(LANES)]
        return builder.fmul(x, FLOATS16(factors))

    def start(self, builder: Builder, format: Format, sum_x: Value) -> Value:
        """What a group's sums start at. `sum_x` points to the sum of its activations."""
        return self.sums(None)

    def operand(self, builder: Builder, format: Format, line: Value, term: int) -> Value:
        return format.floats(builder, line, term)

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        """`sums` plus the products of an operand and a term that is repeated in every lane."""
        return vectors.fma(builder, x, w, sums)

    def finish(self, builder: Builder, format: Format, sums: Value) -> Value:
        """From what `add` leaves to one sum in each lane."""
        return sums

    def call(self, builder: Builder, intrinsic: str, result: ir.Type, *operands: Value) -> Value:
        """Every instruction that not all CPUs have is emitted here."""
        return call_named(builder, f"llvm.{intrinsic}", result, *operands)

    def hidden(self, builder: Builder, register: Value) -> Value:
        """An empty statement that keeps LLVM from reasoning about a value."""
        signature = ir.FunctionType(register.type, [register.type])
        constraint = "=w,0" if self.instruction_set == "neon" else "=v,0"
        return builder.asm(signature, "", constraint, [register], False)

    def each_register(self, builder: Builder, emit: Callable[..., Value], *values: Value) -> Value:
        return by_register(builder, target.REGISTER_BITS[self.instruction_set], emit, *values)

    def accumulate(self, builder: Builder, intrinsic: str, *operands: Value) -> Value:
        """An instruction that adds to its first operand."""
        return self.each_register(
            builder, lambda *own: self.call(builder, intrinsic, own[0].type, *own), *operands
        )


class Bf16Pairs(Dot):
    """`vdpbf16ps` is two FMAs, the upper half first: the plain chain, if pairs lie swapped."""

    term_inputs = 2

    def takes(self, format: Format) -> bool:
        return format.precision == Precision.BF16

    def arranged(self, format: Format) -> Format:
        return replace(format, fields=2)

    def shapes(self, format: Format) -> Shapes:
        return _DIRECT_SHAPES[self.instruction_set]

    def terms(self, builder: Builder, format: Format, x: Value) -> Value:
        return pick(builder, cast(builder, x, I16), [2 * (k ^ 1) + 1 for k in range(LANES)])

    def operand(self, builder: Builder, format: Format, line: Value, term: int) -> Value:
        return line

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        return self.accumulate(builder, self.intrinsic, sums, w, cast(builder, x, I32))


class Integers(Dot):
    """An instruction that adds all of a term's products to its lane: `vpdpbusd`, or `usdot`."""

    term_inputs = 4
    sums = INTS16

    @property
    def element(self) -> ir.IntType:
        return ir.IntType(32 // self.term_inputs)

    def takes(self, format: Format) -> bool:
        return format.precision == Precision.INT8

    def shapes(self, format: Format) -> Shapes:
        direct = self.line_terms(format) == 1
        return (_DIRECT_SHAPES if direct else _UNPACKING_SHAPES)[self.instruction_set]

    @property
    def group_extras(self) -> int:
        return 2

    def terms(self, builder: Builder, format: Format, x: Value) -> Value:
        narrow = builder.trunc(cast(builder, x, I32), ir.VectorType(self.element, LANES))
        terms = self.line_terms(format)
        order = sorted(range(LANES), key=lambda k: (k // format.fields, k % terms))
        return pick(builder, narrow, order)

    def lowering(self, builder: Builder, format: Format, x: Value) -> Value:
        """In place of `start`: a word that, in every lane, takes `format.zero` from each code.

        Lane i of x has the sum of a group's inputs i, i + 16 and so on.
        """
        return builder.mul(_total(builder, x), I32(-format.zero))

    def operand(self, builder: Builder, format: Format, line: Value, term: int) -> Value:
        return format.integers(builder, line, term, self.line_terms(format))

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        w, x = (cast(builder, value, self.element) for value in (w, x))
        return self.accumulate(builder, self.intrinsic, sums, w, x)


def _total(builder: Builder, x: Value) -> Value:
    return call_named(builder, f"llvm.vector.reduce.add.v{x.type.count}i32", I32, x)


class Shorts(Integers):
    """`vpdpwssd`, in its saturating form: no sum saturates, and LLVM would split the plain one."""

    term_inputs = 2

    def takes(self, format: Format) -> bool:
        return format.precision == Precision.INT16


class WideningBytes(Integers):
    """Neighbouring products are summed at twice their width: `vpmaddubsw`, or NEON's `smlal`.

    Sums stay at 16 bits for a whole group if they fit.
    """

    def takes(self, format: Format) -> bool:
        return format.precision == Precision.INT8 and format.largest < 128

    def lowering(self, builder: Builder, format: Format, x: Value) -> Value:
        if not self._stay_narrow(format):
            return super().lowering(builder, format, x)
        halves = ([k for k in range(LANES) if k // 2 % 2 == half] for half in (0, 1))
        low, high = (Integers.lowering(self, builder, format, pick(builder, x, h)) for h in halves)
        return builder.or_(builder.and_(low, I32(0xFFFF)), builder.shl(high, I32(16)))

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        if self._stay_narrow(format):
            return self._pairs(builder, I8, sums, w, x)
        return self._widened(builder, sums, self._pairs(builder, I8, INTS16(None), w, x))

    def finish(self, builder: Builder, format: Format, sums: Value) -> Value:
        return self._widened(builder, INTS16(None), sums) if self._stay_narrow(format) else sums

    def _stay_narrow(self, format: Format) -> bool:
        """They may wrap around on the way."""
        reach = max(format.zero, format.largest - format.zero)
        return max(format.groups) // 2 * reach * format.precision.peak < 2**15

    def _widened(self, builder: Builder, sums: Value, narrow: Value) -> Value:
        return self._pairs(builder, I16, sums, narrow, constant(INTS16, 0x10001))

    def _pairs(self, builder: Builder, element: ir.IntType, *operands: Value) -> Value:
        wide = ir.IntType(2 * element.width)
        sums, w, x = map(cast, [builder] * 3, operands, (wide, element, element))
        if self.instruction_set == "neon":
            for half in (range(0, w.type.count, 2), range(1, w.type.count, 2)):
                factors = (builder.sext(pick(builder, value, half), sums.type) for value in (w, x))
                sums = builder.add(sums, builder.mul(*factors))
            return cast(builder, sums, I32)
        intrinsic = _X86_PAIRS[self.instruction_set, element.width]

        def step(sums: Value, *factors: Value) -> Value:
            products = self.call(builder, intrinsic, sums.type, *factors)
            return self.hidden(builder, builder.add(sums, products))  # Or LLVM regroups and spills.

        return cast(builder, self.each_register(builder, step, sums, w, x), I32)


class WideningShorts(WideningBytes):
    """Likewise `vpmaddwd`. Whole bytes go this way too, as `vpmaddubsw` would saturate."""

    term_inputs = 2

    def takes(self, format: Format) -> bool:
        return bool(format.precision.peak) and format.largest >= 128

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        return self._pairs(builder, I16, sums, w, x)

    def finish(self, builder: Builder, format: Format, sums: Value) -> Value:
        return sums


_X86_PAIRS = {
    ("avx2", 16): "x86.avx2.pmadd.wd",
    ("avx2", 8): "x86.avx2.pmadd.ub.sw",
    ("avx512", 16): "x86.avx512.pmaddw.d.512",
    ("avx512", 8): "x86.avx512.pmaddubs.w.512",
}


class SignedBytes(Integers):
    """`sdot` takes signed codes: whole bytes are lowered by 128, which `start` makes up for."""

    def start(self, builder: Builder, format: Format, sum_x: Value) -> Value:
        if format.largest < 128:
            return INTS16(None)
        whole = call_named(builder, "llvm.fptosi.sat.i32.f32", I32, builder.load(sum_x))
        return vectors.splat(builder, builder.mul(whole, I32(128)))

    def lowering(self, builder: Builder, format: Format, x: Value) -> Value:
        return builder.mul(_total(builder, x), I32(128 * (format.largest >= 128) - format.zero))

    def operand(self, builder: Builder, format: Format, line: Value, term: int) -> Value:
        if format.largest < 128:
            return super().operand(builder, format, line, term)
        return builder.xor(line, constant(INTS16, 0x80808080))


class SplitShorts(SignedBytes):
    """`sdot` twice: four 16-bit integers are a term of low bytes, then one of high bytes."""

    term_inputs = 2
    sums = ir.VectorType(I32, 2 * LANES)
    element = I8

    def takes(self, format: Format) -> bool:
        return format.precision == Precision.INT16

    def shapes(self, format: Format) -> Shapes:
        return {1: 2, 2: 1, 3: 1}

    def terms(self, builder: Builder, format: Format, x: Value) -> Value:
        # The low byte counts as signed, so the high one is rounded.
        x = builder.xor(builder.add(cast(builder, x, I32), _LOW_SIGNS), _LOW_SIGNS)
        order = [4 * (k + i) + byte for k in (0, 4, 8, 12) for byte in (0, 1) for i in range(4)]
        return pick(builder, cast(builder, x, I8), order)

    def start(self, builder: Builder, format: Format, sum_x: Value) -> Value:
        return joined(builder, [super().start(builder, format, sum_x), INTS16(None)])

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        halves = self._halves(builder, sums)
        halves[term] = super().add(builder, format, halves[term], w, x, term)
        return joined(builder, halves)

    def finish(self, builder: Builder, format: Format, sums: Value) -> Value:
        low, high = self._halves(builder, sums)
        return builder.add(low, builder.shl(high, constant(INTS16, 8)))

    def _halves(self, builder: Builder, sums: Value) -> list[Value]:
        return [pick(builder, sums, range(first, first + LANES)) for first in (0, LANES)]


_LOW_SIGNS = constant(INTS16, 0x80)


class I8mm(Integers):
    """`usmmla` takes two rows at once, and `usdot` an odd one. See `matrix_tiles.py`."""

    MATRICES = "aarch64.neon.usmmla.v4i32.v16i8"

    def takes(self, format: Format) -> bool:
        return super().takes(format) and not format.in_blocks

    def shapes(self, format: Format) -> Shapes:
        return {1: 2, 2: 1, 4: 1}


class Amx(Integers):
    """`tdpbsud` takes 16 rows at once, and VNNI the rest. See `matrix_tiles.py`."""

    def usable(self) -> bool:
        return super().usable() and target.amx_granted()

    def takes(self, format: Format) -> bool:
        """Each group's sums go through memory, which only long groups pay for."""
        return super().takes(format) and format.largest == 255 and min(format.groups) >= 64

    def shapes(self, format: Format) -> Shapes:
        return super().shapes(format) | {LANES: 4}

    @property
    def group_extras(self) -> int:
        return LANES  # Keeps terms on whole cache lines.

    def run(self, builder: Builder, instruction: str, *operands: int | Value) -> None:
        """One of AMX's own instructions. An `int` is the number of a register."""

        def value(given: int | Value) -> Value:
            if isinstance(given, int):
                return I8(given)
            return builder.bitcast(given, I8.as_pointer()) if given.type.is_pointer else given

        self.call(builder, f"x86.{instruction}", ir.VoidType(), *map(value, operands))


_VPDPBUSD, _VPDPWSSD = "x86.avx512.vpdpbusd.", "x86.avx512.vpdpwssds."
_SDOT, _USDOT = "aarch64.neon.sdot.v4i32.v16i8", "aarch64.neon.usdot.v4i32.v16i8"

# For a format, the first of an instruction set that takes it needs no further feature.
DOTS = (
    *(Dot("fma", name) for name in _SHAPES),
    *(WideningShorts("vpmaddwd", name) for name in ("avx2", "avx512")),
    *(WideningBytes("vpmaddubsw", name) for name in ("avx2", "avx512")),
    WideningShorts("smlal", "neon"),
    WideningBytes("smlal", "neon"),
    Shorts("vpdpwssd", "avx2", ("avxvnni",), _VPDPWSSD + "256"),
    Integers("vpdpbusd", "avx2", ("avxvnni",), _VPDPBUSD + "256"),
    Shorts("vpdpwssd", "avx512", ("avx512vnni",), _VPDPWSSD + "512"),
    Integers("vpdpbusd", "avx512", ("avx512vnni",), _VPDPBUSD + "512"),
    Bf16Pairs("vdpbf16ps", "avx512", ("avx512bf16",), "x86.avx512bf16.dpbf16ps.512"),
    Amx("amx", "avx512", ("avx512vnni", "amx-tile", "amx-int8"), _VPDPBUSD + "512"),
    SplitShorts("sdot", "neon", ("dotprod",), _SDOT),
    SignedBytes("sdot", "neon", ("dotprod",), _SDOT),
    I8mm("i8mm", "neon", ("i8mm",), _USDOT),
)


def basic_dot(format: Format, instruction_set: str) -> Dot:
    """The one that every CPU of the instruction set has."""
    return next(d for d in DOTS if d.instruction_set == instruction_set and d.takes(format))


def usable_dots(format: Format) -> list[Dot]:
    """Those that this CPU has for a format, the basic one first."""
    return [dot for dot in DOTS if dot.takes(format) and dot.usable()]


def tile_rows() -> list[int]:
    """The heights of the tiles that this CPU may use."""
    shapes = (dot.shapes(format) for format in FORMATS.values() for dot in usable_dots(format))
    return sorted({rows for own in shapes for rows in own})
