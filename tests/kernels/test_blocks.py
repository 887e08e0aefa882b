"""GGUF's types, against the `gguf` package and the formula in `gguf/tiles.py`."""

import gguf
import numpy as np
import pytest

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.dots import DOTS, usable_dots
from cpuinfer.kernels.matmul.gguf.dequantize import decoded
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.model.weights.synthetic import random_blocks
from cpuinfer.model.weights.tensors import BlockMatrix
from tests.kernels.test_dots import fma, runnable
from tests.support.products import multiply, pack, read_back
from tests.support.runners import same_bits

OUTPUTS, INPUTS = 75, 1280  # Four panels and a ragged one; more blocks than one copy holds.
ROWS = (1, 2, 3, 4, 5, 6, 7, 29)


def dequantized(kind, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])


def packed(kind, blocks, dot=None):
    matrix = BlockMatrix("the.tensor", (len(blocks), INPUTS), kind, lambda a, b: blocks[a:b])
    return pack(matrix, dot=dot)


def code_bytes(block):
    return sorted({bits.at for k in range(block.inputs) for bits in block.code(k)})


def extreme_blocks(format):
    """Some rows have one code throughout: the lowest or the highest, whichever it is."""
    blocks = random_blocks(0, (OUTPUTS, INPUTS), format).reshape(OUTPUTS, -1, format.block.bytes)
    for row, byte in enumerate([0x00, 0xFF, 0x77, 0x7F, 0x80]):
        blocks[row::16, :, code_bytes(format.block)] = byte
    return blocks


def by_formula(format, blocks, x):
    """`gguf` gives the codes, scales and offsets, from blocks in which the others are neutral."""
    block, (group,) = format.block, format.groups

    def weights(codes=None, without=None):
        own = blocks.copy()
        if codes is not None:
            own[..., code_bytes(block)] = codes
        if without:
            own[..., without.at : without.at + 2] = 0
        return dequantized(format.name, own.reshape(OUTPUTS, -1)).reshape(OUTPUTS, -1, group)

    low, high = (weights(codes, block.offset)[..., 0] for codes in (0x00, 0xFF))
    steps = {"Q8_0": -1, "MXFP4": -12, "IQ4_NL": 240, "IQ4_XS": 240}.get(
        format.name, format.largest
    )
    scales = ((high.astype(float) - low) / steps).astype(np.float32)
    codes = np.rint(weights(None, block.offset) / np.where(scales, scales, 1)[..., None])
    out = np.float32(0)
    if block.offset:
        codes, raised = codes - format.zero, fma(format.zero, scales, weights(0)[..., 0])
        codes[scales == 0] = 0
    for index, own in enumerate(np.split(x, INPUTS // group, 1)):
        unit = np.abs(own).max(1, keepdims=True) / np.float32(127)
        whole = np.rint(own.astype(np.float64) * (1 / unit))
        g, sums = (v.astype(np.float32) for v in (whole @ codes[:, index].T, whole.sum(1)[:, None]))
        offset = sums * raised[:, index] if block.offset else 0
        out = fma(fma(g, scales[:, index], offset), unit, out)
    return out


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_weights_are_those_of_the_gguf_package_in_the_files_bytes(kind):
    blocks = random_blocks(1, (80, INPUTS), BLOCK_FORMATS[kind])
    weights = packed(kind, blocks)
    assert np.array_equal(read_back(weights), dequantized(kind, blocks))
    assert np.array_equal(decoded(kind, blocks), dequantized(kind, blocks))
    assert weights.data.nbytes == blocks.nbytes


# Every type on this CPU; on the other instructions, one with offsets and one with whole bytes.
OTHERS = [dot for dot in DOTS if dot.instruction_set != "avx2" and dot.name != "vpmaddwd"]
CASES = [
    pytest.param(format, dot, id=f"{format.name}-{dot.name}-{dot.instruction_set}")
    for format in BLOCK_FORMATS.values()
    for dot in DOTS
    if dot in usable_dots(format)
    or (dot in OTHERS and dot.takes(format) and format.name in ("Q5_1", "Q8_0"))
]


@pytest.mark.parametrize(("format", "dot"), CASES)
def test_tiles_follow_the_formula_even_at_the_extremes(format, dot):
    x = np.random.default_rng(0).normal(0, 1, (max(ROWS), INPUTS)).astype(np.float32)
    x[0::4], x[2::8], x[3::8] = np.sign(x[0::4]), 1, -1
    blocks = extreme_blocks(format)
    weights = packed(format.name, blocks.reshape(OUTPUTS, -1), runnable(dot))
    expected = by_formula(format, blocks, x)
    for rows in ROWS:
        assert same_bits(multiply(x[-rows:], weights, threads=1)[:, :OUTPUTS], expected[-rows:])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [2, 6])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(value, rows):
    x = np.ones((rows, INPUTS), np.float32)
    x[1, 700] = value
    out = multiply(x, packed("Q4_0", random_blocks(2, (80, INPUTS), BLOCK_FORMATS["Q4_0"])))
    assert np.isnan(out[1]).all() and np.isfinite(np.delete(out, 1, 0)).all()


@pytest.mark.parametrize(("kind", "at"), [("Q4_0", 1), ("Q4_K", 3), ("Q6_K", 209), ("MXFP4", 0)])
def test_a_scale_that_is_not_finite_is_refused_by_name(kind, at):
    blocks = random_blocks(3, (20, INPUTS), BLOCK_FORMATS[kind])
    blocks[-1, at - BLOCK_FORMATS[kind].block.bytes] = 0xFF
    with pytest.raises(CpuinferError, match=r"the\.tensor has a NaN"):
        packed(kind, blocks)
