"""Dequantises GGUF's blocks as they lie in a file, a weight at a time, for rows not packed.

Each term of a weight is a `_Number`: some bit fields of the block, which index a table.
"""

from collections.abc import Sequence
from functools import cache

import ml_dtypes
import numpy as np

from cpuinfer.kernels.matmul.gguf.codebooks import entries
from cpuinfer.kernels.matmul.gguf.fields import (
    OCTET,
    AnyScale,
    Bits,
    Codebook,
    Fp8Scale,
    PowerScale,
)
from cpuinfer.kernels.matmul.gguf.formats import BlockFormat
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.kernels.runtime.pool import python_callable
from cpuinfer.kernels.simd.native import Bytes, Floats, Null, Struct, helper, present

_BYTES = np.arange(256, dtype=np.uint8)
with np.errstate(invalid="ignore"):  # Arm reports the signalling NaNs.
    _HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class _Piece(Struct):
    at: int
    shift: int
    mask: int
    to: int


class _Number(Struct):
    pieces: _Piece
    count: int
    values: Floats


class Dequantizer(Struct):
    inputs: int  # Of a block.
    bytes: int
    group: int
    codes: _Number  # By input: the code's value; with a codebook, its digit.
    signs: _Number  # With a codebook, by input: 0 or 8, which is added to the digit.
    values: Floats  # With a codebook: what those sums stand for.
    scales: _Number  # By group: the scale's two factors, then the offset's.
    tensor_scale: float


@cache
def make_dequantizer(kind: str, tensor_scale: float = 1.0) -> Dequantizer:
    format = BLOCK_FORMATS[kind]
    block = format.block
    codes = [_code(format, k) for k in range(block.inputs)]
    signs = []
    if isinstance(block.code, Codebook):
        signs = [_sign(block.code, k) for k in range(block.inputs)]
    scales = [
        factor
        for group in range(format.block_groups)
        for term in (block.scale, block.offset)
        for factor in _factors(term, group)
    ]
    layout = Dequantizer(
        inputs=block.inputs,
        bytes=block.bytes,
        group=format.groups[0],
        codes=_records(codes),
        signs=_records(signs) if signs else Null,
        values=np.array(block.values, np.float32),
        scales=_records(scales),
        tensor_scale=tensor_scale,
    )
    vars(layout)["numbers"] = codes, signs, scales  # The records point into them.
    return layout


def _records(numbers: list[_Number]) -> _Number:
    return _Number.array(np.concatenate([number.record for number in numbers]))


def _number(pieces: Sequence[Bits], values: Sequence[float] | np.ndarray) -> _Number:
    records = [(bits.at, bits.shift, (1 << bits.width) - 1, bits.to) for bits in pieces]
    return _Number(
        pieces=_Piece.array(np.array(records, _Piece.dtype)),
        count=len(pieces),
        values=np.ascontiguousarray(values, np.float32),
    )


def _code(format: BlockFormat, k: int) -> _Number:
    block = format.block
    if isinstance(block.code, Codebook):
        digits = entries(block.code.name)
        entry, place = divmod(k, digits.shape[1])
        return _number(block.code.entry(entry), digits[:, place])
    pieces = (block.file_code or block.code)(k)
    if format.name == "Q8_0":
        return _number(pieces, _BYTES.view(np.int8))
    return _number(pieces, block.values or np.arange(256) - (0 if block.offset else format.zero))


def _sign(book: Codebook, k: int) -> _Number:
    octet, place = divmod(k, OCTET)
    signs: np.ndarray
    if book.sign_bits == 1:
        signs = _BYTES
    elif place < book.sign_bits:
        signs = _BYTES >> place
    else:
        signs = np.bitwise_count(_BYTES)
    return _number(book.signs(octet), 8 * (signs & 1))


def _factors(scale: AnyScale | None, group: int) -> list[_Number]:
    if scale is None:
        return [_number([], [0])] * 2
    if isinstance(scale, PowerScale):
        powers = [0, *np.ldexp(1.0, np.arange(1, 255) - 128), np.nan]
        return [_number([Bits(scale.at, 0, 8)], powers), _number([], [1])]
    if isinstance(scale, Fp8Scale):
        magnitudes = _BYTES.view(ml_dtypes.float8_e4m3fn)
        return [_number([Bits(scale.at + group, 0, 7)], magnitudes), _number([], [0.5])]
    half = _number(scale.half, _HALVES)
    if not scale.integer:
        return [half, _number([], [1])]
    integers = (_BYTES.view(np.int8) if scale.signed else _BYTES).astype(int) - scale.less
    integers = -integers if scale.negated else integers
    return [half, _number(scale.integer(group), integers * scale.unit)]


@helper
def _value(number: _Number, block: Bytes) -> float:
    bits = 0
    for index in range(number.count):
        piece = number.pieces + index
        bits |= (int(block[piece.at]) >> piece.shift & piece.mask) << piece.to
    return number.values[bits]


@helper
def dequantize_blocks(layout: Dequantizer, source: Bytes, count: int, out: Floats) -> None:
    """Write `count` weights, which are whole blocks, to `out`."""
    for start in range(0, count, layout.group):
        index, first = divmod(start, layout.inputs)
        block = source + index * layout.bytes
        terms = layout.scales + 4 * (first // layout.group)
        scale = _value(terms, block) * _value(terms + 1, block)
        offset = _value(terms + 2, block) * _value(terms + 3, block)
        for k in range(layout.group):
            code = _value(layout.codes + (first + k), block)
            if present(layout.signs):
                code = layout.values[int(code + _value(layout.signs + (first + k), block))]
            out[start + k] = (code * scale + offset) * layout.tensor_scale


def _dequantize_kernel(layout: Dequantizer, source: Bytes, count: int, out: Floats) -> None:
    dequantize_blocks(layout, source, count, out)


def dequantize_rows(kind: str, rows: np.ndarray) -> np.ndarray:
    """Dequantise uint8 [rows, bytes of a row], with any row scales, to float32 [rows, inputs]."""
    layout = make_dequantizer(kind)
    blocks, row_scales = BLOCK_FORMATS[kind].split(rows)
    blocks = np.ascontiguousarray(blocks)
    out = np.empty((len(rows), blocks.shape[1] * layout.inputs), np.float32)
    run = python_callable(_dequantize_kernel)
    run(layout.address, blocks.ctypes.data, out.size, out.ctypes.data)
    return out * row_scales if row_scales.size else out
