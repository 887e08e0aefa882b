"""The recurrence of Gated DeltaNet and Mamba-2, a token at a time for prompts and answers alike.

A head's state S is `[key dimension][value dimension]`. Its columns never meet, so it is kept in
strips of 32, and a task takes one strip through all of a sequence's tokens while it stays in L1.
"""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.step import SpanRows, Step, table
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import (
    exp,
    load_until,
    prefetch_floats,
    store_until,
    times_sigmoid,
)
from cpuinfer.kernels.simd.native import Bytes, Floats, Null, Struct, as_floats, helper, present
from cpuinfer.kernels.simd.vectors import (
    Vector,
    at_least,
    fma,
    load,
    magnitude,
    prefetch,
    select,
    splat,
    store,
)

STRIP = 2 * LANES
_FORGOTTEN = -40.0  # A smaller logarithm of a decay is as good as zero, and would make denormals.


class Slots(Struct):
    """One operation's share of the state of sequences."""

    step: Step
    group: int
    data: Floats  # [slots][size]
    size: int


@helper
def slot_after(slots: Slots, span: SpanRows, tokens: int) -> int:
    """Return where in `data` the state after so many of a span's tokens lies, or a negative."""
    return table(span, slots.group)[tokens] * slots.size


@helper
def span_and_part(slots: Slots, task: int) -> tuple[SpanRows, int]:
    """Find a task's span. Spans alternate, so any stretch of tasks shares the long ones."""
    step = slots.step
    return step.spans + task % step.span_count, task // step.span_count


class Decay(Operation):
    """Sets dt = softplus(dt + bias), out = exp(-exp(rate) * dt) and beta = sigmoid(beta)."""

    dt: Rows
    bias: Floats
    rates: Floats
    out: Rows
    beta: Rows = Null

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.out, task):
            for head in range(0, self.out.width, LANES):
                dt = _softplus(load(row(self.dt, index), head) + load(self.bias, head))
                store(row(self.dt, index), head, dt)
                power = 0.0 - exp(load(self.rates, head)) * dt
                store(row(self.out, index), head, select(power < _FORGOTTEN, 0.0, exp(power)))
                if present(self.beta):
                    beta = row(self.beta, index)
                    store(beta, head, times_sigmoid(splat(1.0), load(beta, head)))


@helper
def _softplus(x: Vector) -> Vector:
    """Return max(x, 0) + log(1 + e), for e = exp(-|x|). The log is 2 atanh(e / (2 + e))."""
    e = exp(0.0 - magnitude(x))
    z, series = e / (e + 2.0), splat(0.0)
    for odd in range(15, 0, -2):
        series = fma(series, z * z, 2.0 / odd)
    return fma(series, z, at_least(x, 0.0))


class Recur(Operation):
    """Advances the state. For each token and head, in this order:

        u = strength * v, or by the delta rule, u = strength * fma(-decay, S' k, v)
        S = fma(k, u, decay * S)
        out = S' q, or with a skip, out = fma(skip, v, S' q)

    S' k and S' q are FMA chains from zero over ascending key dimensions.
    """

    slots: Slots
    queries: Rows
    keys: Rows
    values: Rows
    decays: Rows  # One for each of this rank's heads, as are the strengths and skips.
    strengths: Rows
    key_size: int
    value_size: int
    per_key: int  # Heads that share a key and a query.
    first_head: int  # Of this rank's, among the model's.
    out: Rows
    delta: bool = False
    skips: Floats = None

    def tasks(self, threads: int) -> int:
        return self.slots.step.span_count * self.decays.width * ceil_div(self.value_size, STRIP)

    def run(self, task: int, scratch: Bytes) -> None:
        slots, size, strips = self.slots, self.key_size, ceil_div(self.value_size, STRIP)
        span, strip = span_and_part(slots, task)
        head, first = strip // strips, strip % strips * STRIP
        column, width = head * self.value_size + first, self.value_size - first
        key_column = (head + self.first_head % self.per_key) // self.per_key * size
        stored, work = slots.data + strip * size * STRIP, as_floats(scratch)
        spare = work + size * STRIP

        start = slot_after(slots, span, 0)
        state = stored + start if start >= 0 else work
        for index in range(size * STRIP if start < 0 else 0):
            work[index] = 0
        # The first and the last pass each fetch half of the next task's strip.
        next_span, next_strip = span_and_part(slots, task + 1)
        next_start = slots.data + (slot_after(slots, next_span, 0) + next_strip * size * STRIP)
        m0 = m1 = splat(0.0)
        if self.delta:
            m0, m1 = _recall(state, next_start, size, row(self.keys, span.row) + key_column)

        for token in range(span.tokens):
            index, last = span.row + token, token + 1 == span.tokens
            q, k = row(self.queries, index) + key_column, row(self.keys, index) + key_column
            v, out = row(self.values, index) + column, row(self.out, index) + column
            if not last:
                prefetch_floats(q + self.queries.stride, size)
                prefetch_floats(k + 2 * self.keys.stride, size)
                prefetch_floats(v + self.values.stride, STRIP)
                prefetch_floats(
                    out + self.out.stride, STRIP
                )  # A store that misses holds up the state's.
                prefetch(row(self.strengths, index + 1) + head)
            decay, strength = row(self.decays, index)[head], row(self.strengths, index)[head]
            v0 = load_until(v, 0, width, 0.0)
            v1 = load_until(v, LANES, width, 0.0) if width > LANES else splat(0.0)
            slot = slot_after(slots, span, token + 1)
            target = stored + slot if slot >= 0 else work
            ahead = next_start + size * LANES if last else target
            if self.delta:
                u0, u1 = fma(-decay, m0, v0) * strength, fma(-decay, m1, v1) * strength
                next_k = k if last else k + self.keys.stride
                y0, y1, m0, m1 = _sweep(state, target, ahead, size, decay, k, u0, u1, q, next_k)
            else:
                u0, u1 = v0 * strength, v1 * strength
                y0, y1, _, _ = _sweep(state, target, ahead, size, decay, k, u0, u1, q, k)
            state = target
            if present(self.skips):
                y0, y1 = fma(self.skips[head], v0, y0), fma(self.skips[head], v1, y1)
            store_until(out, 0, width, y0, spare)
            store_until(out, LANES, width, y1, spare)

    def scratch_bytes(self) -> int:
        return 4 * (self.key_size * STRIP + LANES)


@helper
def _recall(state: Floats, ahead: Floats, size: int, k: Floats) -> tuple[Vector, Vector]:
    """Return S' k."""
    m0 = m1 = splat(0.0)
    for line in range(size):
        prefetch(ahead + line * LANES)
        m0 = fma(load(state, line * STRIP), k[line], m0)
        m1 = fma(load(state, line * STRIP + LANES), k[line], m1)
    return m0, m1


@helper
def _sweep(
    state: Floats, target: Floats, ahead: Floats, size: int,
    decay: float, k: Floats, u0: Vector, u1: Vector, q: Floats, next_k: Floats,
) -> tuple[Vector, Vector, Vector, Vector]:  # fmt: skip
    """Write the new S, and return S' q and S' next_k."""
    y0 = y1 = m0 = m1 = splat(0.0)
    for line in range(size):
        place, key, query, next_key = line * STRIP, k[line], q[line], next_k[line]
        prefetch(ahead + line * LANES)
        s0 = fma(key, u0, load(state, place) * decay)
        store(target, place, s0)
        y0, m0 = fma(s0, query, y0), fma(s0, next_key, m0)
        s1 = fma(key, u1, load(state, place + LANES) * decay)
        store(target, place + LANES, s1)
        y1, m1 = fma(s1, query, y1), fma(s1, next_key, m1)
    return y0, y1, m0, m1
