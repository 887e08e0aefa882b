"""Vectors whose 32-bit lanes each hold a term: two 16-bit integers, or four 8-bit ones.

One x86 instruction multiplies two or four times as many of these as of floats. Integer sums are
exact, so each instruction set may add them up in its own way.
"""

from llvmlite import ir
from numba import types

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.simd import target
from cpuinfer.kernels.simd.native import I8, I16, I32, call_named, primitive
from cpuinfer.kernels.simd.vectors import INTS16, VECTOR, Builder, Value, constant

_HALVES = ir.VectorType(I16, 2 * LANES)
_X86 = {
    "avx2": {16: "avx2.pmadd.wd", 8: "avx2.pmadd.ub.sw"},
    "avx512": {16: "avx512.pmaddw.d.512", 8: "avx512.pmaddubs.w.512"},
}


def dot(builder: Builder, inputs: int, codes: Value, x: Value, sums: Value) -> Value:
    """Add to `sums` the products of neighbouring integers, two by two, at twice their width.

    With four `inputs` to a term, a lane so holds two 16-bit sums, and codes must be below 128.
    """
    bits = 32 // inputs
    narrow, wide = (ir.VectorType(ir.IntType(size), 512 // size) for size in (bits, 2 * bits))
    codes, x = builder.bitcast(codes, narrow), builder.bitcast(x, narrow)
    sums = builder.bitcast(sums, wide)
    instruction_set = target.instruction_set_of(builder.module)
    if instruction_set == "neon":
        for half in (range(0, narrow.count, 2), range(1, narrow.count, 2)):
            widened = (builder.sext(_pick(builder, v, v, half), wide) for v in (codes, x))
            sums = builder.add(sums, builder.mul(*widened))
    elif instruction_set == "avx512":
        sums = _dot_register(builder, _X86["avx512"][bits], codes, x, sums)
    else:
        halves = zip(*(_halves(builder, value) for value in (codes, x, sums)), strict=True)
        low, high = (_dot_register(builder, _X86["avx2"][bits], *half) for half in halves)
        sums = _pick(builder, low, high, range(wide.count))
    return builder.bitcast(sums, INTS16)


def finish(builder: Builder, inputs: int, sums: Value) -> Value:
    """From what `dot` leaves to one 32-bit sum in each lane."""
    if inputs == 2:
        return sums
    return dot(builder, 2, sums, constant(INTS16, 0x10001), constant(INTS16, 0))


def unpack(builder: Builder, inputs: int, words: Value, index: int) -> Value:
    """A word holds two terms' codes. Term 0 has its even fields, and term 1 its odd ones."""
    bits = 16 // inputs
    halves = builder.lshr(builder.bitcast(words, _HALVES), _HALVES([index * bits] * 2 * LANES))
    mask = sum((1 << bits) - 1 << place for place in range(0, 32, 2 * bits))
    return builder.and_(builder.bitcast(halves, INTS16), constant(INTS16, mask))


@primitive(types.void, None, VECTOR, types.int64)
def store_terms(builder: Builder, pointer: Value, x: Value, inputs: Value) -> None:
    """Store the low bits of x as 16 / `inputs` terms, in the order that `unpack` gives codes."""
    for count, element in ((2, I16), (4, I8)):
        with builder.if_then(builder.icmp_signed("==", inputs, inputs.type(count))):
            narrow = builder.trunc(builder.bitcast(x, INTS16), ir.VectorType(element, LANES))
            order = sorted(range(LANES), key=lambda k: (k // (2 * count), k % 2))
            slot = builder.bitcast(pointer, narrow.type.as_pointer())
            builder.store(_pick(builder, narrow, narrow, order), slot, align=1)


def _dot_register(builder: Builder, instruction: str, a: Value, b: Value, sums: Value) -> Value:
    sums = builder.add(sums, call_named(builder, f"llvm.x86.{instruction}", sums.type, a, b))
    # An empty statement that hides the sum, or LLVM would regroup the additions and spill.
    return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", "=v,0", [sums], False)


def _halves(builder: Builder, x: Value) -> list[Value]:
    half = x.type.count // 2
    return [_pick(builder, x, x, range(first, first + half)) for first in (0, half)]


def _pick(builder: Builder, a: Value, b: Value, lanes: range | list[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))
