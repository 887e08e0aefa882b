"""Where a step's rows go in one group of pages, and how their attention is cut into tasks."""

from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.ops.step import Run, Step, table
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, ceil_div
from cpuinfer.kernels.simd.native import Bytes, Ints, Struct, copy, helper

PREFETCHED_PAGES = 16  # Tiles read this far past a page table, for addresses to prefetch.
SEGMENT_PAGES = SEGMENT_TOKENS // PAGE_TOKENS
IN_ORDER = np.arange(SEGMENT_PAGES + PREFETCHED_PAGES, dtype=np.int32)
PARTIALS = 2048  # (token, segment) results that split pieces may leave for `Merge`.
# A piece is attended to a segment a task if it is this short, and its run has few pieces a thread.
_SPLIT_TOKENS, _SPLIT_PIECES = 8, 4


class Sight(NamedTuple):
    """Which tokens see which keys."""

    window: int = 0  # A token sees this many up to its own; 0 is all.
    ahead: int = 0  # And this many later ones of its run.
    # With a budget, it sees that many keys in whole bundles, and its own unfinished bundle.
    budget: int = 0
    bundle: int = 0
    outputs_only: bool = False  # Only tokens whose logits are wanted attend; those are the rows.


class Piece(Struct):
    """Consecutive tokens of one sequence, and the segments that one task attends to for them."""

    row: int
    tokens: int
    position: int
    pages: Ints
    window: int
    ahead: int
    end: int  # Of its run.
    selective: bool  # It is one token, whose position counts only the keys that it has chosen.
    first_segment: int
    last_segment: int  # Exclusive.
    split: bool  # Its results are not final, and go to partial + [segment][token].
    partial: int


_PIECE_WORDS = Piece.dtype.itemsize // 4


class Paging(Struct):
    group: int
    piece_tokens: int
    window: int  # This and the next four are a `Sight`.
    ahead: int
    budget: int
    bundle: int
    outputs_only: bool
    pages: Ints  # [rows]: the page that takes the row's key and value.
    pieces: Piece
    merges: Piece  # One for each split piece, over all its segments.
    piece_count: int = 0
    merge_count: int = 0
    partials: int = 0


def make_paging(group: int, max_rows: int, piece_tokens: int, sight: Sight) -> Paging:
    pieces, merges = map(Piece.array, allocate((2, max_rows + PARTIALS), Piece.dtype))
    return Paging(
        group=group,
        piece_tokens=piece_tokens,
        pages=allocate(max_rows, np.int32),
        pieces=pieces,
        merges=merges,
        **sight._asdict(),
    )


@helper
def seen(piece: Piece, token: int) -> tuple[int, int]:
    """The first position that a token sees, and the one after the last."""
    after = piece.position + token + 1
    return max(0, after - piece.window) if piece.window else 0, min(after + piece.ahead, piece.end)


@helper
def seen_segments(piece: Piece, first_token: int, last_token: int) -> tuple[int, int]:
    start, stop = seen(piece, first_token)[0], seen(piece, last_token)[1]
    return start // SEGMENT_TOKENS, ceil_div(stop, SEGMENT_TOKENS)


class Cut(Operation):
    """Fill a `Paging`. How runs are cut changes no bit."""

    step: Step
    paging: Paging
    threads: int = 0

    def tasks(self, threads: int) -> int:
        self.threads = threads
        return 1

    def run(self, task: int, scratch: Bytes) -> None:
        step, paging, outputs = self.step, self.paging, 0
        paging.piece_count = paging.merge_count = paging.partials = 0
        for span in range(step.run_count):
            run, earlier = step.runs + span, outputs
            pages = table(run, paging.group)
            for index in range(run.tokens):
                paging.pages[run.row + index] = pages[(run.position + index) // PAGE_TOKENS]
            while outputs < step.outputs[0] and step.output_rows[outputs] < run.row + run.tokens:
                outputs += 1
            if paging.outputs_only:
                _cut(paging, run, earlier, outputs - earlier, self.threads)
            else:
                _cut(paging, run, run.row, run.tokens, self.threads)


@helper
def _cut(paging: Paging, run: Run, first_row: int, tokens: int, threads: int) -> None:
    """The run's last tokens. Later ones have more to attend to, so they go first."""
    size, end, left = paging.piece_tokens, run.position + run.tokens, tokens
    few = tokens <= _SPLIT_PIECES * threads * size
    while left:
        piece, last = paging.pieces + paging.piece_count, end - tokens + left - 1
        piece.selective = paging.budget > 0 and last + 1 >= paging.budget + paging.bundle
        piece.tokens = 1 if piece.selective else (left - 1) % size + 1
        if piece.selective:
            last = paging.budget + (last + 1) % paging.bundle - 1
        left -= piece.tokens
        piece.row, piece.position = first_row + left, last + 1 - piece.tokens
        piece.pages, piece.end = table(run, paging.group), end
        piece.window, piece.ahead = paging.window, paging.ahead
        piece.first_segment, piece.last_segment = seen_segments(piece, 0, piece.tokens - 1)
        segments = piece.last_segment - piece.first_segment
        fits = paging.partials + segments * piece.tokens <= PARTIALS
        piece.split = segments > 1 and piece.tokens <= _SPLIT_TOKENS and few and fits
        if piece.split:
            _split(paging, piece)
        else:
            paging.piece_count += 1


@helper
def _split(paging: Paging, piece: Piece) -> None:
    whole = paging.merges + paging.merge_count
    copy(whole, piece, _PIECE_WORDS)
    whole.partial = paging.partials - whole.first_segment * whole.tokens
    for segment in range(whole.first_segment, whole.last_segment):
        part = paging.pieces + paging.piece_count
        copy(part, whole, _PIECE_WORDS)
        part.first_segment, part.last_segment = segment, segment + 1
        paging.piece_count += 1
        paging.partials += whole.tokens
    paging.merge_count += 1
