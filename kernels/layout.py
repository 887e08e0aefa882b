"""Sizes and memory layouts. They are the same on every CPU."""

from dataclasses import dataclass
from enum import IntEnum

# Raise this with any change to the arithmetic: it is part of `system_fingerprint`.
NUMERICS_VERSION = 1

LANES = 16  # Of a logical vector, and the output columns of a weight panel.
PAGE_TOKENS = LANES
SEGMENT_TOKENS = 256  # Attention sums each such run of absolute positions on its own.
ROW_BLOCK = 96  # Rows of activations that one GEMM task multiplies.


class Element(IntEnum):
    """How one stored number is coded."""

    FP32 = 0
    FP16 = 1
    BF16 = 2
    INT8 = 3  # Signed; the KV cache's.
    UINT8 = 4
    UINT4 = 5
    FP8 = 6  # e4m3, read as 1/256 of its value.

    @property
    def bits(self) -> int:
        return (32, 16, 16, 8, 8, 4, 8)[self]

    @property
    def fields(self) -> int:
        """How many consecutive inputs share a lane's 32-bit word, lowest bits first."""
        return 32 // self.bits if self in (Element.UINT8, Element.UINT4) else 1

    @property
    def largest(self) -> int:
        """Of the unsigned codes."""
        return (1 << self.bits) - 1


@dataclass(frozen=True)
class WeightFormat:
    """A matrix is panels of 16 outputs. A plain panel is `[input][16]`.

    A grouped panel is, for each `group` inputs: their codes, `[input / fields][16]`, then 16 scales
    and 16 offsets. A weight is `code * scale + offset`. Ragged sizes are padded with zeros.
    """

    code: Element
    group: int = 0
    scale: Element = Element.FP16  # Of scales and offsets.
    term_inputs: int = 1  # How many activations share 32 bits: as integers, if 2 or 4.

    @property
    def group_bytes(self) -> int:
        return LANES * (self.group * self.code.bits + 2 * self.scale.bits) // 8

    def panel_bytes(self, inputs: int) -> int:
        if self.group:
            return -(-inputs // self.group) * self.group_bytes
        return inputs * LANES * self.code.bits // 8


# The formats that multiply integers. A group's sums fit 31 bits, and for int4 two of 15 bits.
INT8_WEIGHTS = WeightFormat(Element.UINT8, 64, term_inputs=2)
INT4_WEIGHTS = WeightFormat(Element.UINT4, 32, term_inputs=4)


def padded(count: int) -> int:
    """`count`, rounded up to whole vectors."""
    return -(-count // LANES) * LANES
