"""Helpers that the quantised layouts share: integers packed in 32-bit words, and group scales."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import DiskArray
from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.tensors import Codes

WORD, FP8 = np.dtype(np.int32), np.dtype(ml_dtypes.float8_e4m3fn)
WHOLE_ROW = 2**31  # A group size that no row reaches.
UNUSED_ACTIVATION_SCALES = "the checkpoint also quantises activations; here its scales are not used"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def read_group(config: ConfigFields, key: str, default: int | None = None) -> int:
    if config.get(key, default) == -1:
        return WHOLE_ROW
    if (group := config.integer(key, default)) % 16:
        raise config.unsupported(key, "supported: -1 and multiples of 16")
    return group


def read_block(config: ConfigFields, key: str) -> tuple[int, int]:
    block = config.items(key, int)
    if len(block) != 2 or min(block) < 1 or block[1] % 16:
        raise config.unsupported(key, "its width must be a multiple of 16")
    return block[0], block[1]


def describe_group(group: int) -> str:
    return "row" if group == WHOLE_ROW else str(group)


def as_matrix(stored: DiskArray) -> DiskArray:
    """Makes a single number 1 x 1, since it may be stored with any number of axes."""
    return replace(stored, shape=(1, 1)) if math.prod(stored.shape) == 1 else stored


def fp8_codes(codes: DiskArray, start: int, stop: int) -> np.ndarray:
    octets = codes.rows(start, stop).view(np.uint8)
    if (octets & 0x7F).max(initial=0) == 0x7F:
        raise CpuinferError(f"tensor {codes.name} holds NaN; the file is damaged")
    return octets


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks words [rows, n] to uint8 [rows, n * 32 / bits], the lowest bits of a word first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def with_zero_points(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | int, source: DiskArray
) -> Codes:
    """Returns the rows (codes - zeros) * scales. Errors name `source`, the scales' tensor."""
    scales = np.ascontiguousarray(scales, np.float32)
    if not np.isfinite(scales).all():
        raise CpuinferError(f"tensor {source.name} holds NaN or infinity; the file is damaged")
    with np.errstate(over="ignore"):  # Whoever packs the rows refuses an infinite offset.
        return Codes(codes, scales, -np.asarray(zeros, np.float32, order="C") * scales)
