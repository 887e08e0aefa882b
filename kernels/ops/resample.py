"""One pass of resizing an image, in integers."""

from cpuinfer.kernels.simd.native import Bytes, Ints

WEIGHT_BITS = 22


def resample(
    source: Bytes,
    out: Bytes,
    outer: int,
    size: int,
    new_size: int,
    inner: int,
    starts: Ints,
    counts: Ints,
    weights: Ints,
    taps: int,
) -> None:
    """Resize the middle axis of [outer][size][inner] bytes. `weights` are [new_size][taps]."""
    for line in range(outer):
        for place in range(new_size):
            first = source + (line * size + starts[place]) * inner
            target, factors = out + (line * new_size + place) * inner, weights + place * taps
            count = counts[place]
            for index in range(inner):
                level = 1 << WEIGHT_BITS - 1
                for tap in range(count):
                    level += factors[tap] * first[tap * inner + index]
                target[index] = min(max(level >> WEIGHT_BITS, 0), 255)
