"""GGUF's types, against the `gguf` package and the formula in `gguf/tiles.py`."""

import gguf.quants
import numpy as np
import pytest

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.dots import DOTS, usable_dots
from cpuinfer.kernels.matmul.gguf.codebooks import entries
from cpuinfer.kernels.matmul.gguf.dequantize import dequantize_rows
from cpuinfer.kernels.matmul.gguf.fields import Codebook
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.model.weights.synthetic import random_blocks
from cpuinfer.model.weights.tensors import BlockMatrix, with_row_scales
from tests.kernels.test_dots import fma, runnable
from tests.support.blocks import dequantized
from tests.support.products import multiply, pack, read_back
from tests.support.runners import same_bits

OUTPUTS, INPUTS = 75, 1280  # Four panels and a ragged one; more blocks than one copy holds.
ROWS = (1, 2, 3, 4, 5, 6, 7, 12, 13, 29, 49)


def packed(kind, blocks, dot=None):
    matrix = BlockMatrix("the.tensor", (len(blocks), INPUTS), kind, lambda a, b: blocks[a:b])
    return pack(matrix, dot=dot)


def code_bytes(block):
    if isinstance(block.code, Codebook):
        count = block.inputs // entries(block.code.name).shape[1]
        fields = [*map(block.code.entry, range(count)), *map(block.code.signs, range(32))]
    else:
        fields = map(block.code, range(block.inputs))
    return sorted({bits.at for field in fields for bits in field})


def extreme_blocks(format):
    """Some rows have one code throughout: the lowest or the highest, whichever it is."""
    rows = random_blocks(0, (OUTPUTS, INPUTS), format)
    blocks, _ = format.split(rows)
    for row, byte in enumerate([0x00, 0xFF, 0x77, 0x7F, 0x80]):
        blocks[row::16, :, code_bytes(format.block)] = byte
    assert np.shares_memory(rows, blocks)
    return rows


def by_formula(format, rows, x):
    if format.block.row_scale:
        unscaled = with_row_scales(rows[:, :-4], 1)
        return by_groups(format, unscaled, x) * rows[:, -4:].copy().view(np.float32).T
    return by_groups(format, rows, x)


def by_groups(format, rows, x):
    """Without offsets, `g * scale` is the exact sum of weights times units, rounded once."""
    (group,) = format.groups
    weights = dequantized(format.name, rows).reshape(OUTPUTS, -1, group)
    if format.block.offset:
        codes, scales, raised = taken_apart(format, rows)
    out = np.float32(0)
    for index, part in enumerate(np.split(x, INPUTS // group, 1)):
        unit = np.abs(part).max(1, keepdims=True) / np.float32(127)
        whole = np.rint(part.astype(np.float64) * (1 / unit))
        if format.block.offset:
            g, sum_x = np.float32(whole @ codes[:, index].T), np.float32(whole.sum(1)[:, None])
            units = fma(g, scales[:, index], sum_x * raised[:, index])
        else:
            units = np.float32(whole @ weights[:, index].T)
        out = fma(units, unit, out)
    return out


def taken_apart(format, rows):
    """`gguf` gives the codes, scales and offsets, from blocks in which the others are neutral."""
    block, (group,) = format.block, format.groups

    def weights(codes=None, without=None):
        blocks = rows.reshape(OUTPUTS, -1, block.bytes).copy()
        if codes is not None:
            blocks[..., code_bytes(block)] = codes
        if without:
            blocks[..., without.at : without.at + 2] = 0
        return dequantized(format.name, blocks.reshape(OUTPUTS, -1)).reshape(OUTPUTS, -1, group)

    low, high = (weights(codes, block.offset)[..., 0] for codes in (0x00, 0xFF))
    scales = ((high.astype(float) - low) / format.largest).astype(np.float32)
    codes = np.rint(weights(None, block.offset) / np.where(scales, scales, 1)[..., None])
    codes = np.where(scales[..., None], codes - format.zero, 0)
    return codes, scales, fma(format.zero, scales, weights(0)[..., 0])


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_weights_are_those_of_the_gguf_package_in_the_files_bytes(kind):
    blocks = random_blocks(1, (80, INPUTS), BLOCK_FORMATS[kind])
    weights = packed(kind, blocks)
    assert np.array_equal(read_back(weights), dequantized(kind, blocks))
    assert np.array_equal(dequantize_rows(kind, blocks), dequantized(kind, blocks))
    assert weights.data.nbytes == blocks.nbytes


@pytest.mark.parametrize("kind", ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"])
def test_every_entry_of_a_codebook_is_the_gguf_packages(kind):
    reference = getattr(gguf.quants, kind)
    reference.init_grid()
    digits = entries(BLOCK_FORMATS[kind].block.code.name)
    assert np.array_equal(np.take(reference.grid_map, digits), reference.grid[0, 0])


# Every type on this CPU; on the other instructions, one each with offsets, whole bytes, a codebook.
OTHERS = [dot for dot in DOTS if dot.instruction_set != "avx2" and dot.name != "vpmaddwd"]
CASES = [
    pytest.param(format, dot, id=f"{format.name}-{dot.name}-{dot.instruction_set}")
    for format in BLOCK_FORMATS.values()
    for dot in DOTS
    if dot in usable_dots(format)
    or (dot in OTHERS and dot.takes(format) and format.name in ("Q5_1", "Q8_0", "IQ2_XS"))
]


@pytest.mark.parametrize(("format", "dot"), CASES)
def test_tiles_follow_the_formula_even_at_the_extremes(format, dot):
    x = np.random.default_rng(0).normal(0, 1, (max(ROWS), INPUTS)).astype(np.float32)
    x[0::4], x[2::8], x[3::8] = np.sign(x[0::4]), 1, -1
    blocks = extreme_blocks(format)
    weights = packed(format.name, blocks, runnable(dot))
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


@pytest.mark.parametrize(
    ("kind", "at"),
    [("Q4_0", [1]), ("Q4_K", [3]), ("Q6_K", [209]), ("MXFP4", [0]), ("IQ2_S", [1]),
     ("IQ1_M", [53, 55]), ("NVFP4", [-1]), ("NVFP4", [34, 35])],
)  # fmt: skip
def test_a_scale_that_is_not_finite_is_refused_by_name(kind, at):
    blocks = random_blocks(3, (20, INPUTS), BLOCK_FORMATS[kind])
    blocks[-1, np.subtract(at, BLOCK_FORMATS[kind].block.bytes)] = 0xFF
    with pytest.raises(CpuinferError, match=r"the\.tensor has a NaN"):
        packed(kind, blocks)
