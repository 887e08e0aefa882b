"""An encoder's operations on whole texts. A text's table after its pages is its `Marks`."""

from typing import NamedTuple

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.step import Step, table
from cpuinfer.kernels.runtime.plan import Operation, Rows, row
from cpuinfer.kernels.simd.native import Bytes, Floats
from cpuinfer.kernels.simd.vectors import at_least, load, store


class Marks(NamedTuple):
    second: int  # The first token of a pair's second text, or the length.
    pooled: int  # The first token that is pooled.


class AddTypes(Operation):
    """Add the embedding of the first type to a pair's first text, and of the second to the rest."""

    step: Step
    types: Floats  # [2][x.width]
    x: Rows

    def tasks(self, threads: int) -> int:
        return self.step.span_count

    def run(self, task: int, scratch: Bytes) -> None:
        span, width = self.step.spans + task, self.x.width
        for token in range(span.tokens):
            x = row(self.x, span.row + token)
            embedding = self.types + width * (token >= table(span, 1)[0])
            for k in range(width):
                x[k] += embedding[k]


class PickFirst(Operation):
    """Make each text's output row its first pooled token's, in place of its last."""

    step: Step

    def tasks(self, threads: int) -> int:
        return 1

    def run(self, task: int, scratch: Bytes) -> None:
        for index in range(self.step.span_count):
            span = self.step.spans + index
            self.step.output_rows[index] = span.row + table(span, 1)[1]


class Reduce(Operation):
    """Write the mean or the largest of a text's rows, taken in ascending order, to its last."""

    step: Step
    x: Rows
    mean: bool

    def tasks(self, threads: int) -> int:
        return self.step.span_count

    def run(self, task: int, scratch: Bytes) -> None:
        span = self.step.spans + task
        first, last = span.row + table(span, 1)[1], span.row + span.tokens - 1
        for k in range(0, self.x.width, LANES):
            y = load(row(self.x, first), k)
            for index in range(first + 1, last + 1):
                x = load(row(self.x, index), k)
                y = y + x if self.mean else at_least(y, x)
            store(row(self.x, last), k, y / (last + 1 - first) if self.mean else y)
