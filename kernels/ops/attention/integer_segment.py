"""Attention to one segment of an `int8-dot` cache, on the integer dot products.

A score is `g * query_unit * (key_unit * scale)`, where `g` is the exact sum of the query's and the
key's 8-bit codes. That of a latent's RoPE key is added in one FMA. The weights are
`coarse_exp(score - largest)`, summed down 16 lanes and then over the fixed tree. Each is multiplied
by its value's unit and rounded to 14 bits of the largest; the sum of those and the values' codes is
exact too. A key that a query cannot see gets the integer zero, which no stale code can spoil.
"""

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.matmul.product import multiply
from cpuinfer.kernels.ops.attention.attend import SCORES_STRIDE, Attend, query_stride, visible
from cpuinfer.kernels.ops.attention.heads import query_heads
from cpuinfer.kernels.ops.attention.integer_cache import LINE_CODES
from cpuinfer.kernels.ops.attention.kv_cache import LATENT, scales
from cpuinfer.kernels.ops.attention.paging import Piece
from cpuinfer.kernels.runtime.plan import ceil_div
from cpuinfer.kernels.simd.functions import INFINITY, coarse_exp, softcap
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, call, helper
from cpuinfer.kernels.simd.vectors import (
    at_least,
    fma,
    lanes_between,
    largest,
    load,
    select,
    splat,
    store,
    total,
)


def attend_integers(
    op: Attend,
    piece: Piece,
    kv_head: int,
    segment: int,
    blocks: Bytes,
    pages: Ints,
    queries: Floats,
    scores: Floats,
    parts: Floats,
) -> None:
    """Write each row's result of one segment to `parts`."""
    heads, cache = op.heads, op.cache
    group = query_heads(heads, kv_head)[1]
    rows, size = piece.tokens * group, heads.padded_size + LANES
    first_page = visible(piece, 0, segment)[0] // PAGE_TOKENS
    last_page = ceil_div(visible(piece, piece.tokens - 1, segment)[1], PAGE_TOKENS)
    key_units = scores + rows * SCORES_STRIDE
    value_units, rope_scores = key_units + SEGMENT_TOKENS, key_units + 2 * SEGMENT_TOKENS

    _score(op, blocks, pages, first_page, last_page, queries, rows, False, scores)
    for page in range(first_page, last_page):
        units = scales(cache, blocks + pages[page] * cache.page_bytes)
        store(key_units, page * PAGE_TOKENS, load(units, 0) * op.scale)
        store(value_units, page * PAGE_TOKENS, load(units, PAGE_TOKENS))
    if cache.layout == LATENT:  # `key_units` are its RoPE keys'. Latents have the values'.
        _score(op, blocks, pages, first_page, last_page, queries, rows, True, rope_scores)
        for key in range(first_page * PAGE_TOKENS, last_page * PAGE_TOKENS, LANES):
            latent_unit, rope_unit = load(value_units, key) * op.scale, load(key_units, key)
            store(key_units, key, 1.0)
            for place in range(key, rows * SCORES_STRIDE, SCORES_STRIDE):
                rope_score = load(rope_scores, place) * rope_unit
                store(scores, place, fma(load(scores, place), latent_unit, rope_score))

    for token in range(piece.tokens):
        start, stop = visible(piece, token, segment)
        for index in range(token * group, (token + 1) * group if start < stop else 0):
            row, part = scores + index * SCORES_STRIDE, parts + index * size
            for key in range(first_page * PAGE_TOKENS, start - start % LANES, LANES):
                store(row, key, 0.0)
            for key in range(ceil_div(stop, LANES) * LANES, last_page * PAGE_TOKENS, LANES):
                store(row, key, 0.0)
            _weigh(row, key_units, value_units, op.cap, start, stop, part + heads.padded_size)
    for token in range(piece.tokens):
        start, stop = visible(piece, token, segment)
        for index in range(token * group, (token + 1) * group if start < stop else 0):
            row = scores + index * SCORES_STRIDE
            call(cache.rounding.weights, row, first_page * PAGE_TOKENS, last_page * PAGE_TOKENS)
    multiply(
        cache.values_product, rows, heads.padded_size // LANES, parts, size, scores, SCORES_STRIDE,
        blocks + cache.values_at, cache.page_bytes, first_page, last_page, False, pages,
        SEGMENT_TOKENS,
    )  # fmt: skip


@helper
def _score(
    op: Attend,
    blocks: Bytes,
    pages: Ints,
    first_page: int,
    last_page: int,
    queries: Floats,
    rows: int,
    rope: bool,
    scores: Floats,
) -> None:
    """Write `g * query_unit` for the keys of these pages, or for their RoPE parts."""
    heads, cache = op.heads, op.cache
    start = heads.padded_size if rope else 0
    size = cache.keys_bytes // PAGE_TOKENS - start if rope else heads.padded_size
    multiply(
        cache.keys_product, rows, last_page - first_page,
        scores + first_page * PAGE_TOKENS, SCORES_STRIDE, queries + start, query_stride(heads),
        blocks + start * PAGE_TOKENS, cache.page_bytes, 0, size // LINE_CODES, False,
        pages + first_page, size // cache.rounding.term_inputs,
    )  # fmt: skip


@helper
def _weigh(
    row: Floats,
    key_units: Floats,
    value_units: Floats,
    cap: float,
    start: int,
    stop: int,
    summary: Floats,
) -> None:
    """Turn one query's products into weights in values' units, with their largest ones after them.

    `summary` gets the largest score and the sum of the weights.
    """
    aligned, peaks = start - start % LANES, splat(-INFINITY)
    plain = 0 if cap or start else stop - stop % LANES
    for key in range(0, plain, LANES):
        score = load(row, key) * load(key_units, key)
        store(row, key, score)
        peaks = at_least(peaks, score)
    for key in range(aligned + plain, stop, LANES):
        score = load(row, key) * load(key_units, key)
        score = softcap(score, cap) if cap else score
        store(row, key, score)
        peaks = at_least(peaks, select(lanes_between(start - key, stop - key), score, -INFINITY))
    peak, sums, tops = largest(peaks), splat(0.0), splat(0.0)
    for key in range(0, plain, LANES):
        weight = coarse_exp(load(row, key) - peak)
        scaled = weight * load(value_units, key)
        store(row, key, scaled)
        sums, tops = sums + weight, at_least(tops, scaled)
    for key in range(aligned + plain, stop, LANES):
        seen, weight = lanes_between(start - key, stop - key), coarse_exp(load(row, key) - peak)
        scaled = select(seen, weight * load(value_units, key), 0.0)
        store(row, key, scaled)
        sums, tops = sums + select(seen, weight, 0.0), at_least(tops, scaled)
    store(row, SEGMENT_TOKENS, tops)
    store(summary, 0, 0.0)
    summary[0], summary[1] = peak, total(sums)
