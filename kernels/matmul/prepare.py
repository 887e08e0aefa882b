"""Lays activations out, group by group, for a product with quantised weights."""

import numpy as np

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.integers import store_terms
from cpuinfer.kernels.matmul.linear import Weights
from cpuinfer.kernels.matmul.tile import field_shift
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import ROUNDER, load_until
from cpuinfer.kernels.simd.native import Bytes, Floats, helper
from cpuinfer.kernels.simd.vectors import (
    Vector,
    at_least,
    first_lane,
    fma,
    largest,
    load,
    magnitude,
    splat,
    store,
    total,
)

_PEAKS = {2: 2.0**14, 4: 127.0}  # What a group's largest input becomes, by inputs to a term.
_SMALLEST_RANGE = 1e-30


class Prepare(Operation):
    """A group becomes its inputs, then their sum: its vectors in order, then the fixed tree.

    Each input is divided by the power of two that its code's place in a word multiplies it by.
    """

    x: Rows
    out: Rows
    group: int
    factors: Floats  # [16]

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        width, group, factors = self.x.width, self.group, load(self.factors, 0)
        for index in task_rows(self.x, task):
            x, out = row(self.x, index), row(self.out, index)
            for start in range(0, width, group):
                sums = splat(0.0)
                for k in range(0, group, LANES):
                    value = _padded(x, start + k, width)
                    store(out, k, value * factors)
                    sums = sums + value
                out[group] = total(sums)
                out = out + (group + 1)


class PrepareIntegers(Operation):
    """A group becomes terms of integers, then their sum, then the value of one unit.

    A NaN or an infinity makes the sum a NaN, and with it every output of the row.
    """

    x: Rows
    out: Rows
    group: int
    term_inputs: int
    peak: float

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        width, group, inputs = self.x.width, self.group, self.term_inputs
        terms = LANES // inputs
        for index in task_rows(self.x, task):
            x, out = row(self.x, index), row(self.out, index)
            for start in range(0, width, group):
                peaks, sums = splat(_SMALLEST_RANGE), splat(0.0)
                for k in range(start, start + group, LANES):
                    peaks = at_least(peaks, magnitude(_padded(x, k, width)))
                unit = splat(largest(peaks)) / self.peak
                inverse = 1.0 / unit
                for k in range(0, group, LANES):
                    shifted = fma(_padded(x, start + k, width), inverse, ROUNDER)
                    store_terms(out, shifted, inputs)
                    out, sums = out + terms, sums + (shifted - ROUNDER)
                out[0], out[1] = total(sums), first_lane(unit)
                out = out + 2


@helper
def _padded(x: Floats, index: int, width: int) -> Vector:
    return load_until(x, index, width, 0.0) if index < width else splat(0.0)


def prepared_width(weights: Weights) -> int:
    return -(-weights.inputs // weights.group) * (weights.terms + min(weights.term_inputs, 2))


def prepare(x: Rows, out: Rows, weights: Weights) -> Operation:
    code = Element(weights.code)
    if peak := _PEAKS.get(inputs := weights.term_inputs):
        return PrepareIntegers(x=x, out=out, group=weights.group, term_inputs=inputs, peak=peak)
    factors = [1 / 2 ** field_shift(code, lane % code.fields) for lane in range(LANES)]
    return Prepare(x=x, out=out, group=weights.group, factors=np.array(factors, np.float32))
