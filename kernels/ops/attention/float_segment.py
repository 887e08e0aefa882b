"""Attention to one segment, in fp32.

A score is the chain over the head's dimensions; the sum of weights runs down 16 lanes (a key's lane
is its position mod 16), then over the fixed tree; a weighted value is the chain over the visible
keys. A query never reads a value that it cannot see, so stale slots and later rows cannot reach it,
not even a NaN.
"""

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.matmul.product import multiply
from cpuinfer.kernels.ops.attention.attend import (
    SCORES_STRIDE,
    TRANSPOSED_PAGES,
    Attend,
    query_stride,
    visible,
)
from cpuinfer.kernels.ops.attention.heads import query_heads
from cpuinfer.kernels.ops.attention.kv_cache import (
    BY_DIMENSION,
    LATENT,
    Cache,
    scales,
    transpose_keys,
)
from cpuinfer.kernels.ops.attention.merge import clear
from cpuinfer.kernels.ops.attention.paging import Piece
from cpuinfer.kernels.runtime.plan import ceil_div
from cpuinfer.kernels.simd.functions import INFINITY, exp, softcap
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, as_bytes, helper, present
from cpuinfer.kernels.simd.vectors import (
    at_least,
    lanes_between,
    largest,
    load,
    select,
    splat,
    store,
    total,
)


def attend_floats(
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
    """Write each row's result of one segment to `parts`. Room to work in follows the scores."""
    heads, tokens = op.heads, piece.tokens
    first_head, group = query_heads(heads, kv_head)
    size, room = heads.padded_size + LANES, as_bytes(scores + tokens * group * SCORES_STRIDE)
    earliest, shared_stop = visible(piece, 0, segment)
    shared_start, latest = visible(piece, tokens - 1, segment)
    page = earliest // PAGE_TOKENS
    count = ceil_div(latest, PAGE_TOKENS) - page
    page_scores = scores + page * PAGE_TOKENS
    _score(op, blocks, pages + page, count, queries, tokens * group, page_scores, room)

    # Chains run over a token's own older keys, then those that all share, then its own newer ones.
    if shared_start >= shared_stop:
        shared_start = shared_stop = SEGMENT_TOKENS
    for token in range(tokens):
        start, stop = visible(piece, token, segment)
        for index in range(token * group, (token + 1) * group if start < stop else 0):
            part = parts + index * size
            clear(part, heads.padded_size)
            bias = (2 * (heads.first + first_head + index - token * group) + 1) * op.farthest
            bias += segment * SEGMENT_TOKENS - piece.position - token
            _weigh(op, blocks, pages, scores + index * SCORES_STRIDE, bias, start, stop, part)
        _add_values(
            op, blocks, pages, scores, parts, token * group, group, start, min(stop, shared_start)
        )
    _add_values(op, blocks, pages, scores, parts, 0, tokens * group, shared_start, shared_stop)
    for token in range(tokens):
        _, stop = visible(piece, token, segment)
        _add_values(op, blocks, pages, scores, parts, token * group, group, shared_stop, stop)


@helper
def _score(
    op: Attend,
    blocks: Bytes,
    pages: Ints,
    count: int,
    queries: Floats,
    rows: int,
    scores: Floats,
    room: Bytes,
) -> None:
    """Write the products of the queries and the keys of `count` pages to `scores`."""
    heads, cache, stride = op.heads, op.cache, query_stride(op.heads)
    if cache.layout == BY_DIMENSION:
        multiply(
            cache.keys_product, rows, count, scores, SCORES_STRIDE, queries, stride,
            blocks, cache.page_bytes, 0, heads.key_size, False, pages, 0,
        )  # fmt: skip
        return
    # A latent's codes have the values' scale. Their chain is converted to the scale of the rest.
    middle = heads.padded_size if cache.layout == LATENT and cache.quantized else heads.key_size
    for first in range(0, count, TRANSPOSED_PAGES):
        panels, out = min(TRANSPOSED_PAGES, count - first), scores + first * PAGE_TOKENS
        for index in range(first, first + panels):
            block = blocks + pages[index] * cache.page_bytes
            coming = blocks + pages[index + 1] * cache.page_bytes
            transpose_keys(cache, block, coming, room + (index - first) * cache.keys_bytes)
        multiply(
            cache.keys_product, rows, panels, out, SCORES_STRIDE, queries, stride,
            room, cache.keys_bytes, 0, middle, False, cache.in_order, 0,
        )  # fmt: skip
        if middle < heads.key_size:
            for key in range(0, panels * PAGE_TOKENS, LANES):
                both = _scales(cache, blocks, pages + first, key)
                ratio = load(both, PAGE_TOKENS) / load(both, 0)
                for place in range(key, rows * SCORES_STRIDE, SCORES_STRIDE):
                    store(out, place, load(out, place) * ratio)
            multiply(
                cache.keys_product, rows, panels, out, SCORES_STRIDE, queries, stride,
                room, cache.keys_bytes, middle, heads.key_size, True, cache.in_order, 0,
            )  # fmt: skip


@helper
def _scales(cache: Cache, blocks: Bytes, pages: Ints, key: int) -> Floats:
    return scales(cache, blocks + pages[key // PAGE_TOKENS] * cache.page_bytes)


@helper
def _weigh(
    op: Attend,
    blocks: Bytes,
    pages: Ints,
    scores: Floats,
    bias: int,
    start: int,
    stop: int,
    part: Floats,
) -> None:
    """Turn one query's scores into weights, and note their largest score and their sum."""
    cache, scale, cap, peaks = op.cache, op.scale, op.cap, splat(-INFINITY)
    quantized, biased, aligned = cache.quantized, present(op.distance_bias), start - start % LANES
    plain = 0 if quantized or biased or cap or start else stop - stop % LANES
    for key in range(0, plain, LANES):
        score = load(scores, key) * scale
        store(scores, key, score)
        peaks = at_least(peaks, score)
    for key in range(aligned + plain, stop, LANES):
        score = load(scores, key)
        if quantized:
            score = score * load(_scales(cache, blocks, pages, key), 0)
        score = score * scale
        if biased:
            score = score + load(op.distance_bias, bias + key)
        if cap:
            score = softcap(score, cap)
        if key < start or key + LANES > stop:
            score = select(lanes_between(start - key, stop - key), score, -INFINITY)
        store(scores, key, score)
        peaks = at_least(peaks, score)
    peak, sums = largest(peaks), splat(0.0)
    for key in range(aligned, stop, LANES):
        weight = exp(load(scores, key) - peak)
        sums = sums + weight
        if quantized:
            weight = weight * load(_scales(cache, blocks, pages, key), PAGE_TOKENS)
        store(scores, key, weight)
    part[op.heads.padded_size], part[op.heads.padded_size + 1] = peak, total(sums)


@helper
def _add_values(
    op: Attend,
    blocks: Bytes,
    pages: Ints,
    weights: Floats,
    parts: Floats,
    first: int,
    rows: int,
    start: int,
    stop: int,
) -> None:
    if start < stop:
        cache, size = op.cache, op.heads.padded_size + LANES
        multiply(
            cache.values_product, rows, op.heads.padded_size // LANES,
            parts + first * size, size, weights + first * SCORES_STRIDE, SCORES_STRIDE,
            blocks + cache.values_at, cache.page_bytes, start, stop, True, pages, 0,
        )  # fmt: skip
