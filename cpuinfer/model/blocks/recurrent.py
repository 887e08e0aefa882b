"""What blocks with a recurrent state are made of."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.ops.gates import NormParts
from cpuinfer.kernels.ops.recurrent.convolution import TASK_CHANNELS, Convolve
from cpuinfer.kernels.ops.recurrent.recurrence import STRIP, Decay, Recur, Slots
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.builder import Builder
from cpuinfer.model.cost import Load, Work
from cpuinfer.model.run.portable import Layout, Run
from cpuinfer.model.weights.projection import whole_vectors
from cpuinfer.model.weights.tensors import ArraySpec, Table


class _Cost(NamedTuple):
    name: str
    state: int  # Floats, which a step reads and writes.
    token_flops: int

    def work(self, load: Load) -> Work:
        sequences = load.sequences
        return Work(sequences * 8 * self.state, sequences * load.tokens * self.token_flops)


def columns_of(x: Rows, columns: range) -> Rows:
    """Return a view of some columns of x."""
    return Rows(data=x.data[:, columns.start :], width=len(columns), stride=x.stride, count=x.count)


def products(b: Builder, x: Rows, *roles: str) -> list[Rows]:
    """Compute this rank's outputs of each matrix, side by side in one buffer."""
    x = b.side_by_side(x, *roles)
    widths = [len(b.columns(role)) for role in roles]
    starts = accumulate(map(padded, widths), initial=0)
    return [columns_of(x, range(at, at + width)) for width, at in zip(widths, starts, strict=False)]


def claim_slots(b: Builder, floats: int, layout: Layout | None = None) -> Slots:
    """Claim this rank's floats in every slot. Without a `layout`, every rank has the same."""
    layout = layout or Layout.of_units(4 * floats, range(1), 1)
    group = b.states.claim_slots(4 * floats, layout, lambda data: slots.set(data=data))
    slots = Slots(step=b.step, group=group, data=None, size=floats)
    return slots


def convolve(
    b: Builder, role: str, x: Rows, roles: Sequence[str], dilation: int = 1, *,
    out: Rows = Null, silu: bool = False, before: Rows = Null, after: Rows = Null,
    add: bool = False,
) -> None:  # fmt: skip
    """Convolve the `products` of `roles`, of which x is the first, by default in place.

    `Convolve` describes the keyword arguments.
    """
    weight, bias = b.array(role)[:, 0], b.bias(role)
    table = np.column_stack([np.zeros(len(weight), np.float32) if bias is None else bias, weight])
    parts, held, start = [], [], 0
    for name in roles:
        channels = table[start:][b.columns(name)]
        parts.append(np.pad(channels, ((0, -len(channels) % LANES), (0, 0))))
        held.append(range(start + b.columns(name).start, start + b.columns(name).stop))
        start += b.matrix(name).outputs
    table = np.concatenate(parts)
    taps = weight.shape[1]
    x = columns_of(x, range(len(table)))
    state = (taps - 1) * dilation * len(table)
    slots = claim_slots(b, state, _convolution_layout(held, start, (taps - 1) * dilation))
    b.add(
        Convolve(
            slots=slots, x=x, bias=table[:, 0].copy(), taps=taps, dilation=dilation,
            weights=table[:, 1:].reshape(-1, LANES, taps).transpose(0, 2, 1).copy(),
            out=out or x, silu=silu, before=before, after=after, add=add,
        ),
        _Cost("Convolve", state, 2 * taps * x.width),
    )  # fmt: skip


def _convolution_layout(held: Sequence[range], channels: int, lines: int) -> Layout:
    """Map `Convolve`'s slot, in which this rank's parts are padded, to [line][channel]."""
    width = sum(padded(len(part)) for part in held)
    runs, at = [], 0
    for part in held:
        for first in range(at - at % TASK_CHANNELS, at + len(part), TASK_CHANNELS):
            count = min(TASK_CHANNELS, width - first)
            start, stop = max(first, at), min(first + count, at + len(part))
            for line in range(lines):
                local = first * lines + line * count + start - first
                portable = line * channels + part.start + start - at
                runs.append(Run(4 * local, 4 * portable, 4 * (stop - start)))
        at += padded(len(part))
    return Layout(4 * lines * channels, runs)


def norm_parts(
    b: Builder, x: Rows, size: int, weight: np.ndarray, eps: float = 0, out: Rows = Null
) -> Rows:
    """Apply RMSNorm to each `size` columns, by default in place. `weight` repeats over a row."""
    weight = np.resize(weight.astype(np.float32), x.width + LANES)
    out = out or x
    b.add(NormParts(x=x, size=size, weight=weight, eps=eps or b.spec.norm_eps, out=out))
    return out


def decay_tensors(heads: int) -> Table:
    return dict.fromkeys(("dt_bias", "log_rate"), ArraySpec((heads,)))


def decay(b: Builder, dt: Rows, beta: Rows = Null) -> Rows:
    """Compute each head's decay from the outputs of the role `dt`, which become step sizes."""
    bias, rates = (whole_vectors(b.array(r)[b.columns("dt")]) for r in ("dt_bias", "log_rate"))
    out = b.rows("decays", dt.width)
    b.add(Decay(dt=dt, bias=bias, rates=rates, out=out, beta=beta))
    return out


def recur(
    b: Builder, decays: Rows, key_size: int, value_size: int, *,
    queries: Rows, keys: Rows, values: Rows, strengths: Rows, per_key: int, out: Rows,
    delta: bool = False, skips: np.ndarray | None = None,
) -> None:  # fmt: skip
    """Run the recurrence for the heads of the role `dt`. `Recur` describes the arguments."""
    head_state = key_size * -(-value_size // STRIP) * STRIP
    state = decays.width * head_state
    layout = Layout.of_units(4 * head_state, b.columns("dt"), b.matrix("dt").outputs)
    operation = Recur(
        slots=claim_slots(b, state, layout), decays=decays, key_size=key_size,
        value_size=value_size, first_head=b.columns("dt").start, queries=queries, keys=keys,
        values=values, strengths=strengths, per_key=per_key, out=out, delta=delta, skips=skips,
    )  # fmt: skip
    b.add(operation, _Cost("Recur", state, (7 if delta else 5) * state))
