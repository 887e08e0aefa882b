"""Kernels that pack a checkpoint's rows into panels, rounding to 16 bits or quantising."""

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.formats import flushed_bf16, put_bf16, put_code, put_scales
from cpuinfer.kernels.matmul.rotation import mix
from cpuinfer.kernels.runtime.plan import Operation
from cpuinfer.kernels.simd.functions import INFINITY, ROUNDER
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Longs,
    Struct,
    as_bytes,
    as_floats,
    helper,
    present,
)
from cpuinfer.kernels.simd.transpose import transpose_shorts
from cpuinfer.kernels.simd.vectors import (
    Vector,
    at_least,
    at_most,
    column,
    fma,
    load,
    load_bf16,
    load_fp16,
    nearest_bf16,
    select,
    splat,
    store,
    store_fp16,
    total,
)

_FP32, _FP16, _BF16 = int(Element.FP32), int(Element.FP16), int(Element.BF16)
_SMALLEST_SCALE = 2.0**-24  # fp16's.


class Slab(Struct):
    """Whole panels of a matrix, [16 * panels][stride], and where they go. A task is a panel.

    The stride is a multiple of 16.
    """

    source: Bytes
    element: int
    stride: int
    inputs: int
    panels: int
    out: Bytes
    panel_bytes: int
    faults: Longs  # [panels]: set if the panel, as stored, holds a NaN or an infinity.


@helper
def _read_lines(slab: Slab, panel: int, start: int, lines: Floats) -> None:
    """Write the weights of 16 inputs, a vector each. As much room again is used behind them."""
    index = panel * LANES * slab.stride + start
    if slab.element == _FP32:
        for k in range(0, LANES * LANES, LANES):
            store(lines, k, column(slab.source, index + k // LANES, slab.stride))
        return
    shorts = as_bytes(lines + LANES * LANES)
    transpose_shorts(shorts, slab.source + 2 * index, 2 * slab.stride)
    for k in range(0, LANES * LANES, LANES):
        store(lines, k, load_bf16(shorts, k) if slab.element == _BF16 else load_fp16(shorts, k))


class Round(Operation):
    """Packs a slab as fp16 or bf16."""

    slab: Slab
    code: int
    fields: int
    flushed: bool

    def tasks(self, threads: int) -> int:
        return self.slab.panels

    def run(self, task: int, scratch: Bytes) -> None:
        slab, lines = self.slab, as_floats(scratch)
        poison = splat(0.0)  # Becomes NaN at a weight that is not finite.
        out = slab.out + task * slab.panel_bytes
        code, fields = self.code, self.fields
        for k in range(slab.inputs):
            if k % LANES == 0:
                _read_lines(slab, task, k, lines)
            line = load(lines, k % LANES * LANES)
            if code == _FP16:
                store_fp16(out, k * LANES, line)
                stored = load_fp16(out, k * LANES)
            else:
                stored = flushed_bf16(line) if self.flushed else nearest_bf16(line)
                put_bf16(out, k, stored, fields)
            poison = fma(stored - line, 0.0, poison)
        slab.faults[task] = total(poison) != 0

    def scratch_bytes(self) -> int:
        return 4 * LANES * 2 * LANES


class Quantize(Operation):
    """Quantises a slab, with the fp16 scales and offsets of the least weighted squared error.

    A trial narrows the group's range by one of `trials`, rounds the weights on that grid, and fits
    a scale and an offset to those codes by least squares. Lanes are outputs, so they never mix.
    """

    slab: Slab
    bits: int
    group: int
    code_bytes: int  # The size of a group's codes.
    group_bytes: int  # The same with its scales and offsets.
    signs: Floats  # For a rotated format; else none.
    importance: Floats  # [inputs, to a whole group]: the weight of each input's error.
    trials: Floats  # [trial_count][2]: how far in the range's two ends move, in steps.
    trial_count: int

    def tasks(self, threads: int) -> int:
        return self.slab.panels

    def run(self, task: int, scratch: Bytes) -> None:
        slab, lines = self.slab, as_floats(scratch)
        poison = splat(0.0)
        out = slab.out + task * slab.panel_bytes
        top = (1 << self.bits) - 1
        for start in range(0, slab.inputs, self.group):
            count = _read_group(self, task, start, lines)
            low, high = splat(INFINITY), splat(-INFINITY)
            for k in range(count):
                line = load(lines, k * LANES)
                low, high = at_most(low, line), at_least(high, line)
                poison = fma(line, 0.0, poison)
            scale, offset = _search(self, lines, self.importance + start, count, low, high)
            # Rounded up, for the sake of scales among fp16's subnormals.
            scale, offset = put_scales(out + self.code_bytes, scale + _SMALLEST_SCALE / 2, offset)
            poison = fma(scale + offset, 0.0, poison)
            inverse = 1.0 / at_least(scale, _SMALLEST_SCALE)
            for k in range(count):
                put_code(out, k, _code(load(lines, k * LANES), inverse, offset, top), self.bits)
            out = out + self.group_bytes
        slab.faults[task] = total(poison) != 0

    def scratch_bytes(self) -> int:
        return 4 * LANES * (self.group + LANES)


@helper
def _read_group(op: Quantize, panel: int, start: int, lines: Floats) -> int:
    """Read a group into `lines`, and count its inputs. A rotation spreads them over the padding."""
    count = min(op.group, op.slab.inputs - start)
    for k in range(0, count, LANES):
        _read_lines(op.slab, panel, start + k, lines + k * LANES)
    if not present(op.signs):
        return count
    for k in range(op.group):
        store(lines, k * LANES, load(lines, k * LANES) * op.signs[k] if k < count else splat(0.0))
    mix(lines, op.group)
    return op.group


@helper
def _code(weight: Vector, inverse: Vector, offset: Vector, top: int) -> Vector:
    """Return the nearest code of 0..top; 0 for a NaN."""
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
        mass = mass + importance[k]
        mean = fma(load(lines, k * LANES), importance[k], mean)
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
