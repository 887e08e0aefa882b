"""How an `int8-dot` cache rounds keys, values, queries and weights, and where the codes lie.

A key, a value or a query is rotated as in `w8a8`, and rounded to 8 bits with a unit of its own; a
latent's RoPE key is apart. Codes are stored 128 too high: keys as `[dimension / 4][16 tokens][4]`,
and values as `[dimension / 16][token / 4][16 dimensions][4]`. So a latent is stored twice.
"""

from functools import cache

from numba import types

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, SEGMENT_TOKENS, padded
from cpuinfer.kernels.matmul.integer_dots import Integers
from cpuinfer.kernels.matmul.prepare import SMALLEST_RANGE, preparer, put_terms
from cpuinfer.kernels.matmul.rotation import unrotated
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.ops.attention.heads import Heads
from cpuinfer.kernels.runtime.compiler import specialised
from cpuinfer.kernels.runtime.plan import ceil_div
from cpuinfer.kernels.simd.functions import ROUNDER
from cpuinfer.kernels.simd.native import (
    FLOATS,
    I64,
    Bytes,
    Floats,
    Struct,
    as_bytes,
    as_ints,
    call,
    helper,
    primitive,
)
from cpuinfer.kernels.simd.vectors import (
    VECTOR,
    Builder,
    Value,
    at_least,
    first_lane,
    fma,
    largest,
    load,
    splat,
    store,
    total,
)

LINE_CODES = 4  # Of each lane.
_LINE = LINE_CODES * LANES
_RAISED = -0x7F7F7F80  # 128 in each byte of an int32.


class Rounding(Struct):
    """The addresses of kernels that are compiled for one shape of heads."""

    codes: int  # Rounds a key or a value to bytes in order, followed by their sum and unit.
    query: int  # The same, laid out for the instruction.
    rope_codes: int  # These two are for a latent's RoPE part.
    rope_query: int
    term_inputs: int  # Of a query.
    weights: int
    unrotate: int


def make_rounding(heads: Heads, keys: Method, values: Method) -> Rounding:
    in_order = keys._replace(dot=Integers("bytes", keys.dot.instruction_set))
    size, rope = heads.padded_size, padded(heads.key_size) - heads.padded_size
    return Rounding(
        codes=preparer(in_order, size),
        query=preparer(keys, size),
        rope_codes=preparer(in_order, rope) if rope else 0,
        rope_query=preparer(keys, rope) if rope else 0,
        term_inputs=keys.dot.term_inputs,
        weights=_weight_rounder(values),
        unrotate=_unrotator(size),
    )


@cache
def _weight_rounder(method: Method) -> int:
    peak, term_inputs = method.format.precision.peak, method.dot.term_inputs

    @primitive(types.void, VECTOR, FLOATS)
    def put(builder: Builder, x: Value, out: Value) -> None:
        put_terms(builder, method, [x], out)

    def round_weights(row: Floats, start: int, stop: int) -> None:
        """Round in place. The largest ones follow the segment, and then their sum and unit do."""
        unit = at_least(largest(load(row, SEGMENT_TOKENS)), SMALLEST_RANGE) / peak
        inverse, sums = 1.0 / unit, splat(0.0)
        for key in range(start, stop, LANES):
            shifted = fma(load(row, key), inverse, ROUNDER)
            sums = sums + (shifted - ROUNDER)
            put(shifted, row + key // term_inputs)
        row[SEGMENT_TOKENS] = total(sums)
        row[SEGMENT_TOKENS + 1] = first_lane(fma(total(sums), 0.0, unit))  # A NaN stays one.

    return specialised(round_weights, method.key, method.format, method.dot)


@cache
def _unrotator(size: int) -> int:
    @primitive(types.void, FLOATS)
    def emit(builder: Builder, x: Value) -> None:
        places = [I64(index) for index in range(0, size, LANES)]
        results = unrotated(builder, [load(builder, x, place) for place in places])
        for place, result in zip(places, results, strict=True):
            store(builder, x, place, result)

    def unrotate(x: Floats) -> None:
        emit(x)

    return specialised(unrotate, str(size))


@helper
def round_query(rounding: Rounding, heads: Heads, x: Floats, out: Floats, spare: Floats) -> None:
    call(rounding.query, x, 0, heads.size, spare, out)
    if rounding.rope_query:
        start = heads.padded_size
        call(rounding.rope_query, x + start, 0, heads.key_size - start, spare, out + start)


@helper
def round_codes(rounder: int, x: Floats, size: int, codes: Floats) -> float:
    """Round a key or a value with one of `Rounding`'s kernels, and return its unit."""
    words = _words(size)
    call(rounder, x, 0, size, codes + (words + LANES), codes)
    return codes[words + 1]


@helper
def store_key(codes: Floats, size: int, out: Bytes, slot: int) -> None:
    for word in range(_words(size)):
        as_ints(out)[word * PAGE_TOKENS + slot] = as_ints(codes)[word] ^ _RAISED


@helper
def store_value(codes: Floats, size: int, out: Bytes, slot: int) -> None:
    line = out + (slot // LINE_CODES * _LINE + slot % LINE_CODES)
    for first in range(0, size, LANES):
        for lane in range(LANES):
            line[first * PAGE_TOKENS + lane * LINE_CODES] = as_bytes(codes)[first + lane] ^ 128


@helper
def _words(size: int) -> int:
    return ceil_div(size, LANES) * LANES // LINE_CODES


@helper
def copy_codes(size: int, block: Bytes, slot: int, out: Bytes, place: int, count: int) -> None:
    """Copy the keys and values of a multiple of 4 tokens. Each kind takes `size` bytes a block."""
    for token in range(count):
        for word in range(0, size // LINE_CODES, PAGE_TOKENS):
            as_ints(out)[word + place + token] = as_ints(block)[word + slot + token]
    for token in range(0, count, LINE_CODES):
        for offset in range(size + token * LANES, 2 * size, PAGE_TOKENS * LANES):
            store(out + (offset + place * LANES), 0, load(block + (offset + slot * LANES), 0))
