"""Attention over pages, cut by absolute position only.

For one query and one segment: a score is the chain over the head's dimensions; the sum of weights
runs down 16 lanes (a key's lane is its position mod 16), then over the fixed tree; a weighted value
is the chain over the visible keys. `_fold` joins segments from left to right, after the head's sink
if it has one. A query never reads a value that it cannot see, so stale slots and later rows cannot
reach it, not even a NaN.

A result is `padded_size` weighted values, then a vector that starts with the largest score and the
sum of weights.
"""

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.matmul.product import multiply
from cpuinfer.kernels.ops.kv import Cache, Heads, query_heads, scales
from cpuinfer.kernels.ops.paging import Paging, Piece
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import INFINITY, exp, softcap, store_until, times_sigmoid
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, as_floats, copy, helper, present
from cpuinfer.kernels.simd.vectors import (
    at_least,
    first_lane,
    fma,
    lanes_between,
    largest,
    load,
    select,
    splat,
    store,
    total,
)

_SCORES_STRIDE = SEGMENT_TOKENS + LANES


def piece_tokens(heads_per_kv: int) -> int:
    """How many neighbouring tokens one task takes, so that its tiles have about 48 rows."""
    return max(1, min(24, 48 // heads_per_kv))


class Attend(Operation):
    """A task is one piece and one KV head. Its tiles' rows are [token][query head]."""

    paging: Paging
    qkv: Rows
    heads: Heads
    cache: Cache
    scale: float
    cap: float
    window: int
    sinks: Floats  # [the model's heads], or none: the scores of keys whose values are zero.
    partials: Floats  # [PARTIALS][query head][result]
    out: Rows
    # [the model's heads][2 * farthest], or none: added to a score, by farthest + key - query.
    distance_bias: Floats = None
    farthest: int = 0

    def tasks(self, threads: int) -> int:
        return self.paging.piece_count * self.heads.kv_count

    def run(self, task: int, scratch: Bytes) -> None:
        heads = self.heads
        piece, kv_head = self.paging.pieces + task // heads.kv_count, task % heads.kv_count
        first, group = query_heads(heads, kv_head)
        rows, size = piece.tokens * group, heads.padded_size + LANES
        queries = as_floats(scratch)
        parts, folded, scores = (
            queries + rows * size,
            queries + 2 * rows * size,
            queries + 3 * rows * size,
        )
        for index in range(rows):
            query = row(self.qkv, piece.row + index // group) + (first + index % group) * heads.size
            copy(queries + index * size, query, heads.size)
            _begin(folded + index * size, heads, self.sinks, first + index % group)

        oldest = _oldest(piece.position, self.window) // SEGMENT_TOKENS
        for segment in range(max(oldest, piece.first_segment), piece.last_segment):
            _attend_segment(self, piece, kv_head, group, segment, queries, scores, parts)
            for token in range(piece.tokens):
                start, stop = _visible(piece, token, self.window, segment)
                for head in range(group if start < stop else 0):
                    place = (token * group + head) * size
                    if piece.partial < 0:
                        _fold(folded + place, parts + place, heads.padded_size)
                    else:
                        kept = _partial(self.partials, heads, piece, segment, token, first + head)
                        copy(kept, parts + place, size)
        for index in range(rows if piece.partial < 0 else 0):
            out = row(self.out, piece.row + index // group)
            _conclude(folded + index * size, heads, out, first + index % group, scores)

    def scratch_bytes(self) -> int:
        rows = self.paging.piece_tokens * self.heads.per_kv
        return 4 * rows * (3 * (self.heads.padded_size + LANES) + _SCORES_STRIDE)


class Merge(Operation):
    """Fold the segments of the runs that `Attend` spread over several tasks."""

    paging: Paging
    heads: Heads
    window: int
    sinks: Floats
    partials: Floats
    out: Rows

    def tasks(self, threads: int) -> int:
        return self.paging.merge_count * self.heads.kv_count

    def run(self, task: int, scratch: Bytes) -> None:
        heads, spare = self.heads, as_floats(scratch)
        piece, folded = self.paging.merges + task // heads.kv_count, spare + LANES
        first, group = query_heads(heads, task % heads.kv_count)
        for token in range(piece.tokens):
            oldest = _oldest(piece.position + token, self.window) // SEGMENT_TOKENS
            for head in range(first, first + group):
                _begin(folded, heads, self.sinks, head)
                for segment in range(oldest, ceil_div(_stop(piece, token), SEGMENT_TOKENS)):
                    part = _partial(self.partials, heads, piece, segment, token, head)
                    _fold(folded, part, heads.padded_size)
                _conclude(folded, heads, row(self.out, piece.row + token), head, spare)

    def scratch_bytes(self) -> int:
        return 4 * (self.heads.padded_size + 2 * LANES)


class GateHeads(Operation):
    """x *= sigmoid(gates), for this rank's heads. A head has one gate, or one a dimension."""

    x: Rows
    heads: Heads
    gates: Rows
    gate_size: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        heads, size = self.heads, self.heads.size
        for index in task_rows(self.x, task):
            for head in range(heads.count):
                x = row(self.x, index) + (heads.first + head) * size
                gates = row(self.gates, index) + head * self.gate_size
                for k in range(0, size, LANES):
                    gate = load(gates, k) if self.gate_size > 1 else splat(gates[0])
                    store_until(x, k, size, times_sigmoid(load(x, k), gate), as_floats(scratch))


@helper
def _oldest(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@helper
def _stop(piece: Piece, token: int) -> int:
    return min(piece.position + token + 1 + piece.ahead, piece.end)


@helper
def _visible(piece: Piece, token: int, window: int, segment: int) -> tuple[int, int]:
    """The keys that a token sees, counted from the segment's start. The range may be empty."""
    start, oldest = segment * SEGMENT_TOKENS, _oldest(piece.position + token, window)
    return max(0, oldest - start), min(SEGMENT_TOKENS, _stop(piece, token) - start)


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
    size, pages = heads.padded_size + LANES, piece.pages + segment * (SEGMENT_TOKENS // PAGE_TOKENS)
    earliest, shared_stop = _visible(piece, 0, op.window, segment)
    shared_start, latest = _visible(piece, tokens - 1, op.window, segment)
    keys, page = cache.data + kv_head * cache.block_bytes, earliest // PAGE_TOKENS
    multiply(
        cache.keys_product, tokens * group, ceil_div(latest, PAGE_TOKENS) - page,
        scores + page * PAGE_TOKENS, _SCORES_STRIDE, queries, size,
        keys, cache.page_bytes, 0, heads.size, False, pages + page, 0,
    )  # fmt: skip

    first_head = heads.first + query_heads(heads, kv_head)[0]
    # Chains run over a token's own older keys, then those that all share, then its own newer ones.
    if shared_start >= shared_stop:
        shared_start = shared_stop = SEGMENT_TOKENS
    for token in range(tokens):
        start, stop = _visible(piece, token, op.window, segment)
        for index in range(token * group, (token + 1) * group if start < stop else 0):
            part = parts + index * size
            _clear(part, heads.padded_size)
            bias = (2 * (first_head + index - token * group) + 1) * op.farthest
            bias += segment * SEGMENT_TOKENS - piece.position - token
            _weigh(op, kv_head, pages, scores + index * _SCORES_STRIDE, bias, start, stop, part)
        _add_values(
            op, kv_head, pages, scores, parts, token * group, group, start, min(stop, shared_start)
        )
    _add_values(op, kv_head, pages, scores, parts, 0, tokens * group, shared_start, shared_stop)
    for token in range(tokens):
        _, stop = _visible(piece, token, op.window, segment)
        _add_values(op, kv_head, pages, scores, parts, token * group, group, shared_stop, stop)


@helper
def _weigh(
    op: Attend,
    kv_head: int,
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
    for key in range(aligned, stop, LANES):
        score = load(scores, key)
        if quantized:
            score = score * load(scales(cache, pages[key // PAGE_TOKENS], kv_head), 0)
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
            weight = weight * load(scales(cache, pages[key // PAGE_TOKENS], kv_head), PAGE_TOKENS)
        store(scores, key, weight)
    part[op.heads.padded_size], part[op.heads.padded_size + 1] = peak, total(sums)


@helper
def _add_values(
    op: Attend,
    kv_head: int,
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
        values = cache.data + (kv_head * cache.block_bytes + cache.keys_bytes)
        multiply(
            cache.values_product, rows, op.heads.padded_size // LANES,
            parts + first * size, size, weights + first * _SCORES_STRIDE, _SCORES_STRIDE,
            values, cache.page_bytes, start, stop, True, pages, 0,
        )  # fmt: skip


@helper
def _partial(
    partials: Floats, heads: Heads, piece: Piece, segment: int, token: int, head: int
) -> Floats:
    slot = piece.partial + segment * piece.tokens + token
    return partials + (slot * heads.count + head) * (heads.padded_size + LANES)


@helper
def _clear(result: Floats, size: int) -> None:
    for index in range(0, size + LANES, LANES):
        store(result, index, 0.0)
    result[size] = -INFINITY


@helper
def _begin(result: Floats, heads: Heads, sinks: Floats, head: int) -> None:
    _clear(result, heads.padded_size)
    if present(sinks):
        result[heads.padded_size], result[heads.padded_size + 1] = sinks[heads.first + head], 1.0


@helper
def _fold(result: Floats, part: Floats, size: int) -> None:
    peak = at_least(result[size], part[size])
    kept, added = exp(result[size] - peak), exp(part[size] - peak)
    for index in range(0, size + LANES, LANES):  # The sum of weights too.
        store(result, index, fma(load(part, index), added, load(result, index) * kept))
    result[size] = first_lane(peak)


@helper
def _conclude(result: Floats, heads: Heads, out: Floats, head: int, spare: Floats) -> None:
    place, weight = out + (heads.first + head) * heads.size, result[heads.padded_size + 1]
    for index in range(0, heads.size, LANES):
        store_until(place, index, heads.size, load(result, index) / weight, spare)
