"""Kernels that do nothing but read memory, or nothing but FMAs: the limits of all the others."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.runtime.plan import Operation
from cpuinfer.kernels.simd.native import Bytes, Floats, as_floats
from cpuinfer.kernels.simd.vectors import fma, load, prefetch, splat, store

_STREAM = 131088  # Floats. Not a power of two, so that streams use different cache sets.
READ_BYTES = 4 * 4 * _STREAM


class Read(Operation):
    """Four prefetched streams at once, which keeps more loads in flight than one does."""

    data: Floats
    blocks: int

    def tasks(self, threads: int) -> int:
        return self.blocks

    def run(self, task: int, scratch: Bytes) -> None:
        block, seen = self.data + task * 4 * _STREAM, splat(0.0)
        for index in range(0, _STREAM, LANES):
            for stream in range(4):
                prefetch(block + (stream * _STREAM + index + 128))
            pair = load(block, index) + load(block, index + _STREAM)
            seen = seen + (
                pair + (load(block, index + 2 * _STREAM) + load(block, index + 3 * _STREAM))
            )
        store(as_floats(scratch), 0, seen)


class Chains(Operation):
    """Six independent chains of FMAs, or twelve if `wide`."""

    start: Floats  # [12][16]
    rounds: int
    wide: bool
    count: int

    def tasks(self, threads: int) -> int:
        return self.count

    def run(self, task: int, scratch: Bytes) -> None:
        start, x = self.start, splat(self.start[0])
        a, b, c = load(start, 0), load(start, 16), load(start, 32)
        d, e, f = load(start, 48), load(start, 64), load(start, 80)
        if self.wide:
            g, h, i = load(start, 96), load(start, 112), load(start, 128)
            j, k, m = load(start, 144), load(start, 160), load(start, 176)
            for _ in range(self.rounds):
                a, b, c, d = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d)
                e, f, g, h = fma(x, x, e), fma(x, x, f), fma(x, x, g), fma(x, x, h)
                i, j, k, m = fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
            a = a + g + h + i + j + k + m
        else:
            for _ in range(self.rounds):
                a, b, c = fma(x, x, a), fma(x, x, b), fma(x, x, c)
                d, e, f = fma(x, x, d), fma(x, x, e), fma(x, x, f)
        store(as_floats(scratch), 0, a + b + c + d + e + f)
