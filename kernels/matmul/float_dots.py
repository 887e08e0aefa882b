"""`Dot`, a tile's interface to an instruction, and the instructions that multiply floats.

An instruction takes a *term* in each 32-bit lane: one float, two bf16, two 16-bit integers or four
8-bit ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from llvmlite import ir

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.formats import Format, Precision
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import by_register, cast, pick
from cpuinfer.kernels.simd.native import I16, I32, call_named
from cpuinfer.kernels.simd.vectors import FLOATS16, Builder, Value

Shapes = dict[int, int]  # Rows -> panels of the tiles that keep their sums in registers.

_SHAPES = {
    "avx512": {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 6: 2, 8: 2, 12: 2},
    "avx2": {1: 4, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1},
    "neon": {1: 4, 2: 2, 3: 1, 4: 1, 5: 1},
}
# Where a line is multiplied as it is stored, a wide tile needs the fewest loads.
DIRECT_SHAPES = _SHAPES | {"avx512": dict.fromkeys(range(1, 7), 4)}
# Unpacking codes takes registers too.
UNPACKING_SHAPES = {
    "avx512": {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 6: 2, 8: 2},
    "avx2": {1: 4, 2: 1, 3: 1, 4: 1},
    "neon": {1: 2, 2: 1, 3: 1},
}


@dataclass(frozen=True)
class Dot:
    """A dot-product instruction. This base class is the fused multiply-add."""

    name: str
    instruction_set: str
    features: tuple[str, ...] = ()  # The further CPU features that it needs, by LLVM's names.
    intrinsic: str = ""

    term_inputs: ClassVar[int] = 1  # The inputs in one term.
    sums: ClassVar[ir.VectorType] = FLOATS16  # The accumulator of one row and panel.

    @property
    def key(self) -> str:
        return f"{type(self).__name__}_{self.name}_{self.instruction_set}"

    def usable(self) -> bool:
        native = self.instruction_set == target.instruction_set()
        return native and target.features().issuperset(self.features)

    def takes(self, format: Format) -> bool:
        return not format.precision.peak

    def arranged(self, format: Format) -> Format:
        """Return the format with the memory layout that this instruction reads."""
        return format

    def shapes(self, format: Format) -> Shapes:
        unpacks = format.groups and format.code != Element.FP32
        return (UNPACKING_SHAPES if unpacks else _SHAPES)[self.instruction_set]

    def line_terms(self, format: Format) -> int:
        """Return how many terms of an activation row multiply one line of a panel."""
        return format.fields // self.term_inputs

    @property
    def group_extras(self) -> int:
        """The number of words after a group's terms in a row: their sum; for integers, the unit."""
        return 1

    def terms(self, builder: Builder, format: Format, x: Value) -> Value:
        """Lay out 16 rounded activations as terms. Integers come in the low bits of x."""
        factors = [1 / format.float_factor(lane % format.fields) for lane in range(LANES)]
        return builder.fmul(x, FLOATS16(factors))

    def start(self, builder: Builder, format: Format, sum_x: Value) -> Value:
        """Return a group's initial accumulator. `sum_x` points to the sum of its activations."""
        return self.sums(None)

    def operand(self, builder: Builder, format: Format, line: Value, term: int) -> Value:
        return format.floats(builder, line, term)

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        """Add to `sums` the products of the operand w and the term x, which is in every lane."""
        return vectors.fma(builder, x, w, sums)

    def finish(self, builder: Builder, format: Format, sums: Value) -> Value:
        """Reduce the accumulator that `add` leaves to one sum in each lane."""
        return sums

    def call(self, builder: Builder, intrinsic: str, result: ir.Type, *operands: Value) -> Value:
        """Emit an intrinsic. Every instruction that some CPUs lack goes through here."""
        return call_named(builder, f"llvm.{intrinsic}", result, *operands)

    def hidden(self, builder: Builder, register: Value) -> Value:
        """Pass a value through an empty asm statement, so that LLVM cannot reason about it."""
        signature = ir.FunctionType(register.type, [register.type])
        constraint = "=w,0" if self.instruction_set == "neon" else "=v,0"
        return builder.asm(signature, "", constraint, [register], False)

    def each_register(self, builder: Builder, emit: Callable[..., Value], *values: Value) -> Value:
        return by_register(builder, target.REGISTER_BITS[self.instruction_set], emit, *values)

    def accumulate(self, builder: Builder, intrinsic: str, *operands: Value) -> Value:
        """Emit, for each register, an instruction that adds to its first operand."""

        def emit(sums: Value, *factors: Value) -> Value:
            return self.call(builder, intrinsic, sums.type, sums, *factors)

        return self.each_register(builder, emit, *operands)


class Bf16Pairs(Dot):
    """`vdpbf16ps` does two FMAs, the upper half first. Swapped pairs make it the plain chain."""

    term_inputs = 2

    def takes(self, format: Format) -> bool:
        return format.precision == Precision.BF16

    def arranged(self, format: Format) -> Format:
        return replace(format, fields=2)

    def shapes(self, format: Format) -> Shapes:
        return DIRECT_SHAPES[self.instruction_set]

    def terms(self, builder: Builder, format: Format, x: Value) -> Value:
        return pick(builder, cast(builder, x, I16), [2 * (k ^ 1) + 1 for k in range(LANES)])

    def operand(self, builder: Builder, format: Format, line: Value, term: int) -> Value:
        return line

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        return self.accumulate(builder, self.intrinsic, sums, w, cast(builder, x, I32))
