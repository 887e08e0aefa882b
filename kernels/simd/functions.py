"""Elementary functions from exactly rounded operations, so that no CPU or libm can change them."""

import math

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.simd.native import Floats, helper
from cpuinfer.kernels.simd.vectors import (
    Vector,
    at_least,
    at_most,
    fma,
    lanes_between,
    load,
    magnitude,
    power_of_two,
    prefetch,
    select,
    store,
)

INFINITY = np.float32(math.inf)
# Adding this leaves a small number's nearest integer in the low bits of the sum.
ROUNDER = 1.5 * 2**23

_LN2 = 0.6931471805599453
_LN2_HIGH = 355 / 512  # Few bits, so that multiples of it are exact.
_HALF_PI_HIGH = 1.5707963705062866  # pi / 2 in fp32, for the same reason.
_HALF_PI_LOW = -4.3711390001862428e-08


@helper
def load_until(pointer: Floats, index: int, stop: int, filler: float) -> Vector:
    """Load a vector whose lanes from element `stop` on are `filler`. All must be readable."""
    x = load(pointer, index)
    return x if index + LANES <= stop else select(lanes_between(0, stop - index), x, filler)


@helper
def store_until(pointer: Floats, index: int, stop: int, x: Vector, spare: Floats) -> None:
    """Store only the lanes before element `stop`. `spare` is room for a vector."""
    if index + LANES <= stop:
        store(pointer, index, x)
    else:
        store(spare, 0, x)
        for lane in range(stop - index):
            pointer[index + lane] = spare[lane]


@helper
def prefetch_floats(pointer: Floats, count: int) -> None:
    for index in range(0, count, LANES):
        prefetch(pointer + index)


@helper
def exp(x: Vector) -> Vector:
    """Return e**x within 3 ulp: zero below -87, constant above 88, and NaN for NaN."""
    bounded = at_most(x, 88.0)
    shifted = fma(bounded, 1 / _LN2, ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, _LN2_HIGH - _LN2, fma(n, -_LN2_HIGH, bounded))
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return select(x < -87.0, 0.0, series * power_of_two(shifted))


@helper
def coarse_exp(x: Vector) -> Vector:
    """Return e**x within 1.1e-4 of itself, for x up to 0: constant below -30, and NaN for NaN."""
    bounded = at_least(x, -30.0)
    shifted = fma(bounded, 1 / _LN2, ROUNDER)
    r = fma(bounded, 1 / _LN2, ROUNDER - shifted)
    series = fma(fma(fma(r, 0.05500893, 0.24221097), r, 0.69328293), r, 1.0)  # 2**r
    return series * power_of_two(shifted)


@helper
def softcap(x: Vector, cap: float) -> Vector:
    """Return cap * tanh(x / cap)."""
    return (1.0 - 2.0 / (exp(x / cap * 2.0) + 1.0)) * cap


@helper
def times_sigmoid(x: Vector, argument: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - argument))


@helper
def gelu_tanh(x: Vector) -> Vector:
    # (1 + tanh(u)) / 2 is sigmoid(2u); the constant is 2 * sqrt(2 / pi).
    return times_sigmoid(x, fma(x * x, 0.044715, 1.0) * x * 1.5957691216057308)


@helper
def gelu(x: Vector) -> Vector:
    """Return GELU, with erfc from Abramowitz and Stegun 7.1.26, which is within 1.5e-7."""
    z = magnitude(x) * 0.7071067811865476
    t = 1.0 / fma(z, 0.3275911, 1.0)
    series = fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741)
    series = fma(fma(series, t, -0.284496736), t, 0.254829592) * t
    tail = series * exp(0.0 - z * z) * 0.5
    return x * select(x < 0.0, tail, 1.0 - tail)


@helper
def log(x: float) -> float:
    """Return the natural logarithm in float64, for a finite x of at least 1."""
    halvings = 0
    while x > 1.4142135623730951:
        x *= 0.5
        halvings += 1
    z = (x - 1.0) / (x + 1.0)
    series = 0.0
    for odd in range(21, 0, -2):  # atanh(z) / z
        series = series * z * z + 1.0 / odd
    return 2.0 * z * series + halvings * _LN2


@helper
def cos_sin(angle: float) -> tuple[float, float]:
    """Return the cosine and the sine in float64, for an angle from 0 to 2**29."""
    quarter = int(angle / _HALF_PI_HIGH + 0.5)
    r = angle - quarter * _HALF_PI_HIGH - quarter * _HALF_PI_LOW
    cos, sin = 1.0, 1.0
    for n in range(12, 0, -2):
        cos = 1.0 - cos * (r * r) * (1.0 / (n * (n - 1)))
        sin = 1.0 - sin * (r * r) * (1.0 / (n * (n + 1)))
    sin *= r
    if quarter & 1:
        cos, sin = -sin, cos
    return (-cos, -sin) if quarter & 2 else (cos, sin)
