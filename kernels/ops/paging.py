"""Where a step's rows go in one group of pages, and how their attention is cut into tasks."""

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.ops.step import Run, Step, table
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, ceil_div
from cpuinfer.kernels.simd.native import Bytes, Ints, Struct, helper

PREFETCHED_PAGES = 16  # Tiles read this far past a page table, for addresses to prefetch.
PARTIALS = 2048  # (token, segment) results that split pieces may leave for `Merge`.
_SPLIT_TOKENS = 8  # A piece this short is attended to a segment a task.


class Piece(Struct):
    """Consecutive tokens of one sequence, and the segments that one task attends to for them."""

    row: int
    tokens: int
    position: int
    pages: Ints
    ahead: int  # How many later tokens a token sees,
    end: int  # as long as they lie before this position.
    first_segment: int
    last_segment: int  # Exclusive.
    partial: int  # Where its results go, [segment][token]; -1 if they are final.


class Paging(Struct):
    group: int
    ahead: int
    pages: Ints  # [rows]: the page that takes the row's key and value.
    piece_tokens: int
    pieces: Piece
    merges: Piece  # One for each split piece, over all its segments.
    piece_count: int = 0
    merge_count: int = 0


def make_paging(group: int, max_rows: int, piece_tokens: int, ahead: int = 0) -> Paging:
    pieces, merges = allocate((2, max_rows + PARTIALS), Piece.dtype)
    return Paging(
        group=group,
        ahead=ahead,
        pages=allocate(max_rows, np.int32),
        piece_tokens=piece_tokens,
        pieces=Piece.array(pieces),
        merges=Piece.array(merges),
    )


class Cut(Operation):
    """Fill a `Paging`. How runs are cut changes no bit."""

    step: Step
    paging: Paging

    def tasks(self, threads: int) -> int:
        return 1

    def run(self, task: int, scratch: Bytes) -> None:
        paging, size, partials = self.paging, self.paging.piece_tokens, 0
        paging.piece_count = paging.merge_count = 0
        for span in range(self.step.run_count):
            run = self.step.runs + span
            pages = table(run, paging.group)
            for index in range(run.tokens):
                paging.pages[run.row + index] = pages[(run.position + index) // PAGE_TOKENS]
            # Later tokens have more to attend to, so they go first.
            for start in range((run.tokens - 1) // size * size, -1, -size):
                partials = _add(paging, run, start, min(size, run.tokens - start), partials)


@helper
def _add(paging: Paging, run: Run, start: int, tokens: int, partials: int) -> int:
    seen = run.position + min(start + tokens + paging.ahead, run.tokens)
    segments = ceil_div(seen, SEGMENT_TOKENS)
    split = segments > 1 and tokens <= _SPLIT_TOKENS and partials + segments * tokens <= PARTIALS
    whole = paging.merges + paging.merge_count if split else paging.pieces + paging.piece_count
    _place(whole, paging, run, start, tokens)
    whole.first_segment, whole.last_segment, whole.partial = 0, segments, partials if split else -1
    if not split:
        paging.piece_count += 1
        return partials
    paging.merge_count += 1
    for segment in range(segments):
        piece = paging.pieces + paging.piece_count
        _place(piece, paging, run, start, tokens)
        piece.first_segment, piece.last_segment, piece.partial = segment, segment + 1, partials
        paging.piece_count += 1
    return partials + segments * tokens


@helper
def _place(piece: Piece, paging: Paging, run: Run, start: int, tokens: int) -> None:
    piece.row, piece.tokens, piece.position = run.row + start, tokens, run.position + start
    piece.pages, piece.ahead = table(run, paging.group), paging.ahead
    piece.end = run.position + run.tokens
