"""Activations times packed weights, with what follows the product fused in."""

from cpuinfer.kernels.layout import LANES, TASK_ROWS
from cpuinfer.kernels.matmul.lora import Lora, expand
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

# A task multiplies one run of rows by a few panels.
_SHORT_RUN_ROWS = 24
_SHORT_RUN_PANELS, _MOST_PANELS = 4, 8  # A task's panels, for short runs and for others.
_SMALL_PANEL_BYTES = 8192  # So small ones take the most in any run, or a task is mostly overhead.
_SWEEP_RUNS = 3  # So many runs of rows meet a task's panels while those are in the cache.
_STEP_BYTES = 32768  # So much of a panel is read at a time, to stay in the cache with the rows.
_ROWS_AHEAD = 8  # How far ahead `out` is prefetched.
_SUMS_STRIDE = (_MOST_PANELS + 1) * LANES


class ExpertRows(Struct):
    """Runs of at most TASK_ROWS rows that share an expert."""

    expert: Ints
    first: Ints
    rows: Ints
    count: int = 0


class Linear(Operation):
    """A linear layer: out[:, column:] (+)= softcap(scale * activation(x @ weights + bias)).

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
    lora: Lora = Null
    task_panels: int = 0
    panel_tasks: int = 0
    row_runs: int = 0

    def tasks(self, threads: int) -> int:
        rows, panels = self.x.count[0], self.weights.panels
        row_runs = self.experts.count if present(self.experts) else ceil_div(rows, TASK_ROWS)
        few = rows <= _SHORT_RUN_ROWS * row_runs and self.weights.panel_bytes > _SMALL_PANEL_BYTES
        size = best = _SHORT_RUN_PANELS if few else _MOST_PANELS
        while size > 1 + self.gated:
            size //= 2
            if _duration(row_runs, panels, size, threads) < _duration(
                row_runs, panels, best, threads
            ):
                best = size
        self.task_panels, self.panel_tasks = best, ceil_div(panels, best)
        self.row_runs = row_runs
        return row_runs * self.panel_tasks

    def run(self, task: int, scratch: Bytes) -> None:
        weights, sums = self.weights, as_floats(scratch)
        row_run, panel = _place(self, task)
        panels = min(self.task_panels, weights.panels - panel)
        expert, first = 0, row_run * TASK_ROWS
        rows = min(TASK_ROWS, self.x.count[0] - first)
        if present(self.experts):
            runs = self.experts
            expert, first, rows = runs.expert[row_run], runs.first[row_run], runs.rows[row_run]

        depth = step = weights.depth
        if weights.widens:
            step = depth if rows <= UNPACKING_ROWS else WIDENED_TERMS // weights.terms
        elif rows > FEW_ROWS:
            step = ceil_div(depth, ceil_div(weights.panel_bytes, _STEP_BYTES))
        panel_index = expert * weights.panels + panel
        data = weights.data + panel_index * weights.panel_bytes
        column = self.column + _output_columns(self, panel)
        width = _output_columns(self, panels)
        for index in range(first, first + min(rows, _ROWS_AHEAD)):
            prefetch_floats(row(self.out, index) + column, width)
        for k in range(0, depth, step):
            multiply(
                weights.product, rows, panels,
                sums, _SUMS_STRIDE, row(self.x, first), self.x.stride, data, weights.panel_bytes,
                k, min(depth, k + step), k > 0, as_ints(data), weights.terms,
            )  # fmt: skip
        if present(self.lora) and self.lora.active[0]:
            expand(self.lora, first, rows, panel_index, panels, sums, _SUMS_STRIDE)
        for index in range(rows):
            row_sums = sums + index * _SUMS_STRIDE
            out = row(self.out, first + index) + column
            prefetch_floats(out + _ROWS_AHEAD * self.out.stride, width)
            if present(self.bias):
                for k in range(0, panels * LANES, LANES):
                    store(row_sums, k, load(row_sums, k) + load(self.bias, panel_index * LANES + k))
            _finish(self, row_sums, out, width)

    def scratch_bytes(self) -> int:
        return 4 * TASK_ROWS * _SUMS_STRIDE


@helper
def _output_columns(op: Linear, panels: int) -> int:
    """Count the columns that these panels give: half as many if they are gate and up pairs."""
    return (panels // 2 if op.gated else panels) * LANES


@helper
def _duration(row_runs: int, panels: int, size: int, threads: int) -> int:
    """Estimate the busiest thread's time, in half panels. A task costs one beside its panels."""
    return ceil_div(row_runs * ceil_div(panels, size), threads) * (2 * size + 1)


@helper
def _place(op: Linear, task: int) -> tuple[int, int]:
    """Return a task's run of rows and its first panel. Tasks go by [sweep][panels][run]."""
    sweep_runs = 1 if present(op.experts) else _SWEEP_RUNS
    sweep, rest = divmod(task, sweep_runs * op.panel_tasks)
    part, row_run = divmod(rest, min(sweep_runs, op.row_runs - sweep * sweep_runs))
    return sweep * sweep_runs + row_run, part * op.task_panels


@helper
def _finish(op: Linear, sums: Floats, out: Floats, width: int) -> None:
    """Activate, scale and store a row, in passes, so that the usual cases run without a branch."""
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
