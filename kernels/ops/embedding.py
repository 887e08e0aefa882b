"""Token embeddings, read from the same packed panels that a tied output head multiplies by."""

import numpy as np

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.linear import Weights
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, as_floats, as_ints, helper, present
from cpuinfer.kernels.simd.vectors import Vector, fma, load, load_bf16, load_fp8, load_fp16, store

_FP16, _UINT4, _FP8 = int(Element.FP16), int(Element.UINT4), int(Element.FP8)


class LookUp(Operation):
    """Write the embeddings of this rank's tokens to its columns of `out`."""

    step: Step
    weights: Weights
    first_token: int
    out: Rows
    column: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        weights, spare = self.weights, as_floats(scratch)
        for index in task_rows(self.out, task):
            token = self.step.tokens[index] - self.first_token
            if 0 <= token < weights.panels * LANES:
                panel = weights.data + token // LANES * weights.panel_bytes
                out = row(self.out, index) + self.column
                for k in range(weights.inputs):
                    store(spare, 0, _line(weights, panel, k, token % LANES))
                    out[k] = spare[token % LANES]


@helper
def _line(weights: Weights, panel: Bytes, k: int, lane: int) -> Vector:
    """A vector that has input k's weight in this lane."""
    if not weights.group:
        return load_fp16(panel, k * LANES) if weights.code == _FP16 else load_bf16(panel, k * LANES)
    bits, narrow = 4 if weights.code == _UINT4 else 8, weights.scale == _FP16
    code_bytes = weights.group * LANES * bits // 8
    codes = panel + k // weights.group * (code_bytes + LANES * (4 if narrow else 8))
    end, k = codes + code_bytes, k % weights.group
    scale = load_fp16(end, 0) if narrow else load(end, 0)
    offset = load_fp16(end, LANES) if narrow else load(end, LANES)
    if weights.code == _FP8:
        return fma(load_fp8(codes, k * LANES), scale, offset)
    word = np.int64(as_ints(codes)[k * bits // 32 * LANES + lane])
    return fma(word >> k * bits % 32 & (1 << bits) - 1, scale, offset)


class Embed(Operation):
    """out = scale * (the embedding that the token's rank found) + its position's."""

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
