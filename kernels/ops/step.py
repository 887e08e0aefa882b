"""A step's batch, as one message of int32 words and as the tables that kernels read."""

from collections.abc import Iterable, Sequence

import numpy as np

from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Ints, Longs, Struct, copy, helper

SPAN_WORDS = 4  # Tokens, position, outputs and tables. Then the tokens, and each table by length.


class Run(Struct):
    """The rows of one sequence."""

    row: int
    tokens: int
    position: int
    tables: Ints


class Step(Struct):
    message: Ints
    rows: Longs  # [1]
    outputs: Longs  # [1]
    tokens: Ints  # [rows], as are the positions
    positions: Ints
    output_rows: Ints  # [outputs]
    runs: Run
    run_count: int = 0


def make_step(max_rows: int) -> Step:
    """Its message comes later, when the number of tables is known."""
    tokens, positions, output_rows = allocate((3, max_rows), np.int32)
    return Step(
        message=None,
        rows=np.zeros(1, np.int64),
        outputs=np.zeros(1, np.int64),
        tokens=tokens,
        positions=positions,
        output_rows=output_rows,
        runs=Run.array(allocate(max_rows, Run.dtype)),
    )


def encode(spans: Iterable[tuple[Sequence[int], int, Sequence[Sequence[int]], int]]) -> list[int]:
    """The message for spans of (tokens, position, tables, outputs)."""
    words = [0]
    for tokens, position, tables, outputs in spans:
        words[0] += 1
        words += (len(tokens), position, outputs, len(tables), *tokens)
        for entries in tables:
            words.append(len(entries))
            words.extend(entries)
    return words


@helper
def table(run: Run, group: int) -> Ints:
    """The sequence's table for one group of state."""
    words = run.tables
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
        words, step.run_count = step.message + 1, step.message[0]
        rows = outputs = 0
        for span in range(step.run_count):
            count, position, wanted = words[0], words[1], words[2]
            run, tokens = step.runs + span, words + SPAN_WORDS
            run.row, run.tokens, run.position, run.tables = rows, count, position, tokens + count
            for index in range(count):
                step.tokens[rows + index] = tokens[index]
                step.positions[rows + index] = position + index
            for index in range(wanted):
                step.output_rows[outputs + index] = rows + count - wanted + index
            rows += count
            outputs += wanted
            words = table(run, words[3]) + -1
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
