"""From a checkpoint's rows to panels: rounding to 16 bits, quantising, or keeping given codes."""

import numpy as np

from cpuinfer.kernels.layout import LANES, Element, WeightFormat
from cpuinfer.kernels.runtime.plan import Operation
from cpuinfer.kernels.simd.functions import INFINITY, ROUNDER
from cpuinfer.kernels.simd.native import Bytes, Floats, Longs, Struct, as_floats, helper
from cpuinfer.kernels.simd.vectors import (
    Vector,
    at_least,
    at_most,
    column,
    column_bf16,
    column_fp16,
    fma,
    load,
    load_bf16,
    load_fp16,
    merge_field,
    select,
    splat,
    store,
    store_bf16,
    store_fp16,
    total,
)

_FP16, _BF16 = int(Element.FP16), int(Element.BF16)
_SMALLEST_SCALE = 2.0**-24  # fp16's.


class Batch(Struct):
    """Whole panels of a matrix, [16 * panels][stride], and where they go. A task is a panel."""

    source: Bytes
    element: int
    stride: int
    inputs: int
    panels: int
    out: Bytes
    panel_bytes: int
    faults: Longs  # [panels]: set if the panel, as stored, holds a NaN or an infinity.


@helper
def _line(batch: Batch, panel: int, k: int) -> Vector:
    index = panel * LANES * batch.stride + k
    if batch.element == _BF16:
        return column_bf16(batch.source, index, batch.stride)
    if batch.element == _FP16:
        return column_fp16(batch.source, index, batch.stride)
    return column(batch.source, index, batch.stride)


class Round(Operation):
    batch: Batch
    code: int

    def tasks(self, threads: int) -> int:
        return self.batch.panels

    def run(self, task: int, scratch: Bytes) -> None:
        batch, poison = self.batch, splat(0.0)
        out = batch.out + task * batch.panel_bytes
        for k in range(batch.inputs):
            line = _line(batch, task, k)
            if self.code == _FP16:
                store_fp16(out, k * LANES, line)
                stored = load_fp16(out, k * LANES)
            else:
                store_bf16(out, k * LANES, line)
                stored = load_bf16(out, k * LANES)
            poison = fma(stored - line, 0.0, poison)
        batch.faults[task] = total(poison) != 0


class Quantize(Operation):
    """Choose each group's fp16 scale and offset for the least weighted squared error.

    A trial narrows the group's range by one of `trials`, rounds the weights on that grid, and fits
    a scale and an offset to those codes by least squares. Lanes are outputs, so they never mix.
    """

    batch: Batch
    bits: int
    group: int
    importance: Floats  # [inputs]: the weight of each input's error.
    trials: Floats  # [trial_count][2]: how far in the range's two ends move, in steps.
    trial_count: int

    def tasks(self, threads: int) -> int:
        return self.batch.panels

    def run(self, task: int, scratch: Bytes) -> None:
        batch, lines, poison = self.batch, as_floats(scratch), splat(0.0)
        out, top = batch.out + task * batch.panel_bytes, (1 << self.bits) - 1
        for start in range(0, batch.inputs, self.group):
            count, low, high = (
                min(self.group, batch.inputs - start),
                splat(INFINITY),
                splat(-INFINITY),
            )
            for k in range(count):
                line = _line(batch, task, start + k)
                store(lines, k * LANES, line)
                low, high, poison = at_most(low, line), at_least(high, line), fma(line, 0.0, poison)
            scale, offset = _search(self, lines, self.importance + start, count, low, high)

            end = out + self.group * LANES * self.bits // 8
            store_fp16(end, LANES, offset)
            offset = load_fp16(end, LANES)
            # Rounded up, for the sake of scales among fp16's subnormals.
            store_fp16(end, 0, scale + _SMALLEST_SCALE / 2)
            scale = load_fp16(end, 0)
            poison = fma(scale + offset, 0.0, poison)
            inverse = 1.0 / at_least(scale, _SMALLEST_SCALE)
            for k in range(count):
                code = _code(load(lines, k * LANES), inverse, offset, top)
                merge_field(out, k * self.bits // 32 * LANES, code, k * self.bits % 32)
            out = end + 4 * LANES
        batch.faults[task] = total(poison) != 0

    def scratch_bytes(self) -> int:
        return 4 * LANES * self.group


@helper
def _code(weight: Vector, inverse: Vector, offset: Vector, top: int) -> Vector:
    """The nearest of 0..top; 0 for a NaN."""
    return at_most(at_least(0.0, fma(weight - offset, inverse, ROUNDER) - ROUNDER), top)


@helper
def _search(
    op: Quantize, lines: Floats, importance: Floats, count: int, low: Vector, high: Vector
) -> tuple[Vector, Vector]:
    top = (1 << op.bits) - 1
    step = (high - low) / top
    best_scale, best_offset, best_gain = step, low, splat(0.0)
    mass, mean = splat(0.0), splat(0.0)
    for k in range(count):
        mass, mean = mass + importance[k], fma(load(lines, k * LANES), importance[k], mean)
    mean = mean / mass
    for trial in range(op.trial_count):
        floor = fma(step, op.trials[2 * trial], low)
        inverse = top / at_least(high - step * op.trials[2 * trial + 1] - floor, _SMALLEST_SCALE)
        codes = squares = products = splat(0.0)
        for k in range(count):
            weight = load(lines, k * LANES)
            code = _code(weight, inverse, floor, top)
            counted = code * importance[k]
            codes, squares = codes + counted, fma(counted, code, squares)
            products = fma(counted, weight - mean, products)
        # The fit removes `gain` from the squared error. Equal codes give NaN, which never wins.
        spread = squares - codes * codes / mass
        scale = products / spread
        gain = select(spread > mass * 0.01, scale * products, 0.0)
        better = gain > best_gain
        best_gain, best_scale = select(better, gain, best_gain), select(better, scale, best_scale)
        best_offset = select(better, mean - scale * codes / mass, best_offset)
    return best_scale, best_offset


def pack_codes(
    layout: WeightFormat,
    codes: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Lay out codes [16 * panels, groups * group] and fp32 scales and offsets [.., groups]."""
    panels, groups = len(codes) // LANES, scales.shape[1]
    if layout.code == Element.UINT4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    word = np.uint8 if layout.code == Element.FP8 else np.uint32
    if layout.code == Element.FP8:
        scales = scales * np.float32(256)
    target = out.reshape(panels, groups, layout.group_bytes)
    split = layout.group_bytes - 2 * 4 * LANES
    lines = np.ascontiguousarray(codes).view(word).reshape(panels, LANES, groups, -1)
    target[..., :split].view(word).reshape(panels, groups, -1, LANES)[:] = lines.transpose(
        0, 2, 3, 1
    )
    ends = target[..., split:].view(np.float32)
    ends[..., :LANES] = scales.reshape(panels, LANES, groups).transpose(0, 2, 1)
    ends[..., LANES:] = offsets.reshape(panels, LANES, groups).transpose(0, 2, 1)
