"""What a tile asks of an instruction, and the instructions that multiply floats.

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
        return (UNPACKING_SHAPES if unpacks else _SHAPES)[self.instruction_set]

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
        return DIRECT_SHAPES[self.instruction_set]

    def terms(self, builder: Builder, format: Format, x: Value) -> Value:
        return pick(builder, cast(builder, x, I16), [2 * (k ^ 1) + 1 for k in range(LANES)])

    def operand(self, builder: Builder, format: Format, line: Value, term: int) -> Value:
        return line

    def add(
        self, builder: Builder, format: Format, sums: Value, w: Value, x: Value, term: int
    ) -> Value:
        return self.accumulate(builder, self.intrinsic, sums, w, cast(builder, x, I32))
