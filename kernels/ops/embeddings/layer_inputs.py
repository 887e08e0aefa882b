"""The small inputs that each layer takes from a token, and rescaling."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.embeddings.lookup import Lookup, read_row
from cpuinfer.kernels.ops.norm import NormWeights, normalize
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Null, as_floats, present
from cpuinfer.kernels.simd.vectors import load, store


class MixInputs(Operation):
    """Sets x = (norm(x) + table[token] * table_scale) * scale. A norm covers `size` columns."""

    step: Step
    x: Rows
    size: int
    norm: NormWeights
    table: Lookup
    table_scale: float
    scale: float

    def tasks(self, threads: int) -> int:
        return self.x.count[0]  # A row may have to wait for the disk.

    def run(self, task: int, scratch: Bytes) -> None:
        x, spare = row(self.x, task), as_floats(scratch)
        for start in range(0, self.x.width, self.size):
            normalize(self.norm, x + start, x + start, self.size, False, spare)
        read_row(self.table, self.step.tokens[task], spare)
        for k in range(0, self.x.width, LANES):
            store(x, k, (load(x, k) + load(spare, k) * self.table_scale) * self.scale)

    def scratch_bytes(self) -> int:
        return self.table.scratch_bytes()


class Multiply(Operation):
    """Multiplies x by factors[:, column:], or else by one factor."""

    x: Rows
    factor: float = 1.0
    factors: Rows = Null
    column: int = 0

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            x = row(self.x, index)
            for k in range(0, self.x.width, LANES):
                if present(self.factors):
                    store(x, k, load(x, k) * load(row(self.factors, index), self.column + k))
                else:
                    store(x, k, load(x, k) * self.factor)
