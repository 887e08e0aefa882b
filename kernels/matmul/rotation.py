"""An orthogonal map on a group of inputs. It spreads outliers, so long groups round accurately.

Weights and activations both go through it, which leaves their product as it was. A group is 1, 3 or
5 blocks of a power of two. Inputs are multiplied by `signs`; each block gets the Walsh-Hadamard
transform, neighbours first; then n > 1 blocks are reflected: `fma(their sum, -2 / n, block)`.
"""

import hashlib
from functools import cache

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.simd.emit import pick
from cpuinfer.kernels.simd.native import Floats, helper, primitive
from cpuinfer.kernels.simd.vectors import FLOATS16, VECTOR, Builder, Value, fma, load, splat, store


@cache
def signs(group: int) -> np.ndarray:
    """Fixed and irregular, or a constant would become one spike; divided by the block's root."""
    odd = np.frombuffer(hashlib.shake_128(b"w8a8").digest(group), np.uint8) & 1
    return (np.where(odd, -1, 1) / np.sqrt(group & -group)).astype(np.float32)


@primitive(VECTOR, VECTOR)
def mix_lanes(builder: Builder, x: Value) -> Value:
    """The transform's first four rounds, where lanes are inputs."""
    for distance in (1, 2, 4, 8):
        own = FLOATS16([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = fma(builder, x, own, pick(builder, x, [lane ^ distance for lane in range(LANES)]))
    return x


@helper
def mix(vectors: Floats, count: int) -> None:
    """The rounds between so many whole vectors, and the reflection."""
    size, distance = count * LANES, LANES
    block = size & -size
    while distance < block:
        for pair in range(0, size // 2, LANES):
            index = pair + (pair & -distance)
            a, b = load(vectors, index), load(vectors, index + distance)
            store(vectors, index, a + b)
            store(vectors, index + distance, a - b)
        distance *= 2
    share = splat(-2.0 * block) / size
    for start in range(0, block if block < size else 0, LANES):
        whole, index = splat(0.0), start
        while index < size:
            whole, index = whole + load(vectors, index), index + block
        while index > start:
            index -= block
            store(vectors, index, fma(whole, share, load(vectors, index)))
