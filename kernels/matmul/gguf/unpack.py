"""Emits the code that unpacks the codes and scales of a panel's block, for 16 outputs at once."""

from collections.abc import Callable
from functools import reduce

from llvmlite import ir

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.gguf.fields import (
    AnyScale,
    Bits,
    Fp8Scale,
    PowerScale,
    Scale,
)
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import by_register, cast
from cpuinfer.kernels.simd.native import I8, I32, I64, call_named
from cpuinfer.kernels.simd.vectors import (
    BYTES16,
    FLOATS16,
    HALVES16,
    INTS16,
    SHORTS16,
    Builder,
    Value,
    constant,
)

EACH_BYTE = 0x01010101
_SHUFFLES = {
    "avx512": "llvm.x86.avx512.pshuf.b.512",
    "avx2": "llvm.x86.avx2.pshuf.b",
    "neon": "llvm.aarch64.neon.tbl1.v16i8",
}


def word_codes(builder: Builder, block: Value, pieces: list[Bits]) -> Value:
    """Join the codes of four inputs, a byte each, given the bit fields of the first."""

    def word(at: int) -> Value:
        pointer = builder.bitcast(_field(builder, block, at), INTS16.as_pointer())
        return builder.load(pointer, align=1)

    return _assembled(builder, word, pieces, EACH_BYTE)


def looked_up(builder: Builder, codes: Value, values: list[int]) -> Value:
    """Replace each byte of the codes by its entry in a table of 16."""
    instruction_set = target.instruction_set_of(builder.module)

    def shuffle(indices: Value) -> Value:
        table = ir.Constant(indices.type, values * (indices.type.count // len(values)))
        return call_named(builder, _SHUFFLES[instruction_set], indices.type, table, indices)

    bits = target.REGISTER_BITS[instruction_set]
    return cast(builder, by_register(builder, bits, shuffle, cast(builder, codes, I8)), I32)


def block_scale(builder: Builder, block: Value, scale: Scale) -> Value:
    """Load the part of a scale that all of a block's groups share."""
    if scale.scattered:
        half = builder.trunc(number(builder, block, scale.half), SHORTS16)
        half = builder.bitcast(half, HALVES16)
    else:
        half = vectors.read(builder, Element.FP16, _field(builder, block, scale.at), I64(0))
    value = vectors.widen(builder, Element.FP16, half)
    unit = -scale.unit if scale.negated else scale.unit
    return value if unit == 1 else builder.fmul(value, constant(FLOATS16, unit))


def group_scale(
    builder: Builder, block: Value, scale: AnyScale, group: int, shared: Callable[[Scale], Value]
) -> Value:
    """Load a group's scale. `shared` gives the `block_scale`, which callers may keep."""
    if isinstance(scale, PowerScale):
        exponent = builder.zext(lane_bytes(builder, block, scale.at), INTS16)
        double = builder.bitcast(builder.shl(exponent, constant(INTS16, 23)), FLOATS16)
        return builder.fmul(double, constant(FLOATS16, 0.5))
    if isinstance(scale, Fp8Scale):
        stored = builder.and_(lane_bytes(builder, block, scale.at + group), constant(BYTES16, 0x7F))
        return builder.fmul(vectors.widen(builder, Element.FP8, stored), constant(FLOATS16, 128))
    value = shared(scale)
    if scale.integer:
        pieces = scale.integer(group)
        if scale.signed:
            integer = builder.sext(lane_bytes(builder, block, pieces[0].at), INTS16)
        else:
            integer = number(builder, block, pieces)
        integer = builder.sub(integer, constant(INTS16, scale.less))
        value = builder.fmul(value, builder.sitofp(integer, FLOATS16))
    return value


def _field(builder: Builder, block: Value, at: int) -> Value:
    return builder.gep(block, [I64(LANES * at)])


def lane_bytes(builder: Builder, block: Value, at: int) -> Value:
    return vectors.read(builder, Element.INT8, _field(builder, block, at), I64(0))


def number(builder: Builder, block: Value, pieces: list[Bits]) -> Value:
    """Join a number from bytes that are interleaved one by one."""
    return _assembled(
        builder, lambda at: builder.zext(lane_bytes(builder, block, at), INTS16), pieces
    )


def _assembled(
    builder: Builder, read: Callable[[int], Value], pieces: list[Bits], repeat: int = 1
) -> Value:
    """Join bit fields into a number in each lane, or in each byte that `repeat` marks."""

    def placed(bits: Bits) -> Value:
        move = builder.lshr if bits.shift > bits.to else builder.shl
        moved = move(read(bits.at), constant(INTS16, abs(bits.shift - bits.to)))
        return builder.and_(moved, constant(INTS16, bits.mask * repeat))

    return reduce(builder.or_, map(placed, pieces))
