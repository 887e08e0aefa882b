"""Cross-attention to images, whose rows lead their sequence in its pages and skip all layers."""

from cpuinfer.kernels.ops.attention.paging import Paging, seen_segments
from cpuinfer.kernels.ops.places import CROSS_END, CROSS_START, place_of
from cpuinfer.kernels.ops.step import Step, table
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Longs, as_ints, copy


class SplitSpans(Operation):
    """Moves the spans that are images' rows, which want no logits, to a step of their own."""

    step: Step
    images: Step
    kinds: Rows  # For each span, whether it is one; no rows if none is.

    def tasks(self, threads: int) -> int:
        self.images.rows[0] = self.images.span_count = 0
        return min(self.kinds.count[0], 1)

    def run(self, task: int, scratch: Bytes) -> None:
        step, spans, output = self.step, self.step.span_count, 0
        step.rows[0] = step.span_count = 0
        for number in range(spans):
            span = step.spans + number
            target = self.images if as_ints(row(self.kinds, number))[0] else step
            first, tokens, moved = span.row, span.tokens, target.spans + target.span_count
            moved.row, moved.tokens = target.rows[0], tokens
            moved.position, moved.tables = span.position, span.tables
            for index in range(tokens):
                target.tokens[moved.row + index] = step.tokens[first + index]
                target.positions[moved.row + index] = moved.position + index
            while output < step.outputs[0] and step.output_rows[output] < first + tokens:
                step.output_rows[output] += moved.row - first
                output += 1
            target.rows[0] += tokens
            target.span_count += 1


class PartitionCross(Operation):
    """Fills a `Paging` with pieces of the rows that see the same images."""

    step: Step
    paging: Paging

    def tasks(self, threads: int) -> int:
        self.paging.piece_count = 0
        return min(self.paging.places.count[0], 1)

    def run(self, task: int, scratch: Bytes) -> None:
        paging = self.paging
        for number in range(self.step.span_count):
            span, piece, end = self.step.spans + number, paging.pieces, 0
            for index in range(span.row, span.row + span.tokens):
                place = place_of(paging.places, index)
                if not place[CROSS_END]:
                    continue
                if place[CROSS_END] != end or piece.tokens == paging.piece_tokens:
                    piece, end = paging.pieces + paging.piece_count, place[CROSS_END]
                    piece.row, piece.tokens, piece.pages = index, 0, table(span, paging.group)
                    piece.start, piece.end, piece.ahead = place[CROSS_START], end, end
                    piece.first_segment, piece.last_segment = seen_segments(piece, 0, 0)
                    paging.piece_count += 1
                piece.tokens += 1


class CopySeeing(Operation):
    """Copies the rows that see an image. `count` becomes the step's rows, or 0 if none does."""

    x: Rows
    out: Rows
    places: Rows
    count: Longs

    def tasks(self, threads: int) -> int:
        self.count[0] = 0
        for index in range(self.places.count[0]):
            if place_of(self.places, index)[CROSS_END]:
                self.count[0] = self.places.count[0]
        return row_tasks(self.x) if self.count[0] else 0

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            if place_of(self.places, index)[CROSS_END]:
                copy(row(self.out, index), row(self.x, index), self.x.width)
