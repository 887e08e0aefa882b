"""Joins the results of a query's segments, from left to right, after its head's sink if it has one.

A result is `padded_size` weighted values, then a vector that starts with the largest score and the
sum of weights.
"""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.heads import Heads, output_at, query_heads
from cpuinfer.kernels.ops.paging import Paging, Piece, seen_segments
from cpuinfer.kernels.runtime.plan import Operation, Rows
from cpuinfer.kernels.simd.functions import INFINITY, exp, store_until
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    as_floats,
    helper,
    present,
)
from cpuinfer.kernels.simd.vectors import (
    at_least,
    first_lane,
    fma,
    load,
    store,
)


class Merge(Operation):
    """Fold the segments of the runs that `Attend` spread over several tasks."""

    paging: Paging
    heads: Heads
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
            start, stop = seen_segments(piece, token, token)
            for head in range(first, first + group):
                begin(folded, heads, self.sinks, head)
                for segment in range(start, stop):
                    part = partial_at(self.partials, heads, piece, segment, token, head)
                    fold(folded, part, heads.padded_size)
                conclude(folded, heads, output_at(self.out, heads, piece.row + token, head), spare)

    def scratch_bytes(self) -> int:
        return 4 * (self.heads.padded_size + 2 * LANES)


@helper
def partial_at(
    partials: Floats, heads: Heads, piece: Piece, segment: int, token: int, head: int
) -> Floats:
    slot = piece.partial + segment * piece.tokens + token
    return partials + (slot * heads.count + head) * (heads.padded_size + LANES)


@helper
def clear(result: Floats, size: int) -> None:
    for index in range(0, size + LANES, LANES):
        store(result, index, 0.0)
    result[size] = -INFINITY


@helper
def begin(result: Floats, heads: Heads, sinks: Floats, head: int) -> None:
    clear(result, heads.padded_size)
    if present(sinks):
        result[heads.padded_size], result[heads.padded_size + 1] = sinks[heads.first + head], 1.0


@helper
def fold(result: Floats, part: Floats, size: int) -> None:
    peak = at_least(result[size], part[size])
    kept, added = exp(result[size] - peak), exp(part[size] - peak)
    for index in range(0, size + LANES, LANES):  # The sum of weights too.
        store(result, index, fma(load(part, index), added, load(result, index) * kept))
    result[size] = first_lane(peak)


@helper
def conclude(result: Floats, heads: Heads, out: Floats, spare: Floats) -> None:
    weight = result[heads.padded_size + 1]
    for index in range(0, heads.size, LANES):
        store_until(out, index, heads.size, load(result, index) / weight, spare)
