"""Where a step's rows go in one group of pages, and how their attention is cut into tasks."""

from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.ops.places import RUN_END, RUN_START, SEEN_START, has_places, place_of
from cpuinfer.kernels.ops.step import SpanRows, Step, table
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div
from cpuinfer.kernels.simd.native import Bytes, Ints, Null, Struct, copy, helper

PREFETCHED_PAGES = 16  # Tiles read this far past a page table, for addresses to prefetch.
SEGMENT_PAGES = SEGMENT_TOKENS // PAGE_TOKENS
IN_ORDER = np.arange(SEGMENT_PAGES + PREFETCHED_PAGES, dtype=np.int32)
PARTIALS = 2048  # (token, segment) results that split pieces may leave to be merged.
# A piece's cost is its keys times its tokens, and reading the keys counts as so many more tokens.
_READING = 2
_THREAD_TASKS = 8  # A thread's share should be at least so many tasks.
_SMALL_COST = 16 * SEGMENT_TOKENS  # No piece is shortened to less.


class AttentionMask(NamedTuple):
    """Which tokens see which keys."""

    window: int = 0  # A token sees this many up to its own; 0 is all.
    ahead: int = 0  # And this many later ones of its span.
    # With a budget, it sees that many keys in whole bundles, and its own unfinished bundle.
    budget: int = 0
    bundle: int = 0
    outputs_only: bool = False  # Only tokens whose logits are wanted attend; those are the rows.
    placed: bool = False  # In a step that has places, those bound what a token sees.
    cross: bool = False  # It sees images, and no token.


class Piece(Struct):
    """Consecutive tokens of one sequence, and the segments that one task attends to for them."""

    row: int
    tokens: int
    position: int
    pages: Ints
    window: int
    ahead: int
    start: int  # It sees no earlier key,
    end: int  # and none from here on.
    selective: bool  # It is one token, whose position counts only the keys that it has chosen.
    first_segment: int
    last_segment: int  # Exclusive.
    split: bool  # Its results are not final, and go to partial + [segment][token].
    partial: int


_PIECE_WORDS = Piece.dtype.itemsize // 4


class Paging(Struct):
    group: int
    piece_tokens: int
    piece_tasks: int  # About how many tasks each piece makes.
    window: int  # This and the next six are an `AttentionMask`.
    ahead: int
    budget: int
    bundle: int
    outputs_only: bool
    placed: bool
    cross: bool
    pages: Ints  # [rows]: the page that takes the row's key and value.
    pieces: Piece
    places: Rows = Null  # If it is placed.
    piece_count: int = 0
    partials: int = 0


def make_paging(group: int, max_rows: int, tokens: int, tasks: int, mask: AttentionMask) -> Paging:
    return Paging(
        group=group,
        piece_tokens=tokens,
        piece_tasks=tasks,
        pages=allocate(max_rows, np.int32),
        pieces=Piece.array(allocate(max_rows + PARTIALS, Piece.dtype)),
        **mask._asdict(),
    )


@helper
def seen(piece: Piece, token: int) -> tuple[int, int]:
    """Return the first position that a token sees, and the one after the last."""
    after = piece.position + token + 1
    start = max(piece.start, after - piece.window) if piece.window else piece.start
    return start, min(after + piece.ahead, piece.end)


@helper
def seen_segments(piece: Piece, first_token: int, last_token: int) -> tuple[int, int]:
    start, stop = seen(piece, first_token)[0], seen(piece, last_token)[1]
    return start // SEGMENT_TOKENS, ceil_div(stop, SEGMENT_TOKENS)


class PartitionAttention(Operation):
    """Fill a `Paging`. How spans are cut changes no bit."""

    step: Step
    paging: Paging
    threads: int = 0

    def tasks(self, threads: int) -> int:
        self.threads = threads
        return 1

    def run(self, task: int, scratch: Bytes) -> None:
        step, paging = self.step, self.paging
        paging.piece_count = paging.partials = cost = rows = 0
        for number in range(step.span_count):
            span = step.spans + number
            pages, tokens = table(span, paging.group), _attending(step, paging, span, rows)
            for index in range(span.tokens):
                paging.pages[span.row + index] = pages[(span.position + index) // PAGE_TOKENS]
            cost += (tokens + _READING * ceil_div(tokens, paging.piece_tokens)) * _keys(
                paging, span
            )
            rows += tokens
        most, rows = cost * paging.piece_tasks // (_THREAD_TASKS * self.threads), 0
        for number in range(step.span_count):
            tokens = _attending(step, paging, step.spans + number, rows)
            _cut(paging, step.spans + number, rows, tokens, most)
            rows += tokens


@helper
def _attending(step: Step, paging: Paging, span: SpanRows, outputs: int) -> int:
    """Count the span's last tokens that attend, after the earlier spans' `outputs`."""
    if not paging.outputs_only:
        return span.tokens
    stop = outputs
    while stop < step.outputs[0] and step.output_rows[stop] < span.row + span.tokens:
        stop += 1
    return stop - outputs


@helper
def _keys(paging: Paging, span: SpanRows) -> int:
    """Estimate how many keys the span's last token sees."""
    end = span.position + span.tokens
    return min(end, paging.window or paging.budget or end)


@helper
def _cut(paging: Paging, span: SpanRows, first_row: int, tokens: int, most: int) -> None:
    """Cut the span's last tokens into pieces that cost at most `most`, where that can be had.

    A piece is split into its segments while there is room for their results, or else shortened.
    """
    size, end, left = paging.piece_tokens, span.position + span.tokens, tokens
    keys, placed = _keys(paging, span), has_places(paging.places)
    most_seen = end if placed else min(end, keys + paging.ahead + size)
    needed = tokens * (ceil_div(most_seen, SEGMENT_TOKENS) + 1)
    splits = keys > SEGMENT_TOKENS and paging.partials + needed <= PARTIALS
    if not splits:
        size = max(1, min(size, max(most, _SMALL_COST) // keys - _READING))
    while left:
        piece, last = paging.pieces + paging.piece_count, end - tokens + left - 1
        piece.selective = paging.budget > 0 and last + 1 >= paging.budget + paging.bundle
        piece.start, piece.end, piece.ahead, alike = 0, end, paging.ahead, left
        if placed:  # A piece stays within one run.
            place = place_of(paging.places, span.row + last - span.position)
            alike = min(left, last + 1 - place[RUN_START])
            piece.start = place[SEEN_START]
            if place[RUN_END]:
                piece.end = piece.ahead = place[RUN_END]
        piece.tokens = 1 if piece.selective else (alike - 1) % size + 1
        if piece.selective:
            last = paging.budget + (last + 1) % paging.bundle - 1
        left -= piece.tokens
        piece.row, piece.position = first_row + left, last + 1 - piece.tokens
        piece.pages, piece.window = table(span, paging.group), paging.window
        piece.first_segment, piece.last_segment = seen_segments(piece, 0, piece.tokens - 1)
        segments = piece.last_segment - piece.first_segment
        piece.split = splits and segments > 1 and (piece.tokens + _READING) * keys > most
        if piece.split:
            _split(paging, piece)
        else:
            paging.piece_count += 1


@helper
def _split(paging: Paging, piece: Piece) -> None:
    start, stop = piece.first_segment, piece.last_segment
    piece.partial = paging.partials - start * piece.tokens
    for segment in range(start, stop):
        part = paging.pieces + paging.piece_count
        if segment > start:
            copy(part, piece, _PIECE_WORDS)
        part.first_segment, part.last_segment = segment, segment + 1
        paging.piece_count += 1
        paging.partials += piece.tokens
