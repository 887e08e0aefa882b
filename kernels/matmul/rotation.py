"""An orthogonal map on a group of inputs. It spreads outliers, so long groups round accurately.

Weights and activations both go through it, which leaves their product as it was. A group is an odd
number of spans of a power of two. Inputs are multiplied by `signs`; each span gets the
Walsh-Hadamard transform, neighbours first; then n > 1 spans are reflected:
`fma(their sum, -2 / n, span)`.
"""

import hashlib
from functools import cache, reduce

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.simd.emit import pick
from cpuinfer.kernels.simd.native import Floats, helper
from cpuinfer.kernels.simd.vectors import (
    FLOATS16,
    Builder,
    Value,
    constant,
    fma,
    load,
    splat,
    store,
)


@cache
def signs(group: int) -> np.ndarray:
    """Return fixed, irregular signs over the span's root. Without, a constant becomes a spike."""
    odd = np.frombuffer(hashlib.shake_128(b"w8a8").digest(group), np.uint8) & 1
    return (np.where(odd, -1, 1) / np.sqrt(group & -group)).astype(np.float32)


def rotated(builder: Builder, xs: list[Value]) -> list[Value]:
    """Rotate one row's group of activations, whose inputs lie along the lanes of these vectors."""
    return _mixed(builder, _signed(builder, xs))


def unrotated(builder: Builder, xs: list[Value]) -> list[Value]:
    return _signed(builder, _mixed(builder, xs))


def _signed(builder: Builder, xs: list[Value]) -> list[Value]:
    sign_vectors = signs(len(xs) * LANES).reshape(-1, LANES).tolist()
    return [builder.fmul(x, FLOATS16(lanes)) for x, lanes in zip(xs, sign_vectors, strict=True)]


def _mixed(builder: Builder, xs: list[Value]) -> list[Value]:
    for distance in (1, 2, 4, 8):
        sides = FLOATS16([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        partners = [lane ^ distance for lane in range(LANES)]
        xs = [fma(builder, x, sides, pick(builder, x, partners)) for x in xs]
    span = len(xs) & -len(xs)
    for distance in (1 << shift for shift in range(span.bit_length() - 1)):
        xs = [
            (builder.fsub if index & distance else builder.fadd)(xs[index ^ distance], x)
            for index, x in enumerate(xs)
        ]
    if span == len(xs):
        return xs
    share = constant(FLOATS16, float(np.float32(-2 * span) / np.float32(len(xs))))
    wholes = [reduce(builder.fadd, xs[index::span], FLOATS16(None)) for index in range(span)]
    return [fma(builder, wholes[index % span], share, x) for index, x in enumerate(xs)]


@helper
def mix(vectors: Floats, count: int) -> None:
    """Rotate a group of 16 rows of weights that have their signs. Each input is a vector."""
    size, distance = count * LANES, LANES
    span = size & -size
    while distance < span:
        for pair in range(0, size // 2, LANES):
            index = pair + (pair & -distance)
            a, b = load(vectors, index), load(vectors, index + distance)
            store(vectors, index, a + b)
            store(vectors, index + distance, a - b)
        distance *= 2
    share = splat(-2.0 * span) / size
    for start in range(0, span if span < size else 0, LANES):
        whole, index = splat(0.0), start
        while index < size:
            whole, index = whole + load(vectors, index), index + span
        while index > start:
            index -= span
            store(vectors, index, fma(whole, share, load(vectors, index)))
