"""Aligned memory that costs nothing until it is touched."""

import ctypes
import mmap
import os
from contextlib import suppress
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from cpuinfer.errors import CpuinferError

_MAP_NORESERVE = 0x4000
_MAP_FIXED = 0x10
_HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_int64
_LIBC.mmap.argtypes = [ctypes.c_int64] * 6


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


def map_over(array: np.ndarray, descriptor: int | None, offset: int, *, writable: bool) -> None:
    """Put a file, or else zeros, behind an array from `allocate`, which keeps its address."""
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    flags = mmap.MAP_SHARED
    if descriptor is None:
        flags, descriptor = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE, -1
    address, size = array.ctypes.data, max(array.nbytes, 1)
    if _LIBC.mmap(address, size, access, flags | _MAP_FIXED, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def advise(array: np.ndarray, advice: int) -> None:
    """Tell the operating system how an array from `allocate` will be used. It need not listen."""
    _LIBC.madvise(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes), advice)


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
        self._mappings: list[np.ndarray] = []
        self._filled: list[int] = []  # Of each mapping.
        self.used = 0

    @property
    def regions(self) -> list[np.ndarray]:
        """The huge pages that hold all pieces."""
        pairs = zip(self._mappings, self._filled, strict=True)
        return [mapping[: _whole(filled, _HUGE_PAGE)] for mapping, filled in pairs]

    def take(self, size: int) -> np.ndarray:
        if not self._mappings or self._filled[-1] + size > self._mappings[-1].size:
            self._mappings.append(allocate(max(_whole(size, _HUGE_PAGE), self._MAPPING)))
            self._filled.append(0)
        start = self._filled[-1]
        self._filled[-1] += _whole(size, 64)
        self.used += size
        return self._mappings[-1][start : start + size]


def _whole(size: int, unit: int) -> int:
    return -(-size // unit) * unit
