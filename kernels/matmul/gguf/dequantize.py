"""Dequantises GGUF's blocks as they lie in a file, a weight at a time, for rows not packed.

Each term of a weight is a `_Number`: one or two pieces of the block's bits, which index a table.
"""

import ctypes
from collections.abc import Sequence
from functools import cache

import numpy as np

from cpuinfer.kernels.matmul.gguf.formats import Bits, BlockFormat, PowerScale, Scale
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.kernels.runtime.compiler import compiled
from cpuinfer.kernels.simd.native import Bytes, Floats, Struct, helper

_NOTHING = Bits(0, 0, 0)
_BYTES = np.arange(256, dtype=np.uint8)
with np.errstate(invalid="ignore"):  # Arm reports the signalling NaNs.
    _HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class _Piece(Struct):
    at: int
    shift: int
    mask: int
    to: int


class _Number(Struct):
    low: _Piece
    high: _Piece
    values: Floats


class Dequantizer(Struct):
    inputs: int  # Of a block.
    bytes: int
    group: int
    codes: _Number  # By input.
    scales: _Number  # By group: the scale's two factors, then the offset's.


@cache
def decoder(kind: str) -> Dequantizer:
    format = BLOCK_FORMATS[kind]
    block, groups = format.block, range(format.block_groups)
    codes = [_code(format, k) for k in range(block.inputs)]
    scales = [n for g in groups for term in (block.scale, block.offset) for n in _factors(term, g)]
    dequantizer = Dequantizer(
        inputs=block.inputs,
        bytes=block.bytes,
        group=format.groups[0],
        codes=_Number.array(np.concatenate([number.record for number in codes])),
        scales=_Number.array(np.concatenate([number.record for number in scales])),
    )
    vars(dequantizer)["numbers"] = codes, scales  # The records point into them.
    return dequantizer


def _number(pieces: Sequence[Bits], values: Sequence[float] | np.ndarray) -> _Number:
    low, high = (
        _Piece(at=bits.at, shift=bits.shift, mask=(1 << bits.width) - 1, to=bits.to)
        for bits in [*pieces, _NOTHING, _NOTHING][:2]
    )
    return _Number(low=low, high=high, values=np.asarray(values, np.float32))


def _code(format: BlockFormat, k: int) -> _Number:
    """Describe input k's code. The layout gives its bits after `recode`, which is undone here."""
    block, pieces = format.block, format.block.code(k)
    if format.name == "Q8_0":
        return _number(pieces, _BYTES.view(np.int8))
    if block.recode:
        pieces[1] = Bits(block.code(0)[1].at + k // 8, k % 8, 1, to=4)
    return _number(pieces, block.values or np.arange(256) - (0 if block.offset else format.zero))


def _factors(scale: Scale | PowerScale | None, group: int) -> list[_Number]:
    if scale is None:
        return [_number([], [0])] * 2
    if isinstance(scale, PowerScale):
        powers = [0, *np.ldexp(1.0, np.arange(1, 255) - 128), np.nan]
        return [_number([Bits(scale.at, 0, 8)], powers), _number([], [1])]
    half = _number([Bits(scale.at, 0, 8), Bits(scale.at + 1, 0, 8, to=8)], _HALVES)
    if not scale.integer:
        return [half, _number([], [1])]
    integers = (_BYTES.view(np.int8) if scale.signed else _BYTES).astype(int) - scale.less
    return [half, _number(scale.integer(group), -integers if scale.negated else integers)]


@helper
def _bits(piece: _Piece, block: Bytes) -> int:
    return (int(block[piece.at]) >> piece.shift & piece.mask) << piece.to


@helper
def _value(number: _Number, block: Bytes) -> float:
    return number.values[_bits(number.low, block) | _bits(number.high, block)]


@helper
def decode(layout: Dequantizer, source: Bytes, count: int, out: Floats) -> None:
    """Write `count` weights, which are whole blocks, to `out`."""
    for start in range(0, count, layout.group):
        index, first = divmod(start, layout.inputs)
        block, terms = source + index * layout.bytes, layout.scales + 4 * (first // layout.group)
        scale = _value(terms, block) * _value(terms + 1, block)
        offset = _value(terms + 2, block) * _value(terms + 3, block)
        for k in range(layout.group):
            out[start + k] = _value(layout.codes + (first + k), block) * scale + offset


def _decode_all(layout: Dequantizer, source: Bytes, count: int, out: Floats) -> None:
    decode(layout, source, count, out)


def decoded(kind: str, rows: np.ndarray) -> np.ndarray:
    """Dequantise uint8 [rows, bytes of a row] to float32 [rows, inputs]."""
    layout = decoder(kind)
    rows = np.ascontiguousarray(rows)
    out = np.empty((len(rows), rows.shape[1] // layout.bytes * layout.inputs), np.float32)
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(compiled(_decode_all).address)
    run(layout.address, rows.ctypes.data, out.size, out.ctypes.data)
    return out
