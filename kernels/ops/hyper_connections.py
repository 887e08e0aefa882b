"""Residual streams, which lie side by side in a row: how they are read and written."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import store_until, times_sigmoid
from cpuinfer.kernels.simd.native import Bytes, as_floats, present
from cpuinfer.kernels.simd.vectors import fma, load, splat, store


class Spread(Operation):
    """Adds x to each stream as fma(x, 2 * sigmoid(its share), stream), then zeroes x.

    Without shares, each stream becomes x.
    """

    x: Rows
    shares: Rows
    streams: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        width = self.x.width
        for index in task_rows(self.x, task):
            x = row(self.x, index)
            for stream in range(self.streams.width // width):
                out, share = row(self.streams, index) + stream * width, splat(0.0)
                if present(self.shares):
                    share = times_sigmoid(splat(2.0), splat(row(self.shares, index)[stream]))
                for column in range(0, width, LANES):
                    y = load(x, column)
                    y = fma(y, share, load(out, column)) if present(self.shares) else y
                    store_until(out, column, width, y, as_floats(scratch))
            for column in range(0, width, LANES):
                store(x, column, 0.0)


class Blend(Operation):
    """Writes the sum of x * sigmoid(gates) over ascending streams to `out`."""

    x: Rows
    gates: Rows
    out: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        width = self.out.width
        for index in task_rows(self.out, task):
            x, gates = row(self.x, index), row(self.gates, index)
            for column in range(0, width, LANES):
                y = splat(0.0)
                for place in range(column, self.x.width, width):
                    y = y + times_sigmoid(load(x, place), load(gates, place))
                store_until(row(self.out, index), column, width, y, as_floats(scratch))
