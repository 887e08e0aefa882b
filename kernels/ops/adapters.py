"""The operations that prepare a product's adapters. `Linear` itself applies their B."""

from cpuinfer.kernels.layout import LANES, TASK_ROWS
from cpuinfer.kernels.matmul.linear import ExpertRows
from cpuinfer.kernels.matmul.lora import LINE_BYTES, NO_ADAPTER, SLOT, TOKEN, Lora, same_adapter
from cpuinfer.kernels.matmul.product import multiply
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row
from cpuinfer.kernels.simd.native import Bytes, Longs, Null, as_floats, as_ints, copy, present

_MOST_ROWS = TASK_ROWS // 4  # Of a task, outside experts.


class ReadAdapters(Operation):
    """Writes the words of all rows, and of those whose logits are wanted."""

    step: Step
    given: Rows  # Each row's slot; no rows if none has an adapter.
    words: Rows
    output_words: Rows
    active: Longs

    def tasks(self, threads: int) -> int:
        self.active[0] = self.given.count[0] > 0
        return 1

    def run(self, task: int, scratch: Bytes) -> None:
        for index in range(self.words.count[0]):
            words = as_ints(row(self.words, index))
            words[SLOT] = as_ints(row(self.given, index))[0] if self.active[0] else NO_ADAPTER
            words[TOKEN] = index
        for index in range(self.output_words.count[0]):
            words = as_ints(row(self.output_words, index))
            words[SLOT] = as_ints(row(self.words, self.step.output_rows[index]))[SLOT]
            words[TOKEN] = index


class Shrink(Operation):
    """Writes A x for each row that has an adapter. Every rank computes all of it."""

    x: Rows
    lora: Lora
    experts: ExpertRows = Null
    by_token: bool = False  # x's rows have not been grouped by expert.
    task_rows: int = 0

    def tasks(self, threads: int) -> int:
        if not self.lora.active[0]:
            return 0
        if present(self.experts):
            return self.experts.count
        self.task_rows = max(1, min(_MOST_ROWS, ceil_div(self.x.count[0], threads)))
        return ceil_div(self.x.count[0], self.task_rows)

    def run(self, task: int, scratch: Bytes) -> None:
        lora, stride, inputs = self.lora, self.x.stride, self.x.width
        expert, start = 0, task * self.task_rows
        stop = min(start + self.task_rows, self.x.count[0])
        if present(self.experts):
            expert, start = self.experts.expert[task], self.experts.first[task]
            stop = start + self.experts.rows[task]
        while start < stop:
            adapter, end = same_adapter(lora, start, stop)
            if adapter.rank:
                if self.by_token:
                    x = as_floats(scratch)
                    for index in range(end - start):
                        token = as_ints(row(lora.words, start + index))[TOKEN]
                        copy(x + index * stride, row(self.x, token), inputs)
                else:
                    x = row(self.x, start)
                panels, panel_bytes = adapter.rank // LANES, inputs * LINE_BYTES
                a = adapter.a + expert * panels * panel_bytes
                multiply(
                    lora.product, end - start, panels, row(lora.low, start), lora.low.stride,
                    x, stride, a, panel_bytes, 0, inputs, False, as_ints(a), 0,
                )  # fmt: skip
            start = end

    def scratch_bytes(self) -> int:
        return 4 * (TASK_ROWS * self.x.stride if self.by_token else LANES)
