"""Aligned memory that costs nothing until it is touched."""

import mmap
from contextlib import suppress
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from cpuinfer.errors import CpuinferError

_MAP_NORESERVE = 0x4000
_HUGE_PAGE = 2 << 20


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Map zeros, page-aligned, on huge pages where the kernel grants them."""
    count = prod(shape) if isinstance(shape, tuple) else shape
    size = count * np.dtype(dtype).itemsize
    try:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        memory = mmap.mmap(-1, max(size, 1), flags=flags)
    except (OSError, OverflowError) as error:
        raise CpuinferError(f"Not enough memory: cannot map {size:,} bytes ({error}).") from None
    if size >= _HUGE_PAGE:
        with suppress(OSError):  # A kernel without transparent huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def staggered(shape: tuple[int, int], phase: float) -> np.ndarray:
    """Allocate bytes that start `phase` of the way into a huge page.

    Arrays that fill at one rate then reach new huge pages in different steps. All in one step would
    stall it while the kernel clears them.
    """
    size = prod(shape)
    memory = allocate(size + _HUGE_PAGE)
    start = (int(phase * _HUGE_PAGE) // 4096 * 4096 - memory.ctypes.data) % _HUGE_PAGE
    return memory[start : start + size].reshape(shape)


class Arena:
    """A bump allocator of 64-byte aligned pieces, so that small matrices share huge pages."""

    _MAPPING = 256 << 20

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)
        self.used = 0

    def take(self, size: int) -> np.ndarray:
        if size > self._rest.size:
            self._rest = allocate(max(size, self._MAPPING))
        piece, self._rest = self._rest[:size], self._rest[-(-size // 64) * 64 :]
        self.used += size
        return piece
