"""Attention over pages, cut by absolute position only.

`float_segment.py` or `integer_segment.py` attends to each segment, and `merge.py` joins them.
"""

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.ops.attention.heads import Heads, output_at, query_at, query_heads
from cpuinfer.kernels.ops.attention.integer_cache import round_query
from cpuinfer.kernels.ops.attention.kv_cache import Cache, copy_tokens
from cpuinfer.kernels.ops.attention.merge import Partials, begin, conclude, fold, merge, partial_at
from cpuinfer.kernels.ops.attention.paging import SEGMENT_PAGES, Paging, Piece, seen
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row
from cpuinfer.kernels.simd.functions import prefetch_floats
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Null,
    as_bytes,
    as_floats,
    as_ints,
    call,
    helper,
    present,
)
from cpuinfer.kernels.simd.vectors import load, store

SCORES_STRIDE = SEGMENT_TOKENS + LANES
TRANSPOSED_PAGES = 4  # At a time: as many as the widest tile takes.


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
    attend_segment: int  # The address of `attend_floats` or `attend_integers`.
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
        heads, cache, count = self.heads, self.cache, self.paging.piece_count
        piece, kv_head = self.paging.pieces + task % count, task // count
        first, group = query_heads(heads, kv_head)
        rows, size = piece.tokens * group, heads.padded_size + LANES
        stride = query_stride(heads)
        parts = as_floats(scratch)
        folded, queries = parts + rows * size, parts + 2 * rows * size
        scores = queries + rows * stride
        spare = scores + rows * SCORES_STRIDE
        gathered = as_bytes(spare + 2 * SEGMENT_TOKENS) + TRANSPOSED_PAGES * cache.keys_bytes
        for token in range(piece.tokens):
            for head in range(group):
                query = query_at(self.queries, heads, piece.row + token, first + head)
                copied = queries + (token * group + head) * stride
                if present(cache.rounding):
                    round_query(cache.rounding, heads, query, copied, spare)
                else:
                    _copy_vectors(copied, query, heads.key_size)
                out = output_at(self.out, heads, piece.row + token, first + head)
                prefetch_floats(out, heads.size)
                begin(folded + (token * group + head) * size, heads, self.sinks, first + head)

        for segment in range(piece.first_segment, piece.last_segment):
            blocks = cache.data + kv_head * cache.block_bytes
            pages = piece.pages + segment * SEGMENT_PAGES
            if piece.selective:
                _gather(self, piece, blocks, segment, gathered)
                blocks, pages = gathered, cache.in_order
            call(
                self.attend_segment,
                self, piece, kv_head, segment, blocks, pages, queries, scores, parts,
            )  # fmt: skip
            for token in range(piece.tokens):
                start, stop = visible(piece, token, segment)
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
                result = folded + (token * group + head) * size
                if present(cache.rounding):
                    call(cache.rounding.unrotate, result)
                conclude(result, heads, out, spare)

    def scratch_bytes(self) -> int:
        heads, cache = self.heads, self.cache
        rows = self.paging.piece_tokens * heads.per_kv
        floats = 2 * heads.padded_size + heads.key_size + 4 * LANES + 2 * SCORES_STRIDE
        spare = 4 * 2 * SEGMENT_TOKENS + TRANSPOSED_PAGES * cache.keys_bytes
        gathered = SEGMENT_PAGES * cache.page_bytes if self.chosen else 0
        return 4 * rows * floats + spare + gathered


@helper
def _copy_vectors(target: Floats, source: Floats, count: int) -> None:
    for index in range(0, count, LANES):
        store(target, index, load(source, index))


@helper
def query_stride(heads: Heads) -> int:
    return (ceil_div(heads.key_size, LANES) + 1) * LANES


@helper
def visible(piece: Piece, token: int, segment: int) -> tuple[int, int]:
    """Return the keys that a token sees, counted from the segment's start; perhaps none."""
    start, stop = seen(piece, token)
    first = segment * SEGMENT_TOKENS
    return max(0, start - first), min(SEGMENT_TOKENS, stop - first)


@helper
def _gather(op: Attend, piece: Piece, blocks: Bytes, segment: int, out: Bytes) -> None:
    """Copy a segment of the bundles that a token has chosen into pages side by side."""
    cache, bundle, chosen = op.cache, op.paging.bundle, as_ints(row(op.chosen, piece.row))
    for key in range(0, visible(piece, 0, segment)[1], bundle):
        position = chosen[(segment * SEGMENT_TOKENS + key) // bundle] * bundle
        block = blocks + piece.pages[position // PAGE_TOKENS] * cache.page_bytes
        target = out + key // PAGE_TOKENS * cache.page_bytes
        copy_tokens(cache, block, position % PAGE_TOKENS, target, key % PAGE_TOKENS, bundle)
