"""Attention over pages, cut by absolute position only.

For one query and one segment: a score is the chain over the head's dimensions; the sum of weights
runs down 16 lanes (a key's lane is its position mod 16), then over the fixed tree; a weighted value
is the chain over the visible keys. `merge.py` joins the segments. A query never reads a value that
it cannot see, so stale slots and later rows cannot reach it, not even a NaN.
"""

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.matmul.product import multiply
from cpuinfer.kernels.ops.attention.heads import Heads, output_at, query_at, query_heads
from cpuinfer.kernels.ops.attention.kv_cache import (
    BY_DIMENSION,
    LATENT,
    Cache,
    copy_tokens,
    scales,
    transpose_keys,
)
from cpuinfer.kernels.ops.attention.merge import (
    Partials,
    begin,
    clear,
    conclude,
    fold,
    merge,
    partial_at,
)
from cpuinfer.kernels.ops.attention.paging import SEGMENT_PAGES, Paging, Piece, seen
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row
from cpuinfer.kernels.simd.functions import INFINITY, exp, prefetch_floats, softcap
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Ints,
    Null,
    as_bytes,
    as_floats,
    as_ints,
    helper,
    present,
)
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

_SCORES_STRIDE = SEGMENT_TOKENS + LANES
_TRANSPOSED_PAGES = 4  # At a time: as many as the widest tile takes.


def piece_tokens(heads_per_kv: int) -> int:
    """Count the neighbouring tokens that one task takes, for tiles of about 48 rows."""
    return max(1, min(24, 48 // heads_per_kv))


class Attend(Operation):
    """Paged attention. Tasks go by [KV head][piece], so a thread keeps a head's keys cached.

    A task's tiles have a row for each [token][query head].
    """

    paging: Paging
    queries: Rows
    heads: Heads
    cache: Cache
    scale: float
    cap: float = 0.0
    sinks: Floats  # [the model's heads], or none: the scores of keys whose values are zero.
    partials: Partials
    out: Rows
    # [the model's heads][2 * farthest], or none: added to a score, by farthest + key - query.
    distance_bias: Floats = None
    farthest: int = 0
    chosen: Rows = Null  # For selective pieces: the numbers of their bundles, as int32.

    def tasks(self, threads: int) -> int:
        return self.paging.piece_count * self.heads.kv_count

    def run(self, task: int, scratch: Bytes) -> None:
        heads, count = self.heads, self.paging.piece_count
        piece, kv_head = self.paging.pieces + task % count, task // count
        first, group = query_heads(heads, kv_head)
        rows, size = piece.tokens * group, heads.padded_size + LANES
        stride = _query_stride(heads)
        parts = as_floats(scratch)
        folded, queries = parts + rows * size, parts + 2 * rows * size
        scores = queries + rows * stride
        for token in range(piece.tokens):
            for head in range(group):
                query = query_at(self.queries, heads, piece.row + token, first + head)
                _copy_vectors(queries + (token * group + head) * stride, query, heads.key_size)
                out = output_at(self.out, heads, piece.row + token, first + head)
                prefetch_floats(out, heads.size)
                begin(folded + (token * group + head) * size, heads, self.sinks, first + head)

        for segment in range(piece.first_segment, piece.last_segment):
            _attend_segment(self, piece, kv_head, group, segment, queries, scores, parts)
            for token in range(piece.tokens):
                start, stop = _visible(piece, token, segment)
                for head in range(group if start < stop else 0):
                    place = (token * group + head) * size
                    if piece.split:
                        kept = partial_at(self.partials, heads, piece, segment, token, first + head)
                        _copy_vectors(kept, parts + place, size)
                    else:
                        fold(folded + place, parts + place, heads.padded_size)
        if piece.split and not merge(self.partials, heads, piece, kv_head, folded):
            return
        for token in range(piece.tokens):
            for head in range(group):
                out = output_at(self.out, heads, piece.row + token, first + head)
                conclude(folded + (token * group + head) * size, heads, out, scores)

    def scratch_bytes(self) -> int:
        heads, cache = self.heads, self.cache
        rows = self.paging.piece_tokens * heads.per_kv
        floats = 2 * heads.padded_size + heads.key_size + 4 * LANES + _SCORES_STRIDE
        gathered = SEGMENT_PAGES * cache.page_bytes if self.chosen else 0
        return 4 * rows * floats + _TRANSPOSED_PAGES * cache.keys_bytes + gathered


@helper
def _copy_vectors(target: Floats, source: Floats, count: int) -> None:
    for index in range(0, count, LANES):
        store(target, index, load(source, index))


@helper
def _query_stride(heads: Heads) -> int:
    return (ceil_div(heads.key_size, LANES) + 1) * LANES


@helper
def _visible(piece: Piece, token: int, segment: int) -> tuple[int, int]:
    """Return the keys that a token sees, counted from the segment's start; perhaps none."""
    start, stop = seen(piece, token)
    first = segment * SEGMENT_TOKENS
    return max(0, start - first), min(SEGMENT_TOKENS, stop - first)


@helper
def _attend_segment(
    op: Attend,
    piece: Piece,
    kv_head: int,
    group: int,
    segment: int,
    queries: Floats,
    scores: Floats,
    parts: Floats,
) -> None:
    heads, cache, tokens = op.heads, op.cache, piece.tokens
    size, room = heads.padded_size + LANES, as_bytes(scores + tokens * group * _SCORES_STRIDE)
    earliest, shared_stop = _visible(piece, 0, segment)
    shared_start, latest = _visible(piece, tokens - 1, segment)
    blocks, pages = cache.data + kv_head * cache.block_bytes, piece.pages + segment * SEGMENT_PAGES
    if piece.selective:
        gathered = room + _TRANSPOSED_PAGES * cache.keys_bytes
        _gather(op, piece, blocks, segment, latest, gathered)
        blocks, pages = gathered, cache.in_order
    page = earliest // PAGE_TOKENS
    count = ceil_div(latest, PAGE_TOKENS) - page
    page_scores = scores + page * PAGE_TOKENS
    _score(op, blocks, pages + page, count, queries, tokens * group, page_scores, room)

    first_head = heads.first + query_heads(heads, kv_head)[0]
    # Chains run over a token's own older keys, then those that all share, then its own newer ones.
    if shared_start >= shared_stop:
        shared_start = shared_stop = SEGMENT_TOKENS
    for token in range(tokens):
        start, stop = _visible(piece, token, segment)
        for index in range(token * group, (token + 1) * group if start < stop else 0):
            part = parts + index * size
            clear(part, heads.padded_size)
            bias = (2 * (first_head + index - token * group) + 1) * op.farthest
            bias += segment * SEGMENT_TOKENS - piece.position - token
            _weigh(op, blocks, pages, scores + index * _SCORES_STRIDE, bias, start, stop, part)
        _add_values(
            op, blocks, pages, scores, parts, token * group, group, start, min(stop, shared_start)
        )
    _add_values(op, blocks, pages, scores, parts, 0, tokens * group, shared_start, shared_stop)
    for token in range(tokens):
        _, stop = _visible(piece, token, segment)
        _add_values(op, blocks, pages, scores, parts, token * group, group, shared_stop, stop)


@helper
def _gather(op: Attend, piece: Piece, blocks: Bytes, segment: int, keys: int, out: Bytes) -> None:
    """Copy a segment of the bundles that a token has chosen into pages side by side."""
    cache, bundle, chosen = op.cache, op.paging.bundle, as_ints(row(op.chosen, piece.row))
    for key in range(0, keys, bundle):
        position = chosen[(segment * SEGMENT_TOKENS + key) // bundle] * bundle
        block = blocks + piece.pages[position // PAGE_TOKENS] * cache.page_bytes
        target = out + key // PAGE_TOKENS * cache.page_bytes
        copy_tokens(cache, block, position % PAGE_TOKENS, target, key % PAGE_TOKENS, bundle)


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
    heads, cache, stride = op.heads, op.cache, _query_stride(op.heads)
    if cache.layout == BY_DIMENSION:
        multiply(
            cache.keys_product, rows, count, scores, _SCORES_STRIDE, queries, stride,
            blocks, cache.page_bytes, 0, heads.key_size, False, pages, 0,
        )  # fmt: skip
        return
    # A latent's codes have the values' scale. Their chain is converted to the scale of the rest.
    middle = heads.padded_size if cache.layout == LATENT and cache.quantized else heads.key_size
    for first in range(0, count, _TRANSPOSED_PAGES):
        panels, out = min(_TRANSPOSED_PAGES, count - first), scores + first * PAGE_TOKENS
        for index in range(first, first + panels):
            block = blocks + pages[index] * cache.page_bytes
            coming = blocks + pages[index + 1] * cache.page_bytes
            transpose_keys(cache, block, coming, room + (index - first) * cache.keys_bytes)
        multiply(
            cache.keys_product, rows, panels, out, _SCORES_STRIDE, queries, stride,
            room, cache.keys_bytes, 0, middle, False, cache.in_order, 0,
        )  # fmt: skip
        if middle < heads.key_size:
            for key in range(0, panels * PAGE_TOKENS, LANES):
                both = _scales(cache, blocks, pages + first, key)
                ratio = load(both, PAGE_TOKENS) / load(both, 0)
                for place in range(key, rows * _SCORES_STRIDE, _SCORES_STRIDE):
                    store(out, place, load(out, place) * ratio)
            multiply(
                cache.keys_product, rows, panels, out, _SCORES_STRIDE, queries, stride,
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
            parts + first * size, size, weights + first * _SCORES_STRIDE, _SCORES_STRIDE,
            blocks + cache.values_at, cache.page_bytes, start, stop, True, pages, 0,
        )  # fmt: skip
