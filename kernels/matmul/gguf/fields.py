"""The terms in which `layouts.py` describes a GGUF block: bit fields, scales and codebooks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

WORD_INPUTS = 4  # The inputs whose codes share a lane.
OCTET = 8  # The inputs that share a field of signs.


class Bits(NamedTuple):
    """A bit field: `width` bits from `shift` on in byte `at`, a number's bits from `to` on."""

    at: int
    shift: int
    width: int
    to: int = 0

    @property
    def mask(self) -> int:
        """The bits of the number that it fills."""
        return (1 << self.width) - 1 << self.to


Locator = Callable[[int], list[Bits]]  # Gives the bit fields of a block's n-th code, or scale.


class Scale(NamedTuple):
    """A group's scale: the fp16 at byte `at`, times the group's small integer, if it has one."""

    at: int
    integer: Locator | None = None  # By group.
    less: int = 0  # Subtracted from the integer.
    signed: bool = False  # The integer is a whole byte in two's complement.
    negated: bool = False
    unit: float = 1.0  # A power of two that multiplies the integer.
    scattered: bool = False  # The fp16 is the top four bits of four 16-bit words, from `at` on.

    @property
    def half(self) -> list[Bits]:
        """The bit fields of the fp16."""
        if self.scattered:
            return [Bits(self.at + 2 * word + 1, 4, 4, to=4 * word) for word in range(4)]
        return [Bits(self.at, 0, 8), Bits(self.at + 1, 0, 8, to=8)]

    def is_finite(self, blocks: np.ndarray) -> bool:
        high_byte = sum(
            (blocks[..., bits.at] >> bits.shift) << bits.to - 8
            for bits in self.half
            if bits.to >= 8
        )
        return not np.any(high_byte & 0x7C == 0x7C)


class PowerScale(NamedTuple):
    """A scale of 2 ** (e - 128), for the byte e at `at`. An e of 0 means 0, and 255 NaN."""

    at: int

    def is_finite(self, blocks: np.ndarray) -> bool:
        return not np.any(blocks[..., self.at] == 255)


class Fp8Scale(NamedTuple):
    """Group g's scale is half the magnitude of the FP8 (E4M3) at byte `at + g`."""

    at: int
    groups: int

    def is_finite(self, blocks: np.ndarray) -> bool:
        return not np.any(blocks[..., self.at : self.at + self.groups] & 0x7F == 0x7F)


AnyScale = Scale | PowerScale | Fp8Scale


class Codebook(NamedTuple):
    """The codes of an IQ type: an entry gives 4 or 8 inputs a digit each, and a sign bit adds 8.

    An octet's field of signs has a bit for each input; or seven, and the eighth is their parity; or
    one for all.
    """

    name: str  # In `codebooks.py`.
    entry: Locator  # The index in the codebook, by entry of the block.
    signs: Locator  # By octet.
    spread_signs: Locator | None = (
        None  # By input: where `recode` moves signs that have a bit each.
    )

    @property
    def sign_bits(self) -> int:
        return sum(bits.width for bits in self.signs(0))


class BlockLayout(NamedTuple):
    inputs: int
    bytes: int
    code: Locator | Codebook  # By input.
    scale: AnyScale
    offset: Scale | None = None
    values: tuple[int, ...] = ()  # If any, what the 16 codes stand for, less `zero`.
    recode: Callable[[np.ndarray], None] | None = None  # Changes [blocks, panel bytes] in place.
    file_code: Locator | None = None  # Where codes lie in the file, if `recode` moves them.
    row_scale: bool = False  # A row's blocks are followed by an fp32 that multiplies them all.
