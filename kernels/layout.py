"""Sizes and element types that all kernels share. They are the same on every CPU."""

from enum import IntEnum

LANES = 16  # The floats of a logical vector, and the output columns of a weight panel.
PAGE_TOKENS = LANES
SEGMENT_TOKENS = 256  # Attention sums each such run of absolute positions on its own.
TASK_ROWS = 96  # Rows of activations that one GEMM task multiplies.


class Element(IntEnum):
    """The data type of one stored number."""

    FP32 = 0
    FP16 = 1
    BF16 = 2
    INT8 = 3  # Signed; only the `int8` KV cache has it.
    UINT8 = 4
    UINT4 = 5
    FP8 = 6  # e4m3, read as 1/256 of its value.

    @property
    def bits(self) -> int:
        return (32, 16, 16, 8, 8, 4, 8)[self]


def padded(count: int) -> int:
    """Round `count` up to whole vectors."""
    return -(-count // LANES) * LANES
