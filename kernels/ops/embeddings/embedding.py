"""Token embeddings, read from the same packed panels that a tied output head multiplies by."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.matrix import PackedMatrix
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, call, present


class LookUp(Operation):
    """Write the embeddings of this rank's tokens to its columns of `out`."""

    step: Step
    weights: PackedMatrix
    reader: int  # From `row_reader`.
    first_token: int
    out: Rows
    column: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        weights = self.weights
        for index in task_rows(self.out, task):
            token = self.step.tokens[index] - self.first_token
            if 0 <= token < weights.panels * LANES:
                panel = weights.data + token // LANES * weights.panel_bytes
                out = row(self.out, index) + self.column
                call(self.reader, panel, token % LANES, weights.inputs, weights.group, out)


class Embed(Operation):
    """Writes scale * (the embedding that the token's rank found) + its position's to `out`."""

    step: Step
    found: Rows  # [rank][out.width], gathered
    token_bounds: Ints  # [ranks + 1]
    scale: float
    positions: Floats  # [position][out.width], or none
    out: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        width = self.out.width
        for index in task_rows(self.out, task):
            rank = 0
            while self.step.tokens[index] >= self.token_bounds[rank + 1]:
                rank += 1
            found, out = row(self.found, index) + rank * width, row(self.out, index)
            for k in range(width):
                out[k] = found[k] * self.scale
            if present(self.positions):
                for k in range(width):
                    out[k] += self.positions[self.step.positions[index] * width + k]
