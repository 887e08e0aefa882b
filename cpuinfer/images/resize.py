"""Resizes images as Pillow does, but with weights that no libm or CPU can change."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.ops.resample import WEIGHT_BITS, resample
from cpuinfer.kernels.runtime.pool import python_callable

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # As Pillow and preprocessor_config.json number them.

_resample = cache(lambda: python_callable(resample))


class Size(NamedTuple):
    height: int
    width: int


def resize(pixels: np.ndarray, size: Size, method: int) -> np.ndarray:
    """Resize bytes [row][column][channel]: across, rounded to bytes, and then down."""
    return _resize_axis(_resize_axis(pixels, 1, size.width, method), 0, size.height, method)


def _resize_axis(pixels: np.ndarray, axis: int, new_size: int, method: int) -> np.ndarray:
    shape = pixels.shape
    if shape[axis] == new_size:
        return pixels
    pixels = np.ascontiguousarray(pixels)
    starts, counts, weights = _weights(shape[axis], new_size, method)
    out = np.empty((*shape[:axis], new_size, *shape[axis + 1 :]), np.uint8)
    _resample()(
        pixels.ctypes.data, out.ctypes.data,
        math.prod(shape[:axis]), shape[axis], new_size, math.prod(shape[axis + 1 :]),
        starts.ctypes.data, counts.ctypes.data, weights.ctypes.data, weights.shape[1],
    )  # fmt: skip
    return out


def _weights(size: int, new_size: int, method: int) -> tuple[np.ndarray, ...]:
    """Return each new pixel's first source, its number of sources, and their integer weights."""
    radius, kernel = _FILTERS[method]
    scale = size / new_size
    stretch = max(scale, 1.0)
    centres = (np.arange(new_size) + 0.5) * scale
    starts = np.maximum((centres - radius * stretch + 0.5).astype(np.int32), 0)
    counts = np.minimum((centres + radius * stretch + 0.5).astype(np.int32), size) - starts
    taps = np.arange(counts.max())
    distances = np.abs((starts[:, None] + taps - centres[:, None] + 0.5) * (1 / stretch))
    weights = np.where((taps < counts[:, None]) & (distances < radius), kernel(distances), 0)
    weights /= np.cumsum(weights, axis=1)[:, -1:]  # A running sum has one order.
    return starts, counts, (weights * 2**WEIGHT_BITS + np.copysign(0.5, weights)).astype(np.int32)


def _bicubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


def _sinc(x: np.ndarray) -> np.ndarray:
    """Return sin(pi x) / (pi x), from the sine's series around the nearest integer."""
    nearest = np.rint(x)
    angle = (x - nearest) * math.pi
    series = np.ones_like(x)
    for n in range(24, 0, -2):
        series = 1 - series * (angle * angle) / (n * (n + 1))
    sine = np.where(nearest % 2, -angle, angle) * series
    return np.divide(sine, x * math.pi, out=np.ones_like(x), where=x != 0)


_FILTERS: dict[int, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    LANCZOS: (3, lambda x: _sinc(x) * _sinc(x / 3)),
    BILINEAR: (1, lambda x: 1 - x),
    BICUBIC: (2, _bicubic),
}
