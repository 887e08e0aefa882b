"""Emits the code that unpacks the codes and scales of a panel's block, for 16 outputs at once."""

from collections.abc import Callable
from functools import reduce

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.gguf.codebooks import entries
from cpuinfer.kernels.matmul.gguf.fields import (
    OCTET,
    AnyScale,
    Bits,
    Codebook,
    Fp8Scale,
    PowerScale,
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

_EACH_BYTE = 0x01010101
_EACH_NIBBLE = 0x11111111
_SIGNS = 8 * _EACH_NIBBLE  # The top bit of each of an octet's codes.
_LAST_SIGN = 1 << 31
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

    return _assembled(builder, word, pieces, _EACH_BYTE)


def octet_codes(builder: Builder, block: Value, book: Codebook, octet: int) -> list[Value]:
    """Look up the codes of eight inputs, as two words of four bytes.

    On the way they are one word: the first four in its bytes' low halves, the rest in the high.
    """
    per_octet = OCTET // entries(book.name).shape[1]
    nibbles = _signs(builder, block, book, octet)
    for part in range(per_octet):
        index = _number(builder, block, book.entry(octet * per_octet + part))
        digits = builder.shl(_gathered(builder, book, index), constant(INTS16, 4 * part))
        nibbles = builder.or_(nibbles, digits)
    halves = (nibbles, builder.lshr(nibbles, constant(INTS16, 4)))
    return [builder.and_(half, constant(INTS16, 15 * _EACH_BYTE)) for half in halves]


def looked_up(builder: Builder, codes: Value, values: list[int]) -> Value:
    """Replace each byte of the codes by its entry in a table of 16."""
    instruction_set = target.instruction_set_of(builder.module)

    def shuffle(indices: Value) -> Value:
        table = ir.Constant(indices.type, values * (indices.type.count // len(values)))
        return call_named(builder, _SHUFFLES[instruction_set], indices.type, table, indices)

    bits = target.REGISTER_BITS[instruction_set]
    return cast(builder, by_register(builder, bits, shuffle, cast(builder, codes, I8)), I32)


def group_scale(builder: Builder, block: Value, scale: AnyScale, group: int) -> Value:
    if isinstance(scale, PowerScale):
        exponent = builder.zext(_bytes(builder, block, scale.at), INTS16)
        double = builder.bitcast(builder.shl(exponent, constant(INTS16, 23)), FLOATS16)
        return builder.fmul(double, constant(FLOATS16, 0.5))
    if isinstance(scale, Fp8Scale):
        stored = builder.and_(_bytes(builder, block, scale.at + group), constant(BYTES16, 0x7F))
        return builder.fmul(vectors.widen(builder, Element.FP8, stored), constant(FLOATS16, 128))
    if scale.scattered:
        half = builder.trunc(_number(builder, block, scale.half), SHORTS16)
        half = builder.bitcast(half, HALVES16)
    else:
        half = vectors.read(builder, Element.FP16, _field(builder, block, scale.at), I64(0))
    value = vectors.widen(builder, Element.FP16, half)
    if scale.unit != 1:
        value = builder.fmul(value, constant(FLOATS16, scale.unit))
    if scale.integer:
        pieces = scale.integer(group)
        if scale.signed:
            integer = builder.sext(_bytes(builder, block, pieces[0].at), INTS16)
        else:
            integer = _number(builder, block, pieces)
        integer = builder.sub(integer, constant(INTS16, scale.less))
        value = builder.fmul(value, builder.sitofp(integer, FLOATS16))
    return builder.fneg(value) if scale.negated else value


def _field(builder: Builder, block: Value, at: int) -> Value:
    return builder.gep(block, [I64(LANES * at)])


def _bytes(builder: Builder, block: Value, at: int) -> Value:
    return vectors.read(builder, Element.INT8, _field(builder, block, at), I64(0))


def _number(builder: Builder, block: Value, pieces: list[Bits]) -> Value:
    """Join a number from bytes that are interleaved one by one."""
    return _assembled(builder, lambda at: builder.zext(_bytes(builder, block, at), INTS16), pieces)


def _assembled(
    builder: Builder, read: Callable[[int], Value], pieces: list[Bits], repeat: int = 1
) -> Value:
    """Join bit fields into a number in each lane, or in each byte that `repeat` marks."""

    def placed(bits: Bits) -> Value:
        move = builder.lshr if bits.shift > bits.to else builder.shl
        moved = move(read(bits.at), constant(INTS16, abs(bits.shift - bits.to)))
        return builder.and_(moved, constant(INTS16, bits.mask * repeat))

    return reduce(builder.or_, map(placed, pieces))


def _signs(builder: Builder, block: Value, book: Codebook, octet: int) -> Value:
    """Spread an octet's signs to the top bits of their inputs' codes."""
    signs = _number(builder, block, book.signs(octet))
    if book.sign_bits == 1:
        return builder.and_(builder.neg(signs), constant(INTS16, _SIGNS))
    # Four copies, 7 bits apart, put bit i on bit 8i + 3 and bit 4 + i on bit 8i + 7.
    seven = builder.and_(signs, constant(INTS16, 0x7F))
    copies = builder.mul(seven, constant(INTS16, 0x01020408))
    spread = builder.and_(copies, constant(INTS16, _SIGNS))
    if book.sign_bits == OCTET:
        last = builder.shl(signs, constant(INTS16, 24))
    else:  # The product's top bit is the lowest bit of the sum of the seven.
        last = builder.mul(spread, constant(INTS16, _EACH_NIBBLE))
    return builder.or_(spread, builder.and_(last, constant(INTS16, _LAST_SIGN)))


def _gathered(builder: Builder, book: Codebook, index: Value) -> Value:
    """Load each lane's entry, with its digits laid out as in `octet_codes`."""
    name = f"codebook_{book.name}"
    if name not in builder.module.globals:
        digits = entries(book.name)
        inputs = np.arange(digits.shape[1])
        words = (digits << inputs % 4 * 8 + inputs // 4 * 4).sum(axis=1).tolist()
        cgutils.global_constant(builder, name, ir.ArrayType(I32, len(words))(words))
    table = builder.bitcast(builder.module.globals[name], I32.as_pointer())
    lanes = INTS16(ir.Undefined)
    for lane in range(LANES):
        entry = builder.zext(builder.extract_element(index, I32(lane)), I64)
        lanes = builder.insert_element(lanes, builder.load(builder.gep(table, [entry])), I32(lane))
    return lanes
