"""Which bundles of neighbouring keys a token attends to.

A bundle's index key is the mean of its tokens', added in order, then rotated. Its score is the sum,
over the index heads in order, of what is positive of their chains. Keys are kept in fp16.
"""

import numpy as np

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, SEGMENT_TOKENS, Element, padded
from cpuinfer.kernels.matmul.page_tiles import float_method
from cpuinfer.kernels.matmul.product import multiply, product
from cpuinfer.kernels.matmul.tile import Walk
from cpuinfer.kernels.ops.attention.heads import norm_and_rotate
from cpuinfer.kernels.ops.attention.kv_cache import narrow
from cpuinfer.kernels.ops.attention.paging import IN_ORDER, Paging
from cpuinfer.kernels.ops.norm import NormWeights
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Ints, Struct, as_floats, as_ints, copy, helper
from cpuinfer.kernels.simd.transpose import transpose_shorts
from cpuinfer.kernels.simd.vectors import load, load_fp16, select, splat, store

_BATCH = 4 * LANES  # Bundles that are scored at a time.


class Index(Struct):
    """One layer's index keys. A page holds its 16 tokens', then its bundles'."""

    data: Bytes
    page_bytes: int
    key_bytes: int
    size: int
    bundle: int  # Tokens: 4, 8 or 16.
    most: int  # How many bundles a token chooses.
    product: int
    in_order: Ints


def make_index(size: int, bundle: int, budget: int, instruction_set: str) -> Index:
    """Lay out a layer's index. Its data comes later, when the pool has been sized."""
    return Index(
        data=None,
        page_bytes=(PAGE_TOKENS + PAGE_TOKENS // bundle) * 2 * padded(size),
        key_bytes=2 * padded(size),
        size=size,
        bundle=bundle,
        most=budget // bundle,
        product=product(float_method(Walk.KEYS, Element.FP16, instruction_set)),
        in_order=IN_ORDER,
    )


@helper
def _key(index: Index, page: int, slot: int) -> Bytes:
    return index.data + (page * index.page_bytes + slot * index.key_bytes)


class StoreIndex(Operation):
    """Write each token's index key to its page."""

    step: Step
    pages: Ints  # [rows]
    x: Rows
    column: int
    index: Index

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for token in task_rows(self.x, task):
            out = _key(self.index, self.pages[token], self.step.positions[token] % PAGE_TOKENS)
            narrow(row(self.x, token) + self.column, self.index.size, out, LANES, False, 0.0)


class Bundle(Operation):
    """Write the key of each bundle that a token finishes."""

    step: Step
    pages: Ints
    index: Index
    norm: NormWeights
    angles: Rows  # Of its first token.

    def tasks(self, threads: int) -> int:
        return row_tasks(self.angles)

    def run(self, task: int, scratch: Bytes) -> None:
        index, bundle, spare = self.index, self.index.bundle, as_floats(scratch)
        for token in task_rows(self.angles, task):
            page, slot = self.pages[token], self.step.positions[token] % PAGE_TOKENS
            if (slot + 1) % bundle == 0:
                for k in range(0, index.size, LANES):
                    sums = splat(0.0)
                    for member in range(slot + 1 - bundle, slot + 1):
                        sums = sums + load_fp16(_key(index, page, member), k)
                    store(spare, LANES + k, sums / bundle)
                norm_and_rotate(spare + LANES, index.size, self.norm, self.angles, token, spare)
                out = _key(index, page, PAGE_TOKENS + slot // bundle)
                narrow(spare + LANES, index.size, out, LANES, False, 0.0)

    def scratch_bytes(self) -> int:
        return 4 * (padded(self.index.size) + 2 * LANES)


class ScoreBundles(Operation):
    """Scores each token's bundles. A task is a piece, with tile rows [token][index head]."""

    paging: Paging
    x: Rows  # It starts with the queries.
    heads: int
    index: Index
    out: Rows

    def tasks(self, threads: int) -> int:
        return self.paging.piece_count

    def run(self, task: int, scratch: Bytes) -> None:
        index, heads, piece = self.index, self.heads, self.paging.pieces + task
        finished = (piece.position + piece.tokens) // index.bundle
        if finished <= index.most:
            return
        rows, stride, keys = piece.tokens * heads, index.key_bytes // 2 + LANES, scratch
        queries = as_floats(keys + (_BATCH + LANES) * index.key_bytes)
        dots = queries + rows * stride
        for token in range(piece.tokens):
            for head in range(heads):
                query = row(self.x, piece.row + token) + head * index.size
                copy(queries + (token * heads + head) * stride, query, index.size)

        segment = SEGMENT_TOKENS // index.bundle
        stop = min(finished, piece.last_segment * segment)
        for first in range(piece.first_segment * segment, stop, _BATCH):
            count = min(_BATCH, stop - first)
            _make_panels(index, piece.pages, first, count, keys)
            multiply(
                index.product, rows, ceil_div(count, LANES), dots, _BATCH + LANES, queries, stride,
                keys, LANES * index.key_bytes, 0, index.size, False, index.in_order, 0,
            )  # fmt: skip
            for token in range(piece.tokens):
                for k in range(0, count, LANES):
                    sums = splat(0.0)
                    for head in range(token * heads, (token + 1) * heads):
                        dot = load(dots, head * (_BATCH + LANES) + k)
                        sums = sums + select(dot > 0.0, dot, 0.0)
                    store(row(self.out, piece.row + token), first + k, sums)

    def scratch_bytes(self) -> int:
        rows, size = self.paging.piece_tokens * self.heads, self.index.key_bytes
        return (_BATCH + LANES) * size + rows * (2 * size + 4 * (_BATCH + 2 * LANES))


@helper
def _make_panels(index: Index, pages: Ints, first: int, count: int, out: Bytes) -> None:
    """Lay bundles' keys out as tiles read them. There is room for 16 more keys after `_BATCH`."""
    size, per_page = index.key_bytes, PAGE_TOKENS // index.bundle
    spare = out + _BATCH * size
    for start in range(0, count, LANES):
        for k in range(0, min(LANES, count - start), per_page):
            bundle_keys = _key(index, pages[(first + start + k) // per_page], PAGE_TOKENS)
            copy(spare + k * size, bundle_keys, per_page * size // 4)
        for offset in range(0, size, 2 * LANES):
            transpose_shorts(out + (start * size + offset * LANES), spare + offset, size)


class Choose(Operation):
    """List a token's best bundles in order, with ties to the earliest; then its unfinished one."""

    step: Step
    scores: Rows
    index: Index
    out: Rows  # int32

    def tasks(self, threads: int) -> int:
        return self.out.count[0]

    def run(self, task: int, scratch: Bytes) -> None:
        # No score is negative or a NaN, so their bits are in their order.
        scores, out = as_ints(row(self.scores, task)), as_ints(row(self.out, task))
        finished, most = (self.step.positions[task] + 1) // self.index.bundle, self.index.most
        if finished <= most:
            return
        lowest = 0  # Of the scores that are chosen.
        for bit in range(30, -1, -1):
            if _count_above(scores, finished, (lowest | 1 << bit) - 1) >= most:
                lowest |= 1 << bit
        ties, count = most - _count_above(scores, finished, lowest), 0
        for bundle in range(finished):
            if scores[bundle] > lowest or (scores[bundle] == lowest and ties > 0):
                ties -= scores[bundle] == lowest
                out[count] = bundle
                count += 1
        out[count] = finished


@helper
def _count_above(scores: Ints, count: int, bound: int) -> int:
    above, narrowed = 0, np.int32(bound)
    for index in range(count):
        above += scores[index] > narrowed
    return above
