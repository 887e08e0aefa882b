"""Norms of the parts of a row, and gates. A sum runs over 16 lanes in order, then over the tree."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import load_until, store_until, times_sigmoid
from cpuinfer.kernels.simd.native import Bytes, Floats, as_floats, helper
from cpuinfer.kernels.simd.vectors import Vector, fma, load, splat, sqrt, total


@helper
def dot(x: Floats, y: Floats, size: int) -> Vector:
    """Return the dot product of x and y, in every lane."""
    sums = splat(0.0)
    for index in range(0, size, LANES):
        sums = fma(load_until(x, index, size, 0.0), load_until(y, index, size, 0.0), sums)
    return splat(total(sums))


class NormParts(Operation):
    """Writes the RMSNorm of each `size` columns of x to `out`, which may be x."""

    x: Rows
    size: int
    weight: Floats  # For every column, and a vector more.
    eps: float
    out: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        size = self.size
        for index in task_rows(self.out, task):
            for first in range(0, self.out.width, size):
                x, out = row(self.x, index) + first, row(self.out, index) + first
                factor = 1.0 / sqrt(dot(x, x, size) / size + self.eps)
                for column in range(0, size, LANES):
                    y = load(x, column) * factor * load(self.weight, first + column)
                    store_until(out, column, size, y, as_floats(scratch))


class Gate(Operation):
    """Multiplies x by silu(gate), or by sigmoid(gate)."""

    x: Rows
    gate: Rows
    sigmoid: bool = False

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            x = row(self.x, index)
            for column in range(0, self.x.width, LANES):
                y, gate = load(x, column), load(row(self.gate, index), column)
                y = times_sigmoid(y if self.sigmoid else y * gate, gate)
                store_until(x, column, self.x.width, y, as_floats(scratch))
