"""Vectors of 16 floats, with only those operations that IEEE 754 rounds exactly.

LLVM lowers a vector to one zmm, two ymm or four NEON registers. A number next to a vector is
rounded to fp32 and repeated in every lane.
"""

import operator
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_cast, models, register_model

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.simd import target
from cpuinfer.kernels.simd.native import I8, I16, I32, I64, Function, call_named, define, primitive

Vector = Any
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
FLOATS16, INTS16, SHORTS16, BYTES16, HALVES16 = (
    ir.VectorType(element, LANES) for element in (ir.FloatType(), I32, I16, I8, ir.HalfType())
)


class _LanesType(types.Type):
    pass


VECTOR, MASK = _LanesType("vector"), _LanesType("mask")
_INDEX, _FLOAT = types.int64, types.float32


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        lanes = FLOATS16 if kind == VECTOR else ir.VectorType(ir.IntType(1), LANES)
        super().__init__(manager, kind, lanes)


def constant(kind: ir.VectorType, value: float) -> Value:
    return kind([value] * LANES)


@primitive(VECTOR, _FLOAT)
def splat(builder: Builder, value: Value) -> Value:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, constant(INTS16, 0))


@lower_cast(types.Number, _LanesType)
def _from_number(context: Any, builder: Builder, source: Any, _target: Any, value: Value) -> Value:
    return splat(builder, context.cast(builder, value, source, _FLOAT))


def _operator(name: Any, result: _LanesType, emit: Function) -> None:
    def typing(*given: Any) -> Any:
        return result(VECTOR, VECTOR) if VECTOR in given else None

    define(name, typing, emit, _LanesType, _LanesType)


_operator(operator.add, VECTOR, Builder.fadd)
_operator(operator.sub, VECTOR, Builder.fsub)
_operator(operator.mul, VECTOR, Builder.fmul)
_operator(operator.truediv, VECTOR, Builder.fdiv)
_operator(operator.lt, MASK, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_operator(operator.gt, MASK, lambda builder, a, b: builder.fcmp_ordered(">", a, b))


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """Return a * b + c, rounded once."""
    return call_named(builder, f"llvm.fma.v{LANES}f32", FLOATS16, a, b, c)


@primitive(VECTOR, VECTOR)
def sqrt(builder: Builder, x: Value) -> Value:
    return call_named(builder, f"llvm.sqrt.v{LANES}f32", FLOATS16, x)


@primitive(VECTOR, VECTOR)
def magnitude(builder: Builder, x: Value) -> Value:
    return call_named(builder, f"llvm.fabs.v{LANES}f32", FLOATS16, x)


@primitive(VECTOR, MASK, VECTOR, VECTOR)
def select(builder: Builder, mask: Value, chosen: Value, otherwise: Value) -> Value:
    return builder.select(mask, chosen, otherwise)


@primitive(VECTOR, VECTOR, VECTOR)
def at_least(builder: Builder, x: Value, floor: Value) -> Value:
    """Return the larger; a NaN in `x` stays, and one in `floor` is ignored."""
    return builder.select(builder.fcmp_ordered(">", floor, x), floor, x)


@primitive(VECTOR, VECTOR, VECTOR)
def at_most(builder: Builder, x: Value, ceiling: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", ceiling, x), ceiling, x)


@primitive(MASK, _INDEX, _INDEX)
def lanes_between(builder: Builder, start: Value, stop: Value) -> Value:
    lane = INTS16(list(range(LANES)))
    start, stop = (splat(builder, builder.trunc(bound, I32)) for bound in (start, stop))
    return builder.and_(
        builder.icmp_signed(">=", lane, start), builder.icmp_signed("<", lane, stop)
    )


@primitive(types.boolean, MASK)
def any_lane(builder: Builder, mask: Value) -> Value:
    return builder.icmp_unsigned("!=", builder.bitcast(mask, I16), I16(0))


def _tree(builder: Builder, x: Value, combine: Function) -> Value:
    """Reduce the lanes in a fixed tree: lane i with lane i + 8, then i + 4, i + 2 and i + 1."""
    for width in (8, 4, 2, 1):
        indices = ir.VectorType(I32, width)
        low, high = (indices(list(range(start, start + width))) for start in (0, width))
        x = combine(builder.shuffle_vector(x, x, low), builder.shuffle_vector(x, x, high))
    return builder.extract_element(x, I32(0))


@primitive(_FLOAT, VECTOR)
def total(builder: Builder, x: Value) -> Value:
    return _tree(builder, x, builder.fadd)


@primitive(_FLOAT, VECTOR)
def largest(builder: Builder, x: Value) -> Value:
    return _tree(builder, x, partial(at_least, builder))


@primitive(_FLOAT, VECTOR)
def first_lane(builder: Builder, x: Value) -> Value:
    return builder.extract_element(x, I32(0))


@primitive(VECTOR, VECTOR)
def power_of_two(builder: Builder, x: Value) -> Value:
    """Return 2**n, where the low bits of x hold n in two's complement and -127 < n < 128."""
    exponent = builder.shl(builder.bitcast(x, INTS16), constant(INTS16, 23))
    return builder.bitcast(builder.add(exponent, constant(INTS16, 127 << 23)), FLOATS16)


_STORED = {
    Element.FP32: FLOATS16,
    Element.FP16: HALVES16,
    Element.BF16: SHORTS16,
    Element.INT8: BYTES16,
    Element.FP8: BYTES16,
}


def _slot(builder: Builder, element: Element, pointer: Value, index: Value) -> Value:
    stored = _STORED[element]
    start = builder.gep(builder.bitcast(pointer, stored.element.as_pointer()), [index])
    return builder.bitcast(start, stored.as_pointer())


def read(builder: Builder, element: Element, pointer: Value, index: Value) -> Value:
    """Load 16 stored elements, from element `index` on, without converting them."""
    return builder.load(_slot(builder, element, pointer, index), align=1)


def widen(builder: Builder, element: Element, stored: Value) -> Value:
    if element == Element.FP8:  # Its sign, exponent and mantissa go to their places in an fp16.
        moved = builder.shl(builder.sext(stored, SHORTS16), constant(SHORTS16, 7))
        half = builder.bitcast(builder.and_(moved, constant(SHORTS16, ~0x4000)), HALVES16)
        return builder.fpext(half, FLOATS16)
    if element == Element.FP16:
        return builder.fpext(stored, FLOATS16)
    if element == Element.BF16:
        return builder.bitcast(
            builder.shl(builder.zext(stored, INTS16), constant(INTS16, 16)), FLOATS16
        )
    if element == Element.INT8:
        return builder.sitofp(stored, FLOATS16)
    return stored


def _narrow(builder: Builder, element: Element, x: Value) -> Value:
    """Round to nearest, ties to even. For INT8, x holds the integer in its low bits."""
    if element == Element.FP16:
        return builder.fptrunc(x, HALVES16)
    bits = builder.bitcast(x, INTS16)
    if element == Element.BF16:
        odd = builder.and_(builder.lshr(bits, constant(INTS16, 16)), constant(INTS16, 1))
        rounded = builder.add(builder.add(bits, constant(INTS16, 0x7FFF)), odd)
        return builder.trunc(builder.lshr(rounded, constant(INTS16, 16)), SHORTS16)
    return builder.trunc(bits, BYTES16) if element == Element.INT8 else x


def _loader(element: Element) -> Function:
    def emit(builder: Builder, pointer: Value, index: Value) -> Value:
        return widen(builder, element, read(builder, element, pointer, index))

    return primitive(VECTOR, None, _INDEX)(emit)


def _storer(element: Element) -> Function:
    def emit(builder: Builder, pointer: Value, index: Value, x: Value) -> None:
        slot = _slot(builder, element, pointer, index)
        builder.store(_narrow(builder, element, x), slot, align=1)

    return primitive(types.void, None, _INDEX, VECTOR)(emit)


# load(pointer, index) and store(pointer, index, x).
_FLOAT_ELEMENTS = (Element.FP32, Element.FP16, Element.BF16)
load, load_fp16, load_bf16 = map(_loader, _FLOAT_ELEMENTS)
store, store_fp16, store_bf16 = map(_storer, _FLOAT_ELEMENTS)
store_int8 = _storer(Element.INT8)


@primitive(VECTOR, None, _INDEX, _INDEX)
def column(builder: Builder, pointer: Value, index: Value, stride: Value) -> Value:
    """Gather the floats at `index` and every `stride` on."""
    first = builder.gep(builder.bitcast(pointer, I32.as_pointer()), [index])
    lanes = INTS16(ir.Undefined)
    for lane in range(LANES):
        value = builder.load(builder.gep(first, [builder.mul(stride, I64(lane))]))
        lanes = builder.insert_element(lanes, value, I32(lane))
    return builder.bitcast(lanes, FLOATS16)


@primitive(VECTOR, VECTOR)
def nearest_bf16(builder: Builder, x: Value) -> Value:
    return widen(builder, Element.BF16, _narrow(builder, Element.BF16, x))


@primitive(types.void, None)
def prefetch(builder: Builder, pointer: Value) -> None:
    """Prefetch a cache line. Any address will do: a prefetch never faults."""
    _prefetch(builder, pointer, level=1)


@primitive(types.void, None)
def prefetch_stream(builder: Builder, pointer: Value) -> None:
    """Prefetch a line of a long run of memory, into the cache that lets most be on their way."""
    _prefetch(builder, pointer, target.streaming().cache_level)


def _prefetch(builder: Builder, pointer: Value, level: int) -> None:
    line = builder.bitcast(pointer, I8.as_pointer())
    call_named(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))


@primitive(_INDEX, _FLOAT)
def float_bits(builder: Builder, x: Value) -> Value:
    return builder.sext(builder.bitcast(x, I32), I64)
