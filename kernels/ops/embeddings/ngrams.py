"""Embeddings of the n-grams that end in each token, from a hashed table that stays on disk."""

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.embeddings.lookup import Lookup, read_row
from cpuinfer.kernels.ops.gates import dot
from cpuinfer.kernels.ops.recurrent.recurrence import Slots, slot_after
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import store_until, times_sigmoid
from cpuinfer.kernels.simd.native import Bytes, Longs, as_floats, as_ints, as_longs, copy
from cpuinfer.kernels.simd.vectors import at_least, load, magnitude, select, splat, sqrt


class HashNGrams(Operation):
    """Finds each head's row: offset + (the XOR of token * multiplier over n tokens) mod size.

    A slot holds the earlier tokens, latest first. Those before the text's start or its last
    separator count as separators.
    """

    slots: Slots
    separator: int
    multipliers: Longs
    heads: int  # For each n from 2 on.
    sizes: Longs
    offsets: Longs
    out: Rows  # Of int64.

    def tasks(self, threads: int) -> int:
        return self.slots.step.span_count

    def run(self, task: int, scratch: Bytes) -> None:
        slots, earlier = self.slots, as_ints(scratch)
        span, data = slots.step.spans + task, as_ints(slots.data)
        start = slot_after(slots, span, 0)
        for back in range(slots.size):
            earlier[back] = data[start + back] if start >= 0 else self.separator
        for index in range(span.tokens):
            token = slots.step.tokens[span.row + index]
            out = as_longs(row(self.out, span.row + index))
            mixed = np.int64(token) * self.multipliers[0]
            for back in range(slots.size):
                mixed ^= np.int64(earlier[back]) * self.multipliers[back + 1]
                for head in range(back * self.heads, (back + 1) * self.heads):
                    out[head] = self.offsets[head] + mixed % self.sizes[head]
            for back in range(slots.size - 1, -1, -1):
                earlier[back] = earlier[back - 1] if back and token != self.separator else token
            slot = slot_after(slots, span, index + 1)
            if slot >= 0:
                copy(data + slot, earlier, slots.size)

    def scratch_bytes(self) -> int:
        return 4 * self.slots.size


class ReadNGrams(Operation):
    """Reads the table's rows, one a task, so that all threads wait for the disk at once."""

    table: Lookup
    ids: Rows  # From `HashNGrams`.
    out: Rows

    def tasks(self, threads: int) -> int:
        return self.out.count[0] * (self.out.width // self.table.width)

    def run(self, task: int, scratch: Bytes) -> None:
        width = self.table.width
        index, head = divmod(task, self.out.width // width)
        read_row(self.table, as_longs(row(self.ids, index))[head], as_floats(scratch))
        copy(row(self.out, index) + head * width, scratch, width)

    def scratch_bytes(self) -> int:
        return self.table.scratch_bytes()


class GateNGrams(Operation):
    """Gates the value into each stream, and replaces the stream's key with what was added.

    That is value * sigmoid(sign(s) * sqrt(max(|s|, 1e-6))), for s = key . query / sqrt(width).
    """

    keys: Rows
    queries: Rows
    value: Rows
    streams: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.streams)

    def run(self, task: int, scratch: Bytes) -> None:
        width, spare = self.value.width, as_floats(scratch)
        for index in task_rows(self.streams, task):
            for first in range(0, self.streams.width, width):
                key, stream = row(self.keys, index) + first, row(self.streams, index) + first
                score = dot(key, row(self.queries, index) + first, width) / sqrt(splat(width))
                root = sqrt(at_least(magnitude(score), 1e-6))
                gate = select(score > 0.0, root, select(score < 0.0, 0.0 - root, score))
                for column in range(0, width, LANES):
                    y = times_sigmoid(load(row(self.value, index), column), gate)
                    store_until(key, column, width, y, spare)
                    store_until(stream, column, width, y + load(stream, column), spare)
