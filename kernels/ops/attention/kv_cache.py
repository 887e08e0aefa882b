"""The KV cache's layout, and what queries, keys and values go through on the way to it."""

import numpy as np

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, Element, padded
from cpuinfer.kernels.matmul.product import page_product
from cpuinfer.kernels.matmul.tile import Walk
from cpuinfer.kernels.ops.attention.heads import Heads, norm_and_rotate, query_heads
from cpuinfer.kernels.ops.attention.paging import IN_ORDER
from cpuinfer.kernels.ops.norm import NormWeights, normalize
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row
from cpuinfer.kernels.simd.functions import ROUNDER, load_until, log, prefetch_floats
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Ints,
    Struct,
    as_floats,
    as_shorts,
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
_SMALLEST_RANGE = 1e-30
_FP16_MAX = 65504.0
_CACHE_LINE = 64
_ROWS_AHEAD = 3


class Cache(Struct):
    """One layer's pages. For each KV head a page holds a block:

    keys `[dimension][16 tokens]`, values `[dimension / 16][16 tokens][16 dimensions]` and, if they
    are int8, 16 fp32 scales of the keys and 16 of the values. Keys that lie like values are
    transposed as they are read. A page of latents has one block for all heads.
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
    in_order: Ints  # The table of pages that have been copied side by side.


def make_cache(heads: Heads, element: Element, layout: int, instruction_set: str) -> Cache:
    """Lay out a layer's cache. Its data comes later, when the pool has been sized."""
    line, quantized = LANES * element.bits // 8, element == Element.INT8
    keys = padded(heads.key_size) * line
    scales_at = keys if layout == LATENT else keys + heads.padded_size * line
    block = scales_at + 2 * 4 * PAGE_TOKENS * quantized
    return Cache(
        data=None,
        layout=layout,
        page_bytes=block if layout == LATENT else heads.kv_count * block,
        block_bytes=0 if layout == LATENT else block,
        keys_bytes=keys,
        values_at=0 if layout == LATENT else keys,
        scales_at=scales_at,
        line_bytes=line,
        quantized=quantized,
        keys_product=page_product(Walk.KEYS, element, instruction_set),
        values_product=page_product(Walk.VALUES, element, instruction_set),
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
        for line in range(offset, offset + square, _CACHE_LINE):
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
    for part in range(0, count * line, _CACHE_LINE):
        for offset in range(part, cache.scales_at, PAGE_TOKENS * line):
            store(target + offset, 0, load(source + offset, 0))
    for offset in range(0, 2 * PAGE_TOKENS if cache.quantized else 0, PAGE_TOKENS):
        copy(scales(cache, out) + (offset + place), scales(cache, block) + (offset + slot), count)


class StoreKV(Operation):
    """Normalises and rotates queries and keys in place, and stores keys and values.

    A task is one KV head, and the pages whose first row is among 16 rows.
    """

    step: Step
    pages: Ints  # [rows]
    qkv: Rows
    key_column: int
    value_column: int  # It may be the keys': a value is read before its key is rotated.
    heads: Heads
    cache: Cache
    angles: Rows
    q_norm: NormWeights
    k_norm: NormWeights
    v_norm: NormWeights
    growth: float  # Queries are multiplied by 1 + growth * ln(1 + position // growth_period).
    growth_period: int

    def tasks(self, threads: int) -> int:
        return ceil_div(self.qkv.count[0], PAGE_TOKENS) * self.heads.kv_count

    def run(self, task: int, scratch: Bytes) -> None:
        heads, cache, size, spare = self.heads, self.cache, self.heads.size, as_floats(scratch)
        kv_head, start = task % heads.kv_count, task // heads.kv_count * PAGE_TOKENS
        first, count = query_heads(heads, kv_head)
        staged = scratch + 4 * (heads.padded_size + LANES)
        for index in range(_next_page(self, start), _next_page(self, start + PAGE_TOKENS)):
            qkv, position = row(self.qkv, index), self.step.positions[index]
            coming = row(self.qkv, index + _ROWS_AHEAD)
            prefetch_floats(coming + first * size, count * size)
            prefetch_floats(coming + (self.key_column + kv_head * size), size)
            prefetch_floats(coming + (self.value_column + kv_head * size), size)
            block = cache.data + (
                self.pages[index] * cache.page_bytes + kv_head * cache.block_bytes
            )
            slot, value = position % PAGE_TOKENS, qkv + (self.value_column + kv_head * size)
            if present(self.v_norm):
                normalize(self.v_norm, value, spare + LANES, size, False, spare)
                value = spare + LANES
            value_scale = store_token(cache, value, size, block + cache.values_at, slot, 0.0)

            key = qkv + (self.key_column + kv_head * size)
            for head in range(count + 1):
                x = qkv + (first + head) * size if head < count else key
                norm = self.q_norm if head < count else self.k_norm
                norm_and_rotate(x, size, norm, self.angles, index, spare)
            if self.growth:
                factor = np.float32(1.0 + self.growth * log(1.0 + position // self.growth_period))
                for k in range(first * size, (first + count) * size):
                    qkv[k] *= factor

            if cache.layout != BY_DIMENSION:
                key_scale = store_token(cache, key, size, block, slot, 0.0)
            elif _fills_page(self, index - slot, self.pages[index]):
                key_scale = store_token(cache, key, size, staged, slot, 0.0)
                if slot == PAGE_TOKENS - 1:
                    transpose_keys(cache, staged, block, block)
            else:
                key_scale = _scatter_key(cache, key, size, block, slot, scratch)
            if cache.quantized:
                scales(cache, block)[slot] = key_scale
                scales(cache, block)[PAGE_TOKENS + slot] = value_scale

    def scratch_bytes(self) -> int:
        return 4 * (self.heads.padded_size + LANES) + self.cache.keys_bytes


@helper
def _next_page(op: StoreKV, index: int) -> int:
    """Return the first row from `index` on that starts a page in this step, or else the end."""
    while 0 < index < op.qkv.count[0] and op.pages[index] == op.pages[index - 1]:
        index += 1
    return min(index, op.qkv.count[0])


@helper
def _fills_page(op: StoreKV, first: int, page: int) -> bool:
    last, positions = first + PAGE_TOKENS - 1, op.step.positions
    if first < 0 or last >= op.qkv.count[0]:
        return False
    consecutive = positions[last] - positions[first] == last - first
    return consecutive and op.pages[first] == page == op.pages[last]


@helper
def store_token(cache: Cache, x: Floats, size: int, out: Bytes, slot: int, least: float) -> float:
    """Write x as a value lies. Returns its scale, which covers at least `least`."""
    line = out + slot * cache.line_bytes
    return narrow(x, size, line, PAGE_TOKENS * LANES, cache.quantized, least)


@helper
def _scatter_key(
    cache: Cache, key: Floats, size: int, out: Bytes, slot: int, spare: Bytes
) -> float:
    scale = narrow(key, size, spare, LANES, cache.quantized, 0.0)
    if cache.quantized:
        for dimension in range(size):
            out[dimension * PAGE_TOKENS + slot] = spare[dimension]
    else:
        for dimension in range(size):
            as_shorts(out)[dimension * PAGE_TOKENS + slot] = as_shorts(spare)[dimension]
    return scale


@helper
def narrow(x: Floats, size: int, out: Bytes, stride: int, quantized: bool, least: float) -> float:
    """Write a head's vectors `stride` elements apart, and return its scale.

    fp16 saturates. A NaN stays one: in int8, through the scale.
    """
    scale = splat(1.0)
    if quantized:
        peak, poison = at_least(splat(_SMALLEST_RANGE), least), splat(0.0)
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
