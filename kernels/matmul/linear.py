"""Activations times packed weights, with what follows the product fused in."""

from cpuinfer.kernels.layout import LANES, ROW_BLOCK
from cpuinfer.kernels.matmul.matrix import PackedMatrix
from cpuinfer.kernels.matmul.product import UNPACKING_ROWS, WIDENED_TERMS, multiply
from cpuinfer.kernels.matmul.tile import FEW_ROWS
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row
from cpuinfer.kernels.simd.functions import gelu, gelu_tanh, prefetch_floats, softcap, times_sigmoid
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Ints,
    Null,
    Struct,
    as_floats,
    as_ints,
    helper,
    present,
)
from cpuinfer.kernels.simd.vectors import Vector, at_least, at_most, load, store

NO_ACTIVATION, SILU, GELU_TANH, GELU, RELU, RELU2 = range(6)
ACTIVATIONS = {"silu": SILU, "gelu_tanh": GELU_TANH, "gelu": GELU, "relu": RELU, "relu2": RELU2}

_SHORT_BLOCK = 24  # Rows.
_SHORT_BLOCK_PANELS, _MOST_PANELS = 4, 8  # A task's.
_SWEEP_BLOCKS = 3  # So many blocks of rows meet a task's panels while those are in the cache.
_BLOCK_BYTES = 32768  # Of a panel at a time, so that it and a block of rows stay in the cache.
_ROWS_AHEAD = 8  # That `out` is prefetched by.
_SUMS_STRIDE = (_MOST_PANELS + 1) * LANES


class ExpertRows(Struct):
    """Runs of at most ROW_BLOCK rows that share an expert."""

    expert: Ints
    first: Ints
    rows: Ints
    count: int = 0


class Linear(Operation):
    """out[:, column:] (+)= softcap(scale * activation(x @ weights + bias)), in that order.

    If `gated`, panels come in pairs and the first of a pair is activated and multiplies the second.
    If `after_gate`, `out` holds those first ones already. x comes from `Prepare`, if need be.
    """

    x: Rows
    weights: PackedMatrix
    out: Rows
    column: int = 0
    bias: Floats = None  # [experts][16 * panels]
    activation: int = NO_ACTIVATION
    gated: bool = False
    after_gate: bool = False
    limit: float = 0.0  # If any, a pair gives g * sigmoid(slope * g) * (u + 1), g and |u| up to it.
    slope: float = 0.0
    scale: float = 1.0
    cap: float = 0.0
    add: bool = False
    experts: ExpertRows = Null
    task_panels: int = 0
    panel_tasks: int = 0
    blocks: int = 0

    def tasks(self, threads: int) -> int:
        rows, panels = self.x.count[0], self.weights.panels
        blocks = self.experts.count if present(self.experts) else ceil_div(rows, ROW_BLOCK)
        size = best = _SHORT_BLOCK_PANELS if rows <= _SHORT_BLOCK * blocks else _MOST_PANELS
        while size > 1 + self.gated:
            size //= 2
            if _duration(blocks, panels, size, threads) < _duration(blocks, panels, best, threads):
                best = size
        self.task_panels, self.panel_tasks, self.blocks = best, ceil_div(panels, best), blocks
        return blocks * self.panel_tasks

    def run(self, task: int, scratch: Bytes) -> None:
        weights, sums = self.weights, as_floats(scratch)
        block, panel = _place(self, task)
        panels = min(self.task_panels, weights.panels - panel)
        expert, first = 0, block * ROW_BLOCK
        rows = min(ROW_BLOCK, self.x.count[0] - first)
        if present(self.experts):
            blocks = self.experts
            expert, first, rows = blocks.expert[block], blocks.first[block], blocks.rows[block]

        depth = step = weights.depth
        if weights.widens:
            step = depth if rows <= UNPACKING_ROWS else WIDENED_TERMS // weights.terms
        elif rows > FEW_ROWS:
            step = ceil_div(depth, ceil_div(weights.panel_bytes, _BLOCK_BYTES))
        among_all = expert * weights.panels + panel
        data = weights.data + among_all * weights.panel_bytes
        column, width = self.column + (panel >> self.gated) * LANES, (panels >> self.gated) * LANES
        for index in range(first, first + min(rows, _ROWS_AHEAD)):
            prefetch_floats(row(self.out, index) + column, width)
        for k in range(0, depth, step):
            multiply(
                weights.product, rows, panels,
                sums, _SUMS_STRIDE, row(self.x, first), self.x.stride, data, weights.panel_bytes,
                k, min(depth, k + step), k > 0, as_ints(data), weights.terms,
            )  # fmt: skip
        for index in range(rows):
            own, out = sums + index * _SUMS_STRIDE, row(self.out, first + index) + column
            prefetch_floats(out + _ROWS_AHEAD * self.out.stride, width)
            if present(self.bias):
                for k in range(0, panels * LANES, LANES):
                    store(own, k, load(own, k) + load(self.bias, among_all * LANES + k))
            _finish(self, own, out, width)

    def scratch_bytes(self) -> int:
        return 4 * ROW_BLOCK * _SUMS_STRIDE


@helper
def _duration(blocks: int, panels: int, size: int, threads: int) -> int:
    """Of the longest range of tasks, in half panels. A task costs one beside its panels."""
    return ceil_div(blocks * ceil_div(panels, size), threads) * (2 * size + 1)


@helper
def _place(op: Linear, task: int) -> tuple[int, int]:
    """A task's block of rows and its first panel. Tasks go by [sweep][panels][block]."""
    most = 1 if present(op.experts) else _SWEEP_BLOCKS
    sweep, rest = divmod(task, most * op.panel_tasks)
    part, block = divmod(rest, min(most, op.blocks - sweep * most))
    return sweep * most + block, part * op.task_panels


@helper
def _finish(op: Linear, sums: Floats, out: Floats, width: int) -> None:
    """In passes over one row, so that the usual cases run without a branch."""
    gated, activation, scale, cap, add = op.gated, op.activation, op.scale, op.cap, op.add
    if gated and activation == SILU and not op.limit:
        for k in range(0, width, LANES):
            gate = load(sums, 2 * k)
            store(sums, k, times_sigmoid(gate, gate) * load(sums, 2 * k + LANES))
    elif gated or op.after_gate:
        for k in range(0, width, LANES):
            gate = load(sums, 2 * k) if gated else load(out, k)
            store(sums, k, _gate(op, gate, load(sums, 2 * k + LANES if gated else k)))
    elif activation != NO_ACTIVATION:
        for k in range(0, width, LANES):
            store(sums, k, _activate(load(sums, k), activation))
    for k in range(0, width, LANES):
        y = load(sums, k) * scale
        if cap:
            y = softcap(y, cap)
        store(out, k, y + load(out, k) if add else y)


@helper
def _gate(op: Linear, gate: Vector, up: Vector) -> Vector:
    if not op.limit:
        return _activate(gate, op.activation) * up
    gate, up = at_most(gate, op.limit), at_least(at_most(up, op.limit), -op.limit)
    return times_sigmoid(gate, gate * op.slope) * (up + 1.0)


@helper
def _activate(x: Vector, activation: int) -> Vector:
    if activation == NO_ACTIVATION:
        return x
    if activation == SILU:
        return times_sigmoid(x, x)
    if activation == RELU:
        return at_least(x, 0.0)
    if activation == RELU2:
        return at_least(x, 0.0) * at_least(x, 0.0)
    return gelu_tanh(x) if activation == GELU_TANH else gelu(x)
