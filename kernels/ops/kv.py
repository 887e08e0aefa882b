"""The KV cache's layout, and what queries, keys and values go through on the way to it."""

import numpy as np

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, Element, padded
from cpuinfer.kernels.matmul.product import page_product
from cpuinfer.kernels.matmul.tile import Walk
from cpuinfer.kernels.ops.norm import NormWeights, normalize
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import ROUNDER, cos_sin, load_until, log, store_until
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Ints,
    Null,
    Struct,
    as_bytes,
    as_floats,
    as_shorts,
    helper,
    present,
)
from cpuinfer.kernels.simd.vectors import (
    at_least,
    at_most,
    first_lane,
    fma,
    largest,
    load,
    magnitude,
    splat,
    store_fp16,
    store_int8,
    total,
)

_FP16_MAX = 65504.0
_SMALLEST_RANGE = 1e-30


class Heads(Struct):
    """This rank's heads. A row of `qkv` is its query heads, then its keys, then its values."""

    size: int
    padded_size: int
    per_kv: int  # Query heads that share a KV head, in the whole model.
    first: int  # Of this rank's query heads, among the model's.
    count: int
    kv_count: int
    key_column: int
    value_column: int


class Cache(Struct):
    """One layer's pages. For each KV head a page holds a block:

    keys `[dimension][16 tokens]`, values `[dimension / 16][16 tokens][16 dimensions]` and, if they
    are int8, 16 fp32 scales of the keys and 16 of the values.
    """

    data: Bytes
    page_bytes: int
    block_bytes: int
    keys_bytes: int  # The values take as many.
    quantized: bool
    keys_product: int  # For `multiply`.
    values_product: int


def block_bytes(head_size: int, element: Element) -> int:
    scales = 2 * 4 * PAGE_TOKENS if element == Element.INT8 else 0
    return 2 * padded(head_size) * PAGE_TOKENS * element.bits // 8 + scales


def make_cache(heads: Heads, element: Element, instruction_set: str) -> Cache:
    """Its data comes later, when the pool has been sized."""
    return Cache(
        data=None,
        page_bytes=heads.kv_count * block_bytes(heads.size, element),
        block_bytes=block_bytes(heads.size, element),
        keys_bytes=heads.padded_size * PAGE_TOKENS * element.bits // 8,
        quantized=element == Element.INT8,
        keys_product=page_product(Walk.KEYS, element, instruction_set),
        values_product=page_product(Walk.VALUES, element, instruction_set),
    )


@helper
def scales(cache: Cache, page: int, kv_head: int) -> Floats:
    """The keys' 16, then the values'."""
    offset = page * cache.page_bytes + kv_head * cache.block_bytes + 2 * cache.keys_bytes
    return as_floats(cache.data + offset)


@helper
def query_heads(heads: Heads, kv_head: int) -> tuple[int, int]:
    """The first and the number of this rank's query heads that use its `kv_head`."""
    start = kv_head * heads.per_kv - heads.first % heads.per_kv
    return max(start, 0), min(start + heads.per_kv, heads.count) - max(start, 0)


class Angles(Operation):
    """Each row's cosines, then its sines. The angle is rounded to fp32, as in transformers."""

    step: Step
    frequencies: Floats
    amplitude: float
    out: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        pairs = self.out.width // 2
        for index in task_rows(self.out, task):
            out, position = row(self.out, index), np.float32(self.step.positions[index])
            for pair in range(pairs):
                cos, sin = cos_sin(np.float64(position * self.frequencies[pair]))
                out[pair] = np.float32(cos) * self.amplitude
                out[pairs + pair] = np.float32(sin) * self.amplitude


class StoreKV(Operation):
    """Normalise and rotate queries and keys in place, and write keys and values to their pages."""

    step: Step
    pages: Ints  # [rows]
    qkv: Rows
    heads: Heads
    cache: Cache
    angles: Rows = Null
    q_norm: NormWeights = Null
    k_norm: NormWeights = Null
    growth: float = 0.0  # Queries are multiplied by 1 + growth * ln(1 + position // growth_period).
    growth_period: int = 1

    def tasks(self, threads: int) -> int:
        return ceil_div(self.qkv.count[0], PAGE_TOKENS) * self.heads.kv_count

    def run(self, task: int, scratch: Bytes) -> None:
        heads, cache, spare = self.heads, self.cache, as_floats(scratch)
        kv_head, start = task % heads.kv_count, task // heads.kv_count * PAGE_TOKENS
        first, count = query_heads(heads, kv_head)
        for index in range(start, min(start + PAGE_TOKENS, self.qkv.count[0])):
            qkv = row(self.qkv, index)
            key = qkv + (heads.key_column + kv_head * heads.size)
            for head in range(count + 1):
                x = qkv + (first + head) * heads.size if head < count else key
                norm = self.q_norm if head < count else self.k_norm
                if present(norm):
                    normalize(norm, x, x, heads.size, False, spare)
                if present(self.angles):
                    _rotate(x, row(self.angles, index), self.angles.width // 2, spare)
            if self.growth:
                periods = self.step.positions[index] // self.growth_period
                factor = np.float32(1.0 + self.growth * log(1.0 + periods))
                for k in range(first * heads.size, (first + count) * heads.size):
                    qkv[k] *= factor

            page, slot = self.pages[index], self.step.positions[index] % PAGE_TOKENS
            keys = cache.data + (page * cache.page_bytes + kv_head * cache.block_bytes)
            values = keys + cache.keys_bytes
            value = qkv + (heads.value_column + kv_head * heads.size)
            key_scale = _narrow(key, heads.size, as_bytes(spare), LANES, cache.quantized)
            if cache.quantized:
                for dimension in range(heads.size):
                    keys[dimension * PAGE_TOKENS + slot] = as_bytes(spare)[dimension]
            else:
                for dimension in range(heads.size):
                    as_shorts(keys)[dimension * PAGE_TOKENS + slot] = as_shorts(spare)[dimension]
            line = values + slot * (cache.keys_bytes // heads.padded_size)
            value_scale = _narrow(value, heads.size, line, PAGE_TOKENS * LANES, cache.quantized)
            if cache.quantized:
                scales(cache, page, kv_head)[slot] = key_scale
                scales(cache, page, kv_head)[PAGE_TOKENS + slot] = value_scale

    def scratch_bytes(self) -> int:
        return 4 * self.heads.padded_size


@helper
def _rotate(x: Floats, angles: Floats, pairs: int, spare: Floats) -> None:
    for index in range(0, pairs, LANES):
        a, b = load(x, index), load(x, pairs + index)
        cos, sin = load(angles, index), load(angles, pairs + index)
        store_until(x, index, pairs, a * cos - b * sin, spare)
        store_until(x + pairs, index, pairs, b * cos + a * sin, spare)


@helper
def _narrow(x: Floats, size: int, out: Bytes, stride: int, quantized: bool) -> float:
    """Write a head's vectors `stride` elements apart, and return its scale.

    fp16 saturates. A NaN stays one: in int8, through the scale.
    """
    scale = splat(1.0)
    if quantized:
        peak, poison = splat(_SMALLEST_RANGE), splat(0.0)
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
