"""Vectors of 16 pairs of 16-bit integers, a pair in each 32-bit lane.

One x86 instruction multiplies twice as many of these as of floats. Integer sums are exact, so each
instruction set may add them up in its own way.
"""

from llvmlite import ir
from numba import types

from cpuinfer.kernels import target
from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.native import I16, I32, call_named, primitive
from cpuinfer.kernels.vectors import INTS16, SHORTS16, VECTOR, Builder, Value, constant

_HALVES = ir.VectorType(I16, 2 * LANES)


def _pick(builder: Builder, a: Value, b: Value, lanes: range | list[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def dot(builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    """sums + a.low * b.low + a.high * b.high, in each lane."""
    a, b = (builder.bitcast(pairs, _HALVES) for pairs in (a, b))
    if builder.module.triple.startswith("aarch64"):
        for half in (range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)):
            factors = (builder.sext(_pick(builder, x, x, half), INTS16) for x in (a, b))
            sums = builder.add(sums, builder.mul(*factors))
        return sums
    if target.instruction_set() == "avx512":
        return _dot_register(builder, "avx512.pmaddw.d.512", a, b, sums)
    low, high = (
        _dot_register(
            builder,
            "avx2.pmadd.wd",
            *(_pick(builder, x, x, range(2 * first, 2 * first + LANES)) for x in (a, b)),
            _pick(builder, sums, sums, range(first, first + LANES // 2)),
        )
        for first in (0, LANES // 2)
    )
    return _pick(builder, low, high, range(LANES))


def _dot_register(builder: Builder, instruction: str, a: Value, b: Value, sums: Value) -> Value:
    sums = builder.add(sums, call_named(builder, f"llvm.x86.{instruction}", sums.type, a, b))
    # An empty statement that hides the sum, or LLVM would regroup the additions and spill.
    return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", "=v,0", [sums], False)


def unpack_pair(builder: Builder, code: Element, words: Value, index: int) -> Value:
    """Field `index` of each half of a word: inputs `index` and `index + code.fields / 2`."""
    halves = builder.lshr(builder.bitcast(words, _HALVES), _HALVES([index * code.bits] * 2 * LANES))
    return builder.and_(builder.bitcast(halves, INTS16), constant(INTS16, 0x10001 * code.largest))


@primitive(types.void, None, types.int64, VECTOR, types.int64)
def store_pairs(builder: Builder, pointer: Value, index: Value, x: Value, fields: Value) -> None:
    """Store the low bits of x as 8 pairs from word `index` on, paired as `unpack_pair` does."""
    shorts = builder.trunc(builder.bitcast(x, INTS16), SHORTS16)
    slot = builder.bitcast(builder.gep(pointer, [index]), SHORTS16.as_pointer())
    for size in (Element.UINT8.fields, Element.UINT4.fields):
        order = [k - k % size + k % size // 2 + k % 2 * size // 2 for k in range(LANES)]
        with builder.if_then(builder.icmp_signed("==", fields, fields.type(size))):
            builder.store(_pick(builder, shorts, shorts, order), slot, align=1)
