"""A causal convolution of each channel by itself. A sequence's state is its latest inputs."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.recurrent.recurrence import Slots, slot_after, span_and_part
from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row
from cpuinfer.kernels.simd.functions import times_sigmoid
from cpuinfer.kernels.simd.native import Bytes, Floats, Null, as_floats, helper, present
from cpuinfer.kernels.simd.vectors import fma, load, prefetch_stream, splat, store

TASK_CHANNELS = 256
_ROWS_AHEAD = 4


class Convolve(Operation):
    """Writes or adds after * silu(convolution(before * x)) to `out`, which may be x.

    An output is one FMA chain from its bias, oldest input first. A slot holds, for each task's
    channels, the inputs that later tokens reach back to.
    """

    slots: Slots
    x: Rows
    weights: Floats  # [vector of channels][taps][16]
    bias: Floats
    taps: int
    dilation: int
    out: Rows
    silu: bool = False
    before: Rows = Null
    after: Rows = Null
    add: bool = False

    def tasks(self, threads: int) -> int:
        return self.slots.step.span_count * ceil_div(self.x.width, TASK_CHANNELS)

    def run(self, task: int, scratch: Bytes) -> None:
        slots, ring, taps, dilation = self.slots, as_floats(scratch), self.taps, self.dilation
        span, part = span_and_part(slots, task)
        first, reach = part * TASK_CHANNELS, (taps - 1) * dilation
        count = min(TASK_CHANNELS, ceil_div(self.x.width - first, LANES) * LANES)
        state = slots.data + first * reach
        mask = 0
        while mask < reach:  # The input of token t is line (t + reach) & mask of the ring.
            mask = 2 * mask + 1

        start = slot_after(slots, span, 0)
        for line in range(reach):
            for index in range(0, count, LANES):
                kept = load(state, start + line * count + index) if start >= 0 else splat(0.0)
                store(_line(ring, line, mask), index, kept)
        for token in range(span.tokens):
            at = span.row + token
            x, out = row(self.x, at) + first, row(self.out, at) + first
            for index in range(0, count, LANES):
                prefetch_stream(x + (_ROWS_AHEAD * self.x.stride + index))
                newest = load(x, index)
                if present(self.before):
                    newest = newest * load(row(self.before, at), first + index)
                store(_line(ring, token + reach, mask), index, newest)
            for index in range(0, count, LANES):
                y, weights = load(self.bias, first + index), self.weights + (first + index) * taps
                for tap in range(taps):
                    earlier = load(_line(ring, token + tap * dilation, mask), index)
                    y = fma(load(weights, tap * LANES), earlier, y)
                if self.silu:
                    y = times_sigmoid(y, y)
                if present(self.after):
                    y = y * load(row(self.after, at), first + index)
                store(out, index, y + load(out, index) if self.add else y)
            slot = slot_after(slots, span, token + 1)
            for line in range(reach if slot >= 0 else 0):
                kept_line = _line(ring, token + 1 + line, mask)
                for index in range(0, count, LANES):
                    store(state, slot + line * count + index, load(kept_line, index))

    def scratch_bytes(self) -> int:
        return 4 * TASK_CHANNELS << ((self.taps - 1) * self.dilation).bit_length()


@helper
def _line(ring: Floats, line: int, mask: int) -> Floats:
    return ring + (line & mask) * TASK_CHANNELS
