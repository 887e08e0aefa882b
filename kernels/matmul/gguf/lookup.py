"""Emits the code that looks the IQ types' codes up in their codebooks, for 16 outputs at once.

AVX-512 permutes the whole codebook, 32 entries at a time. Other CPUs load each entry by itself.
"""

from functools import reduce
from itertools import zip_longest

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.gguf.codebooks import entries
from cpuinfer.kernels.matmul.gguf.fields import OCTET, WORD_INPUTS, Bits, Codebook
from cpuinfer.kernels.matmul.gguf.unpack import EACH_BYTE, lane_bytes, number, word_codes
from cpuinfer.kernels.simd import target
from cpuinfer.kernels.simd.emit import cast, joined, pick
from cpuinfer.kernels.simd.native import I16, I32, I64
from cpuinfer.kernels.simd.vectors import INTS16, Builder, Value, constant

_EACH_NIBBLE = 0x11111111
_SIGNS = 8 * _EACH_NIBBLE  # The top bit of each of an octet's codes.
_LAST_SIGN = 1 << 31
_SHORTS = ir.VectorType(I16, 2 * LANES)  # One entry of each output, and then the next one.
_PERMUTED_ENTRIES = 64


def pair_inputs(book: Codebook) -> int:
    return 2 * entries(book.name).shape[1]


def pair_codes(builder: Builder, block: Value, book: Codebook, pair: int) -> list[Value]:
    """Look up the codes of two neighbouring entries, as words of four bytes.

    Only the low four bits of a byte count, and on x86 its top bit is clear.
    """
    wide = target.instruction_set_of(builder.module) == "avx512"
    words = (_permuted_digits if wide else _gathered_digits)(builder, block, book, pair)
    inputs = range(pair * pair_inputs(book), (pair + 1) * pair_inputs(book), WORD_INPUTS)
    signs = (_word_signs(builder, block, book, k) for k in inputs)
    return [builder.or_(*both) for both in zip(words, signs, strict=True)]


def _word_signs(builder: Builder, block: Value, book: Codebook, k: int) -> Value:
    """Return 8 in the byte of each negative one of inputs k to k + 3."""
    if book.spread_signs:
        return word_codes(builder, block, book.spread_signs(k))
    nibbles = _octet_signs(builder, block, book, k // OCTET)
    moved = builder.lshr(nibbles, constant(INTS16, k % OCTET))
    return builder.and_(moved, constant(INTS16, 8 * EACH_BYTE))


def _octet_signs(builder: Builder, block: Value, book: Codebook, octet: int) -> Value:
    """Spread an octet's signs: the first four to bit 3 of each byte, and the others to bit 7."""
    signs = number(builder, block, book.signs(octet))
    if book.sign_bits == 1:
        return builder.and_(builder.neg(signs), constant(INTS16, _SIGNS))
    # Four copies of the seven, 7 bits apart, put bit i on bit 8i + 3 and bit 4 + i on bit 8i + 7.
    copies = builder.mul(signs, constant(INTS16, 0x01020408))
    spread = builder.and_(copies, constant(INTS16, _SIGNS))
    # This product's top bit is the lowest bit of their sum.
    last = builder.mul(spread, constant(INTS16, _EACH_NIBBLE))
    return builder.or_(spread, builder.and_(last, constant(INTS16, _LAST_SIGN)))


def _gathered_digits(builder: Builder, block: Value, book: Codebook, pair: int) -> list[Value]:
    digits = entries(book.name)
    inputs = np.arange(digits.shape[1])
    table = _table(builder, book, I32, digits << inputs % 4 * 8 + inputs // 4 * 4)
    words = []
    for entry in (2 * pair, 2 * pair + 1):
        index, lanes = number(builder, block, book.entry(entry)), INTS16(ir.Undefined)
        for lane in range(LANES):
            place = builder.gep(
                table, [builder.zext(builder.extract_element(index, I32(lane)), I64)]
            )
            lanes = builder.insert_element(lanes, builder.load(place), I32(lane))
        if len(inputs) == WORD_INPUTS:
            words.append(lanes)
        else:
            halves = (lanes, builder.lshr(lanes, constant(INTS16, 4)))
            words += [builder.and_(half, constant(INTS16, 15 * EACH_BYTE)) for half in halves]
    return words


def _permuted_digits(builder: Builder, block: Value, book: Codebook, pair: int) -> list[Value]:
    """An entry is 16 bits here: its even digits in the low byte, and the odd ones in the high."""
    digits = entries(book.name)
    inputs = np.arange(digits.shape[1])
    width = 16 // len(inputs)
    table = _table(builder, book, I16, digits << inputs % 2 * 8 + inputs // 2 * width)
    fields = zip_longest(book.entry(2 * pair), book.entry(2 * pair + 1), fillvalue=Bits(0, 0, 0))
    parts = [_both_fields(builder, block, *both) for both in fields]
    found = _permuted(builder, table, range(len(digits)), parts[0], reduce(builder.or_, parts))
    words = []
    for first in (0, LANES):
        twice = pick(builder, found, [first + lane // 2 for lane in range(2 * LANES)])
        for shift in range(0, 8, 2 * width):
            word = cast(builder, builder.lshr(twice, _SHORTS([shift, shift + width] * LANES)), I32)
            words.append(
                word if width == 4 else builder.and_(word, constant(INTS16, 3 * EACH_BYTE))
            )
    return words


def _both_fields(builder: Builder, block: Value, *fields: Bits) -> Value:
    """Place a bit field of each of two indices."""

    def each(numbers: list[int]) -> Value:
        return _SHORTS([number for number in numbers for _ in range(LANES)])

    stored = joined(builder, [lane_bytes(builder, block, bits.at) for bits in fields])
    lowered = builder.lshr(builder.zext(stored, _SHORTS), each([bits.shift for bits in fields]))
    placed = builder.shl(lowered, each([bits.to for bits in fields]))
    return builder.and_(placed, each([bits.mask for bits in fields]))


def _permuted(builder: Builder, table: Value, part: range, low: Value, index: Value) -> Value:
    """Look the indices up in a part of the table. `low` has at least their lowest six bits."""
    half = len(part) // 2
    bit = builder.and_(index, _SHORTS([half] * _SHORTS.count))
    upper = builder.icmp_unsigned("!=", bit, _SHORTS(None))
    if half > _PERMUTED_ENTRIES:
        found = (_permuted(builder, table, side, low, index) for side in (part[half:], part[:half]))
        return builder.select(upper, *found)

    # Each instruction leaves the indices that it is not for, which LLVM would do by blending.
    for start, chosen in ((part.start, builder.not_(upper)), (part.start + half, upper)):
        place = builder.bitcast(builder.gep(table, [I64(start)]), _SHORTS.as_pointer())
        operands = [low, builder.load(place), table, chosen]
        signature = ir.FunctionType(_SHORTS, [operand.type for operand in operands])
        text = f"vpermi2w {2 * (start + _SHORTS.count)}($3), $2, $0 {{$4}}"
        low = builder.asm(signature, text, "=v,0,v,r,^Yk", operands, False)
    return low


def _table(builder: Builder, book: Codebook, element: ir.IntType, placed: np.ndarray) -> Value:
    """Return the codebook as a constant, from each entry's digits in their places."""
    name = f"codebook_{book.name}"
    if name not in builder.module.globals:
        array = ir.ArrayType(element, len(placed))(placed.sum(axis=1).tolist())
        cgutils.global_constant(builder, name, array).align = 64
    return builder.bitcast(builder.module.globals[name], element.as_pointer())
