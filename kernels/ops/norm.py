"""RMSNorm and LayerNorm. A sum runs over 16 lanes in order, then over the fixed tree."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import load_until, store_until
from cpuinfer.kernels.simd.native import Bytes, Floats, Struct, as_floats, helper, present
from cpuinfer.kernels.simd.vectors import first_lane, fma, load, prefetch, splat, sqrt, total


class NormWeights(Struct):
    weight: Floats  # Padded to whole vectors, as is the bias.
    bias: Floats
    eps: float
    centered: bool  # LayerNorm subtracts the mean.


@helper
def normalize(
    norm: NormWeights, x: Floats, out: Floats, width: int, add: bool, spare: Floats
) -> None:
    normalize_part(norm, x, out, width, 0, width, add, spare)


@helper
def normalize_part(
    norm: NormWeights, x: Floats, out: Floats, width: int,
    start: int, stop: int, add: bool, spare: Floats,
) -> None:  # fmt: skip
    """Write only the columns start:stop of the norm."""
    weight, bias, sums = norm.weight, norm.bias, splat(0.0)
    if norm.centered:
        for index in range(0, width, LANES):
            sums = sums + load_until(x, index, width, 0.0)
    mean = splat(total(sums)) / width
    squares = splat(0.0)
    for index in range(0, width, LANES):
        prefetch(weight + min(start + index, stop))  # For a step's first row it comes from memory.
        deviation = load_until(x, index, width, first_lane(mean)) - mean
        squares = fma(deviation, deviation, squares)
    factor = 1.0 / sqrt(splat(total(squares)) / width + norm.eps)
    for index in range(start, stop, LANES):
        y = (load(x, index) - mean) * factor * load(weight, index)
        if present(bias):
            y = y + load(bias, index)
        store_until(out, index, width, y + load(out, index) if add else y, spare)


class Norm(Operation):
    """Writes or adds norm(x) to `out`."""

    x: Rows
    weights: NormWeights
    out: Rows
    add: bool = False

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.out, task):
            norm_row(self, index, 0, self.x.width, as_floats(scratch))


@helper
def norm_row(op: Norm, index: int, start: int, stop: int, spare: Floats) -> None:
    x, out = row(op.x, index), row(op.out, index)
    normalize_part(op.weights, x, out, op.x.width, start, stop, op.add, spare)
