"""The block layouts of GGUF's types: where the bits of input k and of group g lie."""

from collections.abc import Callable
from functools import cache

import numpy as np

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.formats import Precision
from cpuinfer.kernels.matmul.gguf.fields import (
    Bits,
    BlockLayout,
    Codebook,
    Fp8Scale,
    Locator,
    PowerScale,
    Scale,
)
from cpuinfer.kernels.matmul.gguf.formats import BlockFormat

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    """Return the values of 16 codes whose top bit is a sign."""
    eight = magnitudes + (0,) * (8 - len(magnitudes))
    return eight + tuple(-magnitude for magnitude in eight)


TWICE_FP4 = _signed(0, 1, 2, 3, 4, 6, 8, 12)
_IQ2 = _signed(8, 25, 43)
# Eight times a digit's -1, 0 or 1, plus 1; or minus 1, with the sign bit.
_IQ1 = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)


def _packed(at: int, width: int, run: int, index: int, to: int = 0) -> Bits:
    """Locate number `index`, where `run` numbers fill the low bits of `run` bytes, and so on up."""
    layer, per_byte = index // run, 8 // width
    return Bits(at + layer // per_byte * run + index % run, layer % per_byte * width, width, to)


def _span(at: int, bit: int, width: int, to: int = 0) -> list[Bits]:
    """Locate `width` bits from `bit` on, in the little-endian number that starts at byte `at`."""
    byte, shift = divmod(bit, 8)
    first = Bits(at + byte, shift, min(width, 8 - shift), to)
    rest = width - first.width
    return [first, *_span(first.at + 1, 0, rest, to + first.width)] if rest else [first]


def _in_order(at: int, width: int, to: int = 0) -> Locator:
    """Locate numbers that follow one another, from the lowest bits up."""
    return lambda index: _span(at, index * width, width, to)


def _both(low: Locator, high: Locator) -> Locator:
    return lambda index: low(index) + high(index)


def _nibbles(at: int, run: int = 16) -> Locator:
    return lambda k: [_packed(at, 4, run, k)]


def _spread(at: int, width: int, to: int = 0) -> Locator:
    """Locate numbers that were `_in_order` before `_spreader` moved them."""
    return lambda k: [_packed(at, width, 4, k, to)]


def _spreader(start: int, stop: int, width: int) -> Callable[[np.ndarray], None]:
    """Make a `recode` that moves number k of each word in these bytes to its byte k % 4."""

    def recode(blocks: np.ndarray) -> None:
        words = blocks[..., LANES * start : LANES * stop].view(np.uint32)
        table = _spread_halves(width)
        words[:] = table[words & 0xFFFF] | table[words >> 16] << 4

    return recode


@cache
def _spread_halves(width: int) -> np.ndarray:
    half = np.arange(1 << 16, dtype=np.uint32)
    numbers = [half >> k * width & (1 << width) - 1 for k in range(16 // width)]
    return np.bitwise_or.reduce([n << k % 4 * 8 + k // 4 * width for k, n in enumerate(numbers)])


def _five_bits(at: int, offset: Scale | None = None) -> BlockLayout:
    """Describe Q5_0 or Q5_1, whose fifth bits are the word at `at`."""
    low = _nibbles(at + 4)
    return BlockLayout(
        32, at + 20, _both(low, _spread(at, 1, to=4)), Scale(0), offset,
        recode=_spreader(at, at + 4, 1), file_code=_both(low, _in_order(at, 1, to=4)),
    )  # fmt: skip


def _few_bits(inputs: int, width: int, to: int = 0) -> BlockLayout:
    """Describe a block that is an fp16 scale, and then codes of one or two bits in order."""
    size = 2 + inputs * width // 8
    return BlockLayout(
        inputs, size, _spread(2, width, to), Scale(0),
        recode=_spreader(2, size, width), file_code=_in_order(2, width, to),
    )  # fmt: skip


def _make_unsigned(blocks: np.ndarray) -> None:
    blocks[..., LANES * 2 :] ^= 0x80


def _six_bits(low: int, shift: int) -> Locator:
    """Locate Q4_K's and Q5_K's scales. The last four have their top bits above the first four."""
    return lambda g: (
        [Bits(low + g, 0, 6)] if g < 4 else [Bits(8 + g, shift, 4), Bits(low + g - 4, 6, 2, to=4)]
    )


def _odd(at: int, integer: Locator, unit: float, scattered: bool = False) -> Scale:
    """Describe an IQ type's scale: the fp16 times `(2 * integer + 1) * unit`."""

    def doubled(group: int) -> list[Bits]:
        return [bits._replace(to=bits.to + 1) for bits in integer(group)]

    return Scale(at, doubled, less=-1, unit=unit, scattered=scattered)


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
_Q8_0 = BlockLayout(32, 34, lambda k: [Bits(2 + k, 0, 8)], Scale(0), recode=_make_unsigned)
_NVFP4 = BlockLayout(64, 36, _nibbles(4, 8), Fp8Scale(0, 4), values=TWICE_FP4, row_scale=True)

# In these, e counts a block's entries, o its octets and g its groups.
_IQ3_S = BlockLayout(
    256, 110,
    Codebook(
        "IQ3_S",
        entry=_both(_in_order(2, 8), _in_order(66, 1, to=8)),
        signs=_in_order(74, 8),
        spread_signs=_spread(74, 1, to=3),
    ),
    _odd(0, _in_order(106, 4), 1), values=_signed(1, 3, 5, 7, 9, 11, 13, 15),
    recode=_spreader(74, 106, 1),
)  # fmt: skip
_IQ3_XXS = BlockLayout(
    256, 98, Codebook("IQ3_XXS", _in_order(2, 8), lambda o: _span(66 + o // 4 * 4, o % 4 * 7, 7)),
    _odd(0, lambda g: _span(66 + 4 * g, 28, 4), 1 / 4),
    values=_signed(4, 12, 20, 28, 36, 44, 52, 62),
)  # fmt: skip
_IQ2_S = BlockLayout(
    256, 82,
    Codebook(
        "IQ2_S",
        entry=_both(_in_order(2, 8), _in_order(66, 2, to=8)),
        signs=_in_order(34, 8),
        spread_signs=_spread(34, 1, to=3),
    ),
    _odd(0, _in_order(74, 4), 1 / 8), values=_IQ2, recode=_spreader(34, 66, 1),
)  # fmt: skip
_IQ2_XS = BlockLayout(
    256, 74, Codebook("IQ2_XS", lambda e: _span(2 + 2 * e, 0, 9), lambda o: _span(2 + 2 * o, 9, 7)),
    _odd(0, _in_order(66, 4), 1 / 8), values=_IQ2,
)  # fmt: skip
_IQ2_XXS = BlockLayout(
    256, 66,
    Codebook(
        "IQ2_XXS",
        entry=lambda e: _span(2 + e // 4 * 8, e % 4 * 8, 8),
        signs=lambda o: _span(6 + o // 4 * 8, o % 4 * 7, 7),
    ),
    _odd(0, lambda g: _span(6 + 8 * g, 28, 4), 1 / 8), values=_IQ2,
)  # fmt: skip
_IQ1_S = BlockLayout(
    256, 50,
    Codebook(
        "IQ1",
        entry=_both(_in_order(2, 8), lambda e: _span(34 + e // 4 * 2, e % 4 * 3, 3, to=8)),
        signs=lambda o: _span(34 + o // 4 * 2, 15, 1),
    ),
    _odd(0, lambda g: _span(34 + 2 * g, 12, 3), 1 / 8), values=_IQ1,
)  # fmt: skip
_IQ1_M = BlockLayout(
    256, 56,
    Codebook(
        "IQ1",
        entry=_both(_in_order(0, 8), lambda e: _span(32, 4 * e, 3, to=8)),
        signs=lambda o: _span(32, 4 * o + 3, 1),
    ),
    _odd(48, lambda g: _span(48 + g // 4 * 2, g % 4 * 3, 3), 1 / 8, scattered=True), values=_IQ1,
)  # fmt: skip

# By GGUF's names. In a type with offsets, `zero` only keeps a group's sums within 16 bits.
BLOCK_FORMATS = {
    format.name: format
    for format in (
        _format("Q4_0", 32, 8, BlockLayout(32, 18, _nibbles(2), Scale(0))),
        _format("Q4_1", 32, 0, BlockLayout(32, 20, _nibbles(4), Scale(0), Scale(2))),
        _format("Q5_0", 32, 16, _five_bits(2)),
        _format("Q5_1", 32, 16, _five_bits(4, Scale(2))),
        _format("Q8_0", 32, 128, _Q8_0),
        _format("Q2_K", 16, 0, _Q2_K),
        _format("Q3_K", 16, 4, _Q3_K),
        _format("Q4_K", 32, 0, BlockLayout(256, 144, _nibbles(16, 32), *_K_SCALES)),
        _format("Q5_K", 32, 16, _Q5_K),
        _format("Q6_K", 16, 32, _Q6_K),
        _format("IQ4_NL", 32, 128, BlockLayout(32, 18, _nibbles(2), Scale(0), values=_IQ4)),
        _format("IQ4_XS", 32, 128, _IQ4_XS),
        _format("MXFP4", 32, 12, BlockLayout(32, 17, _nibbles(1), PowerScale(0), values=TWICE_FP4)),
        _format("NVFP4", 16, 12, _NVFP4),
        _format("IQ3_S", 32, 15, _IQ3_S),
        _format("IQ3_XXS", 32, 62, _IQ3_XXS),
        _format("IQ2_S", 16, 43, _IQ2_S),
        _format("IQ2_XS", 16, 43, _IQ2_XS),
        _format("IQ2_XXS", 32, 43, _IQ2_XXS),
        _format("IQ1_S", 32, 9, _IQ1_S),
        _format("IQ1_M", 16, 9, _IQ1_M),
        _format("Q2_0", 32, 1, _few_bits(64, 2)),
        _format("PQ2_0", 32, 1, _few_bits(128, 2)),
        _format("Q1_0", 32, 1, _few_bits(128, 1, to=1)),
    )
}
