"""Latent attention's way into the cache and out of it. Between them, heads are stacked."""

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS, TASK_ROWS
from cpuinfer.kernels.matmul.linear import ExpertRows
from cpuinfer.kernels.ops.attention.heads import Heads, rotate, stacked_at
from cpuinfer.kernels.ops.attention.integer_cache import round_codes, store_key, store_value
from cpuinfer.kernels.ops.attention.kv_cache import Cache, scales, store_token
from cpuinfer.kernels.ops.norm import NormWeights, normalize
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Ints, as_floats, copy, present

# In int8, a RoPE key's range is at least this many of its latent's steps, which bounds the ratio
# of their scales.
_LEAST_STEPS = 0.125


def make_blocks(heads: int, max_rows: int) -> ExpertRows:
    expert, first, rows = np.zeros((3, heads * -(-max_rows // TASK_ROWS)), np.int32)
    return ExpertRows(expert=expert, first=first, rows=rows)


class StoreLatent(Operation):
    """Write each token's normalised latent and its rotated key to their page."""

    step: Step
    pages: Ints  # [rows]
    x: Rows  # The latent, and from a whole vector on the key.
    heads: Heads
    cache: Cache
    norm: NormWeights
    angles: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        heads, cache, spare = self.heads, self.cache, as_floats(scratch)
        for index in task_rows(self.x, task):
            latent, slot = row(self.x, index), self.step.positions[index] % PAGE_TOKENS
            key = latent + heads.padded_size
            block = cache.data + self.pages[index] * cache.page_bytes
            normalize(self.norm, latent, latent, heads.size, False, spare)
            rotate(key, self.angles, index, spare)
            keys, key_size = block + heads.padded_size * cache.line_bytes, self.angles.width
            if present(cache.rounding):
                scale = round_codes(cache.rounding.codes, latent, heads.size, spare)
                store_key(spare, heads.size, block, slot)
                store_value(spare, heads.size, block + cache.values_at, slot)
                key_scale = round_codes(cache.rounding.rope_codes, key, key_size, spare)
                store_key(spare, key_size, keys, slot)
            else:
                scale = store_token(cache, latent, heads.size, block, slot, 0.0)
                key_scale = store_token(cache, key, key_size, keys, slot, scale * _LEAST_STEPS)
            if cache.quantized:
                scales(cache, block)[slot] = key_scale
                scales(cache, block)[PAGE_TOKENS + slot] = scale

    def scratch_bytes(self) -> int:
        return self.cache.keys_bytes


class StackHeads(Operation):
    """Give each query a row of `plain`, and put its last part, rotated, at the end of `queries`.

    `blocks` has each head's rows, for products in which a head is an expert.
    """

    x: Rows
    heads: Heads
    angles: Rows
    plain: Rows
    queries: Rows
    blocks: ExpertRows

    def tasks(self, threads: int) -> int:
        blocks, tokens, count = self.blocks, self.x.count[0], 0
        for head in range(self.heads.count):
            for first in range(0, tokens, TASK_ROWS):
                blocks.expert[count], blocks.first[count] = head, head * tokens + first
                blocks.rows[count] = min(TASK_ROWS, tokens - first)
                count += 1
        blocks.count, self.plain.count[0] = count, self.heads.count * tokens
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        heads, plain, rotary = self.heads, self.plain.width, self.angles.width
        for index in task_rows(self.x, task):
            for head in range(heads.count):
                x = row(self.x, index) + head * (plain + rotary)
                copy(stacked_at(self.plain, heads, index, head), x, plain)
                end = stacked_at(self.queries, heads, index, head) + heads.padded_size
                copy(end, x + plain, rotary)
                rotate(end, self.angles, index, as_floats(scratch))


class JoinHeads(Operation):
    """Put a token's stacked heads side by side, from `column` on."""

    x: Rows
    heads: Heads
    out: Rows
    column: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        size = self.x.width
        for index in task_rows(self.out, task):
            for head in range(self.heads.count):
                out = row(self.out, index) + (self.column + head * size)
                copy(out, stacked_at(self.x, self.heads, index, head), size)
