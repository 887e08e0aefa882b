"""A step's batch, as one message of int32 words and as the tables that kernels read."""

from collections.abc import Sequence

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Ints, Longs, Struct, copy, helper

_SPAN_WORDS = 3  # Tokens, position and outputs; the tokens and the page table follow.
_PREFETCHED_PAGES = 16  # Tiles read this far past a page table, for addresses to prefetch.
_SPLIT_TOKENS = 8  # A run this short is attended to a segment a task.
PARTIALS = 2048  # (token, segment) results that split runs may leave for `Merge`.


class Piece(Struct):
    """Consecutive tokens of one sequence, and the segments that one task attends to for them."""

    row: int
    tokens: int
    position: int
    pages: Ints
    first_segment: int
    last_segment: int  # Exclusive.
    partial: int  # Where its results go, [segment][token]; -1 if they are final.


class Step(Struct):
    message: Ints
    rows: Longs  # [1]
    outputs: Longs  # [1]
    tokens: Ints  # [rows], as are the next two
    positions: Ints
    pages: Ints  # The page that takes the row's key and value.
    output_rows: Ints  # [outputs]
    piece_tokens: int
    pieces: Piece
    merges: Piece  # One for each split run, over all its segments.
    piece_count: int = 0
    merge_count: int = 0


def make_step(max_rows: int, context_length: int, piece_tokens: int) -> Step:
    span_words = _SPAN_WORDS + 1 + -(-context_length // PAGE_TOKENS)
    tokens, positions, pages, output_rows = allocate((4, max_rows), np.int32)
    pieces, merges = allocate((2, max_rows + PARTIALS), Piece.dtype)
    return Step(
        message=allocate(1 + max_rows * span_words + _PREFETCHED_PAGES, np.int32),
        rows=np.zeros(1, np.int64),
        outputs=np.zeros(1, np.int64),
        tokens=tokens,
        positions=positions,
        pages=pages,
        output_rows=output_rows,
        piece_tokens=piece_tokens,
        pieces=Piece.array(pieces),
        merges=Piece.array(merges),
    )


def encode(spans: Sequence[tuple[Sequence[int], int, Sequence[Sequence[int]], int]]) -> list[int]:
    """The message for spans of (tokens, position, page table, outputs)."""
    words = [len(spans)]
    for tokens, position, (pages,), outputs in spans:
        needed = -(-(position + len(tokens)) // PAGE_TOKENS)
        assert len(pages) >= needed
        words += (len(tokens), position, outputs)
        words.extend(tokens)
        words.extend(pages[:needed])
    return words


class Decode(Operation):
    """Fill the step's tables from its message. How runs are cut changes no bit."""

    step: Step

    def tasks(self, threads: int) -> int:
        return 1

    def run(self, task: int, scratch: Bytes) -> None:
        step = self.step
        words = step.message + 1
        rows = outputs = partials = 0
        step.piece_count = step.merge_count = 0
        for _ in range(step.message[0]):
            count, position, wanted = words[0], words[1], words[2]
            tokens = words + _SPAN_WORDS
            pages = tokens + count
            for index in range(count):
                step.tokens[rows + index] = tokens[index]
                step.positions[rows + index] = position + index
                step.pages[rows + index] = pages[(position + index) // PAGE_TOKENS]
            for index in range(wanted):
                step.output_rows[outputs + index] = rows + count - wanted + index
            # Later tokens have more to attend to, so they go first.
            for piece in range(ceil_div(count, step.piece_tokens) - 1, -1, -1):
                start = piece * step.piece_tokens
                size = min(step.piece_tokens, count - start)
                partials = _add_run(step, rows + start, size, position + start, pages, partials)
            rows += count
            outputs += wanted
            words = pages + ceil_div(position + count, PAGE_TOKENS)
        step.rows[0], step.outputs[0] = rows, outputs


class KeepOutputs(Operation):
    """Copy the rows whose logits are wanted."""

    step: Step
    x: Rows
    out: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.out, task):
            copy(row(self.out, index), row(self.x, self.step.output_rows[index]), self.x.width)


@helper
def _add_run(step: Step, first: int, tokens: int, position: int, pages: Ints, partials: int) -> int:
    segments = ceil_div(position + tokens, SEGMENT_TOKENS)
    split = segments > 1 and tokens <= _SPLIT_TOKENS and partials + segments * tokens <= PARTIALS
    whole = step.merges + step.merge_count if split else step.pieces + step.piece_count
    whole.row, whole.tokens, whole.position, whole.pages = first, tokens, position, pages
    whole.first_segment, whole.last_segment, whole.partial = 0, segments, partials if split else -1
    if not split:
        step.piece_count += 1
        return partials
    step.merge_count += 1
    for segment in range(segments):
        piece = step.pieces + step.piece_count
        piece.row, piece.tokens, piece.position, piece.pages = first, tokens, position, pages
        piece.first_segment, piece.last_segment, piece.partial = segment, segment + 1, partials
        step.piece_count += 1
    return partials + segments * tokens
