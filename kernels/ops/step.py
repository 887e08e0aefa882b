"""A step's batch, from one message of int32 words to the tables that kernels read."""

import numpy as np

from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Ints, Longs, Struct, copy, helper

# A span's tokens, position, outputs, tables, and table index or -1. Then its tokens, and each table
# after its length. With an index, a table is a change to the kept one: its start, then its entries.
SPAN_WORDS = 5


class SpanRows(Struct):
    """The rows of one span, which are consecutive tokens of one sequence."""

    row: int
    tokens: int
    position: int
    tables: Ints


class Step(Struct):
    message: Ints
    kept_tables: Ints = None  # [table index][group][1 + table_room], laid out as in a message
    table_room: int = 0
    rows: Longs  # [1]
    outputs: Longs  # [1]
    tokens: Ints  # [rows], as are the positions
    positions: Ints
    output_rows: Ints  # [outputs]
    spans: SpanRows
    span_count: int = 0


def make_step(max_rows: int) -> Step:
    """Allocate a step. Its message and kept tables come once the number of groups is known."""
    tokens, positions, output_rows = allocate((3, max_rows), np.int32)
    return Step(
        message=None,
        rows=np.zeros(1, np.int64),
        outputs=np.zeros(1, np.int64),
        tokens=tokens,
        positions=positions,
        output_rows=output_rows,
        spans=SpanRows.array(allocate(max_rows, SpanRows.dtype)),
    )


@helper
def table(span: SpanRows, group: int) -> Ints:
    """Return the span's table for one group of state."""
    words = span.tables
    for _ in range(group):
        words = words + (1 + words[0])
    return words + 1


class ReadMessage(Operation):
    """Fill the step's tables."""

    step: Step

    def tasks(self, threads: int) -> int:
        return 1

    def run(self, task: int, scratch: Bytes) -> None:
        step = self.step
        words, step.span_count = step.message + 1, step.message[0]
        rows = outputs = 0
        for number in range(step.span_count):
            count, position, wanted = words[0], words[1], words[2]
            span, tokens = step.spans + number, words + SPAN_WORDS
            span.row, span.tokens, span.position, span.tables = (
                rows,
                count,
                position,
                tokens + count,
            )
            for index in range(count):
                step.tokens[rows + index] = tokens[index]
                step.positions[rows + index] = position + index
            for index in range(wanted):
                step.output_rows[outputs + index] = rows + count - wanted + index
            rows += count
            outputs += wanted
            groups, table_index = words[3], words[4]
            words = table(span, groups) + -1
            if table_index >= 0:
                _keep_tables(step, span, groups, table_index)
        step.rows[0], step.outputs[0] = rows, outputs


@helper
def _keep_tables(step: Step, span: SpanRows, groups: int, table_index: int) -> None:
    """Write a span's changes into its kept tables, and point the span at those."""
    stride = 1 + step.table_room
    kept = step.kept_tables + table_index * groups * stride
    for group in range(groups):
        change = table(span, group)
        kept[group * stride] = step.table_room
        copy(kept + (group * stride + 1 + change[0]), change + 1, (change + -1)[0] - 1)
    span.tables = kept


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


class CopyRows(Operation):
    x: Rows
    out: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            copy(row(self.out, index), row(self.x, index), self.x.width)
