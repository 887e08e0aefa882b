"""The instructions that multiply integers. Sums are exact, so each may add them in its own way."""

from llvmlite import ir

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.float_dots import DIRECT_SHAPES, UNPACKING_SHAPES, Dot, Shapes
from cpuinfer.kernels.matmul.formats import Format, Precision
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import cast, joined, pick
from cpuinfer.kernels.simd.native import I8, I16, I32, call_named
from cpuinfer.kernels.simd.vectors import INTS16, Builder, Value, constant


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
        return (DIRECT_SHAPES if direct else UNPACKING_SHAPES)[self.instruction_set]

    @property
    def group_extras(self) -> int:
        return 2

    def terms(self, builder: Builder, format: Format, x: Value) -> Value:
        narrow = builder.trunc(cast(builder, x, I32), ir.VectorType(self.element, LANES))
        terms = self.line_terms(format)
        order = sorted(range(LANES), key=lambda k: (k // format.fields, k % terms))
        return pick(builder, narrow, order)

    def zero_correction(self, builder: Builder, format: Format, x: Value) -> Value:
        """Return the word that, as the start of a group's sums, subtracts the zero point.

        Tiles of GGUF's types use it in place of `start`. Lane i of x has the sum of a group's
        inputs i, i + 16 and so on.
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
    """An instruction that sums neighbouring products at twice their width: `vpmaddubsw`, `smlal`.

    Sums stay at 16 bits for a whole group if they fit.
    """

    def takes(self, format: Format) -> bool:
        return format.precision == Precision.INT8 and format.largest < 128

    def zero_correction(self, builder: Builder, format: Format, x: Value) -> Value:
        if not self._stay_narrow(format):
            return super().zero_correction(builder, format, x)
        halves = ([k for k in range(LANES) if k // 2 % 2 == half] for half in (0, 1))
        correction = super().zero_correction
        low, high = (correction(builder, format, pick(builder, x, half)) for half in halves)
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
        """Say whether a group's final sums fit 16 bits. They may wrap around on the way."""
        reach = max(format.zero, format.largest - format.zero)
        return max(format.groups) // 2 * reach * format.precision.peak < 2**15

    def _widened(self, builder: Builder, sums: Value, narrow: Value) -> Value:
        return self._pairs(builder, I16, sums, narrow, constant(INTS16, 0x10001))

    def _pairs(
        self, builder: Builder, element: ir.IntType, sums: Value, w: Value, x: Value
    ) -> Value:
        wide = ir.IntType(2 * element.width)
        sums = cast(builder, sums, wide)
        w, x = cast(builder, w, element), cast(builder, x, element)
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
    """`vpmaddwd`, or `smlal` on 16 bits. It takes 8-bit codes too: `vpmaddubsw` would saturate."""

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

    def zero_correction(self, builder: Builder, format: Format, x: Value) -> Value:
        lowered_by = 128 if format.largest >= 128 else 0
        return builder.mul(_total(builder, x), I32(lowered_by - format.zero))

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
        """Take only long groups, since each group's sums go through memory."""
        return super().takes(format) and format.largest == 255 and min(format.groups) >= 64

    def shapes(self, format: Format) -> Shapes:
        return super().shapes(format) | {LANES: 4}

    @property
    def group_extras(self) -> int:
        return LANES  # Keeps terms on whole cache lines.

    def run(self, builder: Builder, instruction: str, *operands: int | Value) -> None:
        """Emit one of AMX's instructions. An `int` is the number of a register."""

        def value(operand: int | Value) -> Value:
            if isinstance(operand, int):
                return I8(operand)
            return builder.bitcast(operand, I8.as_pointer()) if operand.type.is_pointer else operand

        self.call(builder, f"x86.{instruction}", ir.VoidType(), *map(value, operands))
