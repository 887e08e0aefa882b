"""What queries, keys and values go through on the way to the KV cache."""

import numpy as np

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS
from cpuinfer.kernels.ops.attention.heads import Heads, norm_and_rotate, query_heads
from cpuinfer.kernels.ops.attention.integer_cache import round_codes, store_key, store_value
from cpuinfer.kernels.ops.attention.kv_cache import (
    BY_DIMENSION,
    Cache,
    narrow,
    scales,
    store_token,
    transpose_keys,
)
from cpuinfer.kernels.ops.norm import NormWeights, normalize
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row
from cpuinfer.kernels.simd.functions import log, prefetch_floats
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, as_floats, as_shorts, helper, present

_ROWS_AHEAD = 3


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
        staged, rounding = scratch + 4 * (heads.padded_size + LANES), cache.rounding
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
            values = block + cache.values_at
            if present(rounding):
                value_scale = round_codes(rounding.codes, value, size, as_floats(staged))
                store_value(as_floats(staged), size, values, slot)
            else:
                value_scale = store_token(cache, value, size, values, slot, 0.0)

            key = qkv + (self.key_column + kv_head * size)
            for head in range(count + 1):
                x = qkv + (first + head) * size if head < count else key
                norm = self.q_norm if head < count else self.k_norm
                norm_and_rotate(x, size, norm, self.angles, index, spare)
            if self.growth:
                factor = np.float32(1.0 + self.growth * log(1.0 + position // self.growth_period))
                for k in range(first * size, (first + count) * size):
                    qkv[k] *= factor

            if present(rounding):
                key_scale = round_codes(rounding.codes, key, size, as_floats(staged))
                store_key(as_floats(staged), size, block, slot)
            elif cache.layout != BY_DIMENSION:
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
