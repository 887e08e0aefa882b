"""Every instruction's tiles against plain arithmetic: on this CPU if it has them, else modelled."""

import ml_dtypes
import numpy as np
import pytest

from cpuinfer.kernels.matmul.dots import DOTS
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.integer_dots import WideningBytes
from cpuinfer.kernels.matmul.rotation import signs
from cpuinfer.model.weights.tensors import Codes, QuantizedMatrix
from tests.support.instructions import modelled
from tests.support.products import multiply, pack, read_back
from tests.support.runners import same_bits

ROWS = (*range(1, 14), 16, 17, 35)  # Every tile's height.
OUTPUTS = 80  # A tile of four panels, and one panel more.


def instructions(*formats):
    cases = [(name, dot) for name in formats for dot in DOTS if dot.takes(FORMATS[name])]
    # Only where sums start narrow do longer groups of 4-bit codes need other code than int4's.
    cases = [c for c in cases if c[0] != "given-int4-a8" or isinstance(c[1], WideningBytes)]
    ids = [f"{name}-{dot.name}-{dot.instruction_set}" for name, dot in cases]
    return pytest.mark.parametrize(("name", "dot"), cases, ids=ids)


def runnable(dot):
    return dot if dot.usable() or dot.name in ("fma", "smlal") else modelled(dot)


def fma(a, b, c):
    """Long doubles hold these sums exactly."""
    return (np.longdouble(a) * np.longdouble(b) + np.longdouble(c)).astype(np.float32)


def rotated(x, group):
    x = x.reshape(len(x), -1, group) * signs(group)
    block = group & -group
    for distance in 2 ** np.arange(block.bit_length() - 1):
        a, b = np.moveaxis(x.reshape(-1, 2, distance), 1, 0)
        x = np.stack([a + b, a - b], 1).reshape(x.shape)
    blocks = np.moveaxis(x.reshape(-1, group // block, block), 1, 0)
    if len(blocks) > 1:
        blocks = fma(sum(blocks), np.float32(-2) / np.float32(len(blocks)), blocks)
    return np.moveaxis(blocks, 0, 1).reshape(len(x), -1)


def integer_product(x, weights):
    """The documented formula, on the codes and scales that lie in memory."""
    format, group = weights.method.format, weights.group
    stored = weights.data.reshape(weights.panels, weights.depth, -1)
    words = (
        stored[..., : -format.scales_bytes].view(np.uint32).reshape(*stored.shape[:2], -1, 16, 1)
    )
    codes = words >> np.arange(0, 32, format.code.bits) & format.largest
    codes = codes.transpose(1, 2, 4, 0, 3).reshape(weights.depth, group, -1)
    ends = stored[..., -format.scales_bytes :].view(f"f{format.scale.bits // 8}").astype("f4")
    scales, offsets = ends.reshape(weights.panels, -1, 2, 16).transpose(2, 1, 0, 3)
    x, out = rotated(x, group) if format.rotated else x, np.float32(0)
    for index, own in enumerate(np.split(x, weights.depth, 1)):
        unit = np.abs(own).max(1, keepdims=True).clip(1e-30) / np.float32(format.precision.peak)
        whole = np.rint(own.astype(np.float64) * (1 / unit)).astype(np.int64)
        offset = whole.sum(1, keepdims=True).astype(np.float32) * offsets[index].ravel()
        g = (whole @ codes[index]).astype(np.float32)
        out = fma(fma(g, scales[index].ravel(), offset), unit, out)
    return out


def extreme_inputs(format, group):
    """Some rows round to nothing but the largest integers, of either sign or of both."""
    rng = np.random.default_rng(0)
    x = rng.normal(0, 1, (max(ROWS), 2 * group))
    x[1::4], x[2::8], x[6::8] = np.sign(x[1::4]), 1, -1
    if format.rotated:
        x = x @ rotated(np.eye(2 * group, dtype=np.float32), group).T
    return x.astype(np.float32)


def fill_with_extreme_codes(weights):
    format = weights.method.format
    codes = weights.data.reshape(weights.panels, weights.depth, -1)[..., : -format.scales_bytes]
    codes.view(np.uint32)[..., ::5] = 0
    codes.view(np.uint32)[..., ::4] = 0xFFFFFFFF


@instructions("int8", "int4", "w8a8", "given-int4-a8")
def test_integer_tiles_follow_the_formula_even_at_the_extremes(name, dot):
    format, rng = FORMATS[name], np.random.default_rng(1)
    group = max(format.groups)
    matrix = rng.normal(0, 0.05, (OUTPUTS, 2 * group)).astype(np.float32)
    if name not in ("int8", "int4", "w8a8"):
        parts = (rng.integers(0, 16, matrix.shape, np.uint8), matrix[:, :2], matrix[:, 2:4])
        name, matrix = (
            "w8a8",
            QuantizedMatrix("q", matrix.shape, "int4", group, lambda *_: Codes(*parts)),
        )
    weights, x = pack(matrix, name, runnable(dot)), extreme_inputs(format, group)
    assert (weights.method.format, weights.group) == (format, group)
    fill_with_extreme_codes(weights)
    expected = integer_product(x, weights)
    for rows in ROWS:
        assert same_bits(multiply(x[-rows:], weights, threads=1), expected[-rows:]), rows


def flushed_bf16(values):
    rounded = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    return np.where(np.abs(values) < 2.0**-50, 0, rounded)


@instructions("w16a16")
def test_bf16_tiles_are_one_chain_over_rounded_values_even_at_the_extremes(name, dot):
    rng = np.random.default_rng(2)
    w, x = (rng.normal(0, 1, (rows, 75)).astype(np.float32) for rows in (OUTPUTS, max(ROWS)))
    for values in (w, x):  # Unless they are flushed, products of these are subnormal.
        for first, size in enumerate([2.0**-49, 2.0**-66, 2.0**-130, 2.0**55]):
            values[first::7] *= np.float32(size)
    weights, chain = pack(w, name, runnable(dot)), np.zeros((len(x), len(w)), np.float32)
    for own_x, own_w in zip(flushed_bf16(x).T, flushed_bf16(w).T, strict=True):
        chain += np.outer(own_x, own_w)  # The product is exact, so this is the FMA.
    for rows in ROWS:
        assert same_bits(multiply(x[-rows:], weights), chain[-rows:]), rows
    assert np.array_equal(read_back(weights), flushed_bf16(w))
