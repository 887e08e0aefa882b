"""What a vision tower does beside an encoder's work, and how its rows join a prompt."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.places import FEATURE, place_of
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import gelu_tanh
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Ints,
    Null,
    as_bytes,
    as_ints,
    copy,
    present,
)
from cpuinfer.kernels.simd.vectors import at_least, at_most, fma, load, splat, store

TAPS = 4  # The rows of a table of positions that a patch reads.


class ReadPixels(Operation):
    """Turns each patch's bytes, which go by [row][column][channel], into a row of floats."""

    pixels: Rows
    sources: Ints  # [out.width]: the byte that each column takes.
    levels: Floats  # [3][256]
    out: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.out, task):
            pixels, out = as_bytes(row(self.pixels, index)), row(self.out, index)
            for column in range(self.out.width):
                source = self.sources[column]
                out[column] = self.levels[source % 3 * 256 + pixels[source]]


class AddPositions(Operation):
    """Adds the chain of weight * table row over a patch's taps. `taps` has rows, then weights."""

    x: Rows
    taps: Rows
    table: Floats  # Its rows are padded to whole vectors.
    stride: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            x, taps = row(self.x, index), row(self.taps, index)
            for k in range(0, self.x.width, LANES):
                y = splat(0.0)
                for tap in range(TAPS):
                    learned = load(self.table, as_ints(taps)[tap] * self.stride + k)
                    y = fma(learned, taps[TAPS + tap], y)
                store(x, k, load(x, k) + y)


class MergeRows(Operation):
    """Joins every `count` rows: side by side, or with a `factor`, as their sum times it."""

    x: Rows
    count: int
    factor: float
    out: Rows

    def tasks(self, threads: int) -> int:
        self.out.count[0] = self.x.count[0] // self.count
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        width, count = self.x.width, self.count
        for index in task_rows(self.out, task):
            out = row(self.out, index)
            if not self.factor:
                for part in range(count):
                    copy(out + part * width, row(self.x, index * count + part), width)
                continue
            for k in range(0, width, LANES):
                y = splat(0.0)
                for part in range(count):
                    y = y + load(row(self.x, index * count + part), k)
                store(out, k, y * self.factor)


class Standardize(Operation):
    """Sets x = (x - bias) * scale."""

    x: Rows
    bias: Floats  # Padded to whole vectors, as is the scale.
    scale: Floats

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            x = row(self.x, index)
            for k in range(0, self.x.width, LANES):
                store(x, k, (load(x, k) - load(self.bias, k)) * load(self.scale, k))


class Clip(Operation):
    """Writes x within its bounds to `out`, times gelu_tanh(gate) if there is a gate."""

    x: Rows
    low: float
    high: float
    out: Rows
    gate: Rows = Null

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            for k in range(0, self.x.width, LANES):
                y = at_most(at_least(load(row(self.x, index), k), self.low), self.high)
                if present(self.gate):
                    y = gelu_tanh(load(row(self.gate, index), k)) * y
                store(row(self.out, index), k, y)


class PlaceImages(Operation):
    """Writes or adds features[:, column:] to those rows of x that belong to images."""

    x: Rows
    places: Rows
    features: Rows
    column: int
    add: bool
    step_rows: Ints  # If x has only some of the step's rows, which ones.
    tokens: Ints = None  # If any, the step's, in which images' rows get `pad_token`.
    pad_token: int = 0

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x) if self.features.count[0] else 0

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            step_row = self.step_rows[index] if present(self.step_rows) else index
            feature = place_of(self.places, step_row)[FEATURE]
            if feature < 0:
                continue
            x, values = row(self.x, index), row(self.features, feature) + self.column
            for k in range(self.x.width):
                x[k] = x[k] + values[k] if self.add else values[k]
            if present(self.tokens):
                self.tokens[step_row] = self.pad_token


class ClearRows(Operation):
    """Zeroes the rows whose `FEATURE` word is `below` a value."""

    x: Rows
    places: Rows
    below: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            if place_of(self.places, index)[FEATURE] < self.below:
                for k in range(0, self.x.width, LANES):
                    store(row(self.x, index), k, splat(0.0))


class Interleave(Operation):
    """Sets out[:, first::step] = x."""

    x: Rows
    out: Rows
    first: int
    step: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            x, out = row(self.x, index), row(self.out, index) + self.first
            for k in range(self.x.width):
                out[k * self.step] = x[k]
