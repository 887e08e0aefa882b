"""The KV cache's layout, and how a key or a value is rounded for it."""

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, Element, padded
from cpuinfer.kernels.matmul.prepare import SMALLEST_RANGE
from cpuinfer.kernels.matmul.product import product
from cpuinfer.kernels.matmul.tile import CACHE_LINE, Method
from cpuinfer.kernels.ops.attention.heads import Heads
from cpuinfer.kernels.ops.attention.integer_cache import Rounding, copy_codes, make_rounding
from cpuinfer.kernels.ops.attention.paging import IN_ORDER
from cpuinfer.kernels.simd.functions import ROUNDER, load_until
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Ints,
    Null,
    Struct,
    as_floats,
    copy,
    helper,
    present,
)
from cpuinfer.kernels.simd.transpose import transpose_bytes, transpose_shorts
from cpuinfer.kernels.simd.vectors import (
    at_least,
    at_most,
    first_lane,
    fma,
    largest,
    load,
    magnitude,
    prefetch,
    splat,
    store,
    store_fp16,
    store_int8,
    total,
)

# How keys lie: as tiles read them; like values; or like values that are their own first part.
BY_DIMENSION, BY_TOKEN, LATENT = range(3)
_FP16_MAX = 65504.0


class Cache(Struct):
    """One layer's pages. For each KV head a page holds a block:

    keys `[dimension][16 tokens]`, values `[dimension / 16][16 tokens][16 dimensions]` and, if they
    are int8, 16 fp32 scales of the keys and 16 of the values. Keys that lie like values are
    transposed as they are read. A page of latents has one block for all heads. `integer_cache.py`
    has the order of the codes in `int8-dot`.
    """

    data: Bytes
    layout: int
    page_bytes: int
    block_bytes: int  # From one KV head's block to the next.
    keys_bytes: int
    values_at: int  # In a block, as are the scales.
    scales_at: int
    line_bytes: int  # Of 16 elements.
    quantized: bool
    keys_product: int  # For `multiply`.
    values_product: int
    rounding: Rounding  # Only in `int8-dot`.
    in_order: Ints  # The table of pages that have been copied side by side.


def make_cache(heads: Heads, layout: int, keys: Method, values: Method) -> Cache:
    """Lay out a layer's cache for these products. Its data comes once the pool has been sized."""
    element, integers = keys.format.code, bool(keys.format.precision.peak)
    line, quantized = LANES * element.bits // 8, element != Element.FP16
    keys_bytes = padded(heads.key_size) * line
    values_at = 0 if layout == LATENT and not integers else keys_bytes
    scales_at = max(keys_bytes, values_at + heads.padded_size * line)
    block = scales_at + 2 * 4 * PAGE_TOKENS * quantized
    return Cache(
        data=None,
        layout=layout,
        page_bytes=block if layout == LATENT else heads.kv_count * block,
        block_bytes=0 if layout == LATENT else block,
        keys_bytes=keys_bytes,
        values_at=values_at,
        scales_at=scales_at,
        line_bytes=line,
        quantized=quantized,
        keys_product=product(keys),
        values_product=product(values),
        rounding=make_rounding(heads, keys, values) if integers else Null,
        in_order=IN_ORDER,
    )


@helper
def scales(cache: Cache, block: Bytes) -> Floats:
    """Return a block's scales: the keys' 16, then the values'."""
    return as_floats(block + cache.scales_at)


@helper
def transpose_keys(cache: Cache, block: Bytes, coming: Bytes, out: Bytes) -> None:
    """Copy keys that lie by token as tiles read them, and prefetch those at `coming`."""
    square = PAGE_TOKENS * cache.line_bytes
    for offset in range(0, cache.keys_bytes, square):
        for line in range(offset, offset + square, CACHE_LINE):
            prefetch(coming + line)
        if cache.quantized:
            transpose_bytes(out + offset, block + offset, LANES)
        else:
            transpose_shorts(out + offset, block + offset, 2 * LANES)


@helper
def copy_tokens(cache: Cache, block: Bytes, slot: int, out: Bytes, place: int, count: int) -> None:
    """Copy a multiple of 4 tokens between blocks that lie by token."""
    line = cache.line_bytes
    source, target = block + slot * line, out + place * line
    if present(cache.rounding):
        copy_codes(cache.keys_bytes, block, slot, out, place, count)
    else:
        for part in range(0, count * line, CACHE_LINE):
            for offset in range(part, cache.scales_at, PAGE_TOKENS * line):
                store(target + offset, 0, load(source + offset, 0))
    for offset in range(0, 2 * PAGE_TOKENS if cache.quantized else 0, PAGE_TOKENS):
        copy(scales(cache, out) + (offset + place), scales(cache, block) + (offset + slot), count)


@helper
def store_token(cache: Cache, x: Floats, size: int, out: Bytes, slot: int, least: float) -> float:
    """Write x as a value lies. Returns its scale, which covers at least `least`."""
    line = out + slot * cache.line_bytes
    return narrow(x, size, line, PAGE_TOKENS * LANES, cache.quantized, least)


@helper
def narrow(x: Floats, size: int, out: Bytes, stride: int, quantized: bool, least: float) -> float:
    """Write a head's vectors `stride` elements apart, and return its scale.

    fp16 saturates. A NaN stays one: in int8, through the scale.
    """
    scale = splat(1.0)
    if quantized:
        peak, poison = at_least(splat(SMALLEST_RANGE), least), splat(0.0)
        for index in range(0, size, LANES):
            value = load_until(x, index, size, 0.0)
            peak, poison = at_least(peak, magnitude(value)), fma(value, 0.0, poison)
        scale = splat(largest(peak)) / 127.0 + total(poison)
    for index in range(0, size, LANES):
        value, place = load_until(x, index, size, 0.0), index // LANES * stride
        if quantized:
            store_int8(out, place, value / scale + ROUNDER)
        else:
            store_fp16(out, place, at_most(at_least(value, -_FP16_MAX), _FP16_MAX))
    return first_lane(scale)
