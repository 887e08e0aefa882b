"""Joins the results of a query's segments, from left to right, after its head's sink if it has one.

A result is `padded_size` weighted values, then a vector that starts with the largest score and the
sum of weights.
"""

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.attention.heads import Heads, query_heads
from cpuinfer.kernels.ops.attention.paging import PARTIALS, Piece, seen_segments
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.threads import atomic_add
from cpuinfer.kernels.simd.functions import INFINITY, exp, store_until
from cpuinfer.kernels.simd.native import Floats, Longs, Struct, helper, present
from cpuinfer.kernels.simd.vectors import at_least, first_lane, fma, load, store


class Partials(Struct):
    """Where the tasks of a split piece leave their segments' results."""

    results: Floats  # [PARTIALS][query head][result]
    arrived: Longs  # [KV head][PARTIALS]: tasks that are done, at their piece's first result.


def make_partials(heads: Heads) -> Partials:
    return Partials(
        results=allocate((PARTIALS, heads.count, heads.padded_size + LANES), np.float32),
        arrived=allocate((heads.kv_count, PARTIALS), np.int64),
    )


@helper
def merge(partials: Partials, heads: Heads, piece: Piece, kv_head: int, folded: Floats) -> bool:
    """Count a split piece's task as done. The last one folds all results, and returns True."""
    start, stop = seen_segments(piece, 0, piece.tokens - 1)
    arrived = partials.arrived + (kv_head * PARTIALS + piece.partial + start * piece.tokens)
    if atomic_add(arrived, 1) + 1 < stop - start:
        return False
    arrived[0] = 0
    first, group = query_heads(heads, kv_head)
    for token in range(piece.tokens):
        start, stop = seen_segments(piece, token, token)
        for segment in range(start, stop):
            for head in range(group):
                part = partial_at(partials, heads, piece, segment, token, first + head)
                result = folded + (token * group + head) * (heads.padded_size + LANES)
                fold(result, part, heads.padded_size)
    return True


@helper
def partial_at(
    partials: Partials, heads: Heads, piece: Piece, segment: int, token: int, head: int
) -> Floats:
    slot = piece.partial + segment * piece.tokens + token
    return partials.results + (slot * heads.count + head) * (heads.padded_size + LANES)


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
