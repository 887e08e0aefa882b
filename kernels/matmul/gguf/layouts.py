"""The block layouts of GGUF's types: where the bits of input k and of group g lie."""

from collections.abc import Callable
from functools import cache

import numpy as np

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.formats import Precision
from cpuinfer.kernels.matmul.gguf.formats import Bits, BlockFormat, BlockLayout, PowerScale, Scale

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))


def _packed(at: int, width: int, run: int, index: int, to: int = 0) -> Bits:
    """Locate number `index`, where `run` numbers fill the low bits of `run` bytes, and so on up."""
    layer, per_byte = index // run, 8 // width
    return Bits(at + layer // per_byte * run + index % run, layer % per_byte * width, width, to)


def _nibbles(at: int, run: int = 16) -> Callable[[int], list[Bits]]:
    return lambda k: [_packed(at, 4, run, k)]


def _five_bits(at: int) -> Callable[[int], list[Bits]]:
    """Locate Q5_0's and Q5_1's codes, as they lie after `_spread_fifth_bits`."""
    return lambda k: [_packed(at + 4, 4, 16, k), _packed(at, 1, 4, k, to=4)]


def _spread_fifth_bits(at: int) -> Callable[[np.ndarray], None]:
    """Move input k's fifth bit from bit k of a word to bit k / 4 of its byte k % 4."""

    def recode(blocks: np.ndarray) -> None:
        words = blocks[..., LANES * at : LANES * (at + 4)].view(np.uint32)
        words[:] = _spread_half()[words & 0xFFFF] | _spread_half()[words >> 16] << 4

    return recode


@cache
def _spread_half() -> np.ndarray:
    half = np.arange(1 << 16, dtype=np.uint32)
    return np.bitwise_or.reduce([(half >> k & 1) << 8 * (k % 4) + k // 4 for k in range(16)])


def _make_unsigned(blocks: np.ndarray) -> None:
    blocks[..., LANES * 2 :] ^= 0x80


def _six_bits(low: int, shift: int) -> Callable[[int], list[Bits]]:
    """Locate Q4_K's and Q5_K's scales. The last four have their top bits above the first four."""
    return lambda g: (
        [Bits(low + g, 0, 6)] if g < 4 else [Bits(8 + g, shift, 4), Bits(low + g - 4, 6, 2, to=4)]
    )


class _Type(BlockFormat):
    """A class in this file, since kernels are compiled again when their format's file changes."""


def _format(name: str, group: int, zero: int, block: BlockLayout) -> BlockFormat:
    return _Type(name, Element.UINT8, Precision.INT8, 4, (group,), zero=zero, block=block)


_K_SCALES = (Scale(0, _six_bits(4, 0)), Scale(2, _six_bits(8, 4), negated=True))
_Q2_K = BlockLayout(
    256, 84, lambda k: [_packed(16, 2, 32, k)],
    Scale(80, lambda g: [Bits(g, 0, 4)]), Scale(82, lambda g: [Bits(g, 4, 4)], negated=True),
)  # fmt: skip
_Q3_K = BlockLayout(
    256, 110, lambda k: [_packed(32, 2, 32, k), _packed(0, 1, 32, k, to=2)],
    Scale(108, lambda g: [_packed(96, 4, 8, g), _packed(104, 2, 4, g, to=4)], less=32),
)  # fmt: skip
_Q5_K = BlockLayout(
    256, 176, lambda k: [_packed(48, 4, 32, k), _packed(16, 1, 32, k, to=4)], *_K_SCALES
)
_Q6_K = BlockLayout(
    256, 210, lambda k: [_packed(0, 4, 64, k), _packed(128, 2, 32, k, to=4)],
    Scale(208, lambda g: [Bits(192 + g, 0, 8)], signed=True),
)  # fmt: skip
_IQ4_XS = BlockLayout(
    256, 136, _nibbles(8),
    Scale(0, lambda g: [_packed(4, 4, 1, g), _packed(2, 2, 1, g, to=4)], less=32), values=_IQ4,
)  # fmt: skip
_Q5_0 = BlockLayout(32, 22, _five_bits(2), Scale(0), recode=_spread_fifth_bits(2))
_Q5_1 = BlockLayout(32, 24, _five_bits(4), Scale(0), Scale(2), recode=_spread_fifth_bits(4))
_Q8_0 = BlockLayout(32, 34, lambda k: [Bits(2 + k, 0, 8)], Scale(0), recode=_make_unsigned)

# By GGUF's names. In a type with offsets, `zero` only keeps a group's sums within 16 bits.
BLOCK_FORMATS = {
    format.name: format
    for format in (
        _format("Q4_0", 32, 8, BlockLayout(32, 18, _nibbles(2), Scale(0))),
        _format("Q4_1", 32, 0, BlockLayout(32, 20, _nibbles(4), Scale(0), Scale(2))),
        _format("Q5_0", 32, 16, _Q5_0),
        _format("Q5_1", 32, 16, _Q5_1),
        _format("Q8_0", 32, 128, _Q8_0),
        _format("Q2_K", 16, 0, _Q2_K),
        _format("Q3_K", 16, 4, _Q3_K),
        _format("Q4_K", 32, 0, BlockLayout(256, 144, _nibbles(16, 32), *_K_SCALES)),
        _format("Q5_K", 32, 16, _Q5_K),
        _format("Q6_K", 16, 32, _Q6_K),
        _format("IQ4_NL", 32, 128, BlockLayout(32, 18, _nibbles(2), Scale(0), values=_IQ4)),
        _format("IQ4_XS", 32, 128, _IQ4_XS),
        _format(
            "MXFP4", 32, 12, BlockLayout(32, 17, _nibbles(1), PowerScale(0), values=_TWICE_FP4)
        ),
    )
}
