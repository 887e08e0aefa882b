"""Where a rank's heads lie in their rows, and what is done to each head on its own."""

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.norm import NormWeights, normalize
from cpuinfer.kernels.ops.places import BUNDLE_ROPE, ROPE, has_places, place_of
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import cos_sin, store_until, times_sigmoid
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Ints,
    Null,
    Struct,
    as_floats,
    helper,
    present,
)
from cpuinfer.kernels.simd.vectors import load, splat


class Heads(Struct):
    """This rank's heads. A row of queries has only these, a row of outputs all the model's."""

    size: int  # Of a value, and of an output.
    padded_size: int
    key_size: int  # Of a key, and of a query.
    per_kv: int  # Query heads that share a KV head, in the whole model.
    first: int  # Of this rank's query heads, among the model's.
    count: int
    kv_count: int
    stacked: bool = False  # Each query and output has a row instead: [this rank's heads][token].


@helper
def query_heads(heads: Heads, kv_head: int) -> tuple[int, int]:
    """Return the first and the number of this rank's query heads that use its `kv_head`."""
    start = kv_head * heads.per_kv - heads.first % heads.per_kv
    return max(start, 0), min(start + heads.per_kv, heads.count) - max(start, 0)


@helper
def stacked_at(rows: Rows, heads: Heads, token: int, head: int) -> Floats:
    return row(rows, head * (rows.count[0] // heads.count) + token)


@helper
def query_at(rows: Rows, heads: Heads, token: int, head: int) -> Floats:
    if heads.stacked:
        return stacked_at(rows, heads, token, head)
    return row(rows, token) + head * heads.key_size


@helper
def output_at(rows: Rows, heads: Heads, token: int, head: int) -> Floats:
    if heads.stacked:
        return stacked_at(rows, heads, token, head)
    return row(rows, token) + (heads.first + head) * heads.size


class Angles(Operation):
    """Writes each row's RoPE cosines, then its sines. Angles are in fp32, as in transformers."""

    step: Step
    frequencies: Floats
    amplitude: float
    period: int  # Positions are rounded down to its multiples.
    out: Rows
    ahead: int = 0  # Added to positions.
    places: Rows = Null  # In a step that has them, they give the positions,
    axes: Ints = None  # and each pair takes that of its axis.

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        pairs, period, placed = self.out.width // 2, self.period, has_places(self.places)
        first_axis = BUNDLE_ROPE if period > 1 else ROPE
        for index in task_rows(self.out, task):
            out = row(self.out, index)
            position = np.float32(self.step.positions[index] // period * period + self.ahead)
            for pair in range(pairs):
                if placed:
                    place = place_of(self.places, index)
                    position = np.float32(place[first_axis + self.axes[pair]])
                cos, sin = cos_sin(np.float64(position * self.frequencies[pair]))
                out[pair] = np.float32(cos) * self.amplitude
                out[pairs + pair] = np.float32(sin) * self.amplitude


@helper
def rotate(x: Floats, angles: Rows, token: int, spare: Floats) -> None:
    cos_sines, pairs = row(angles, token), angles.width // 2
    for index in range(0, pairs, LANES):
        a, b = load(x, index), load(x, pairs + index)
        cos, sin = load(cos_sines, index), load(cos_sines, pairs + index)
        store_until(x, index, pairs, a * cos - b * sin, spare)
        store_until(x + pairs, index, pairs, b * cos + a * sin, spare)


@helper
def norm_and_rotate(
    x: Floats, size: int, norm: NormWeights, angles: Rows, token: int, spare: Floats
) -> None:
    """Normalise a head, then rotate it. Either may be left out."""
    if present(norm):
        normalize(norm, x, x, size, False, spare)
    if present(angles):
        rotate(x, angles, token, spare)


class RotateHeads(Operation):
    """Normalises and rotates the first `count` heads of each row, in place."""

    x: Rows
    count: int
    size: int
    norm: NormWeights
    angles: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            for head in range(self.count):
                x = row(self.x, index) + head * self.size
                norm_and_rotate(x, self.size, self.norm, self.angles, index, as_floats(scratch))


class GateHeads(Operation):
    """Multiplies this rank's heads by sigmoid(gates), with one gate a head or a dimension."""

    x: Rows
    heads: Heads
    gates: Rows
    gate_size: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        size = self.heads.size
        for index in task_rows(self.x, task):
            for head in range(self.heads.count):
                x = output_at(self.x, self.heads, index, head)
                gates = row(self.gates, index) + head * self.gate_size
                for k in range(0, size, LANES):
                    gate = load(gates, k) if self.gate_size > 1 else splat(gates[0])
                    store_until(x, k, size, times_sigmoid(load(x, k), gate), as_floats(scratch))
