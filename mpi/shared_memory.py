"""Memory that the ranks of one host read from each other.

It is a file without a name, which the others open through rank 0's /proc. So it takes nothing of
/dev/shm, and goes with the last rank, however that ends.
"""

import mmap
import os
import secrets
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.runtime.memory import map_over

_FILE_BYTES = 1 << 44  # Only pages that are touched exist.


class SharedMemory:
    def __init__(self, descriptor: int, rank: int, ranks: int) -> None:
        self._descriptor = descriptor
        self._rank = rank
        self._ranks = ranks
        self._used = 0
        weakref.finalize(self, os.close, descriptor)

    def expose(self, array: np.ndarray) -> np.ndarray:
        """Move an unused array from `allocate` into shared memory, keeping its address.

        All ranks expose arrays of the same sizes in the same order. Returns everyone's, read-only,
        as [rank][element]. A rank is the first to touch its own, which so lies on its NUMA node.
        """
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        start = self._used
        self._used += self._ranks * size
        try:
            map_over(array, self._descriptor, start + self._rank * size, writable=True)
            whole = mmap.mmap(
                self._descriptor, self._ranks * size, prot=mmap.PROT_READ, offset=start
            )
        except OSError as error:
            raise CpuinferError(f"Cannot share {size:,} bytes between ranks ({error}).") from None
        return np.frombuffer(whole, array.dtype).reshape(self._ranks, -1)


def open_shared_memory(
    rank: int, share: Callable[[Any], list[Any]], obstacle: str | None
) -> SharedMemory | str:
    """Open shared memory on all ranks, or give all the first obstacle to it. Collective."""
    with ExitStack() as stack:
        offer = None
        try:
            if rank == 0 and not obstacle:
                offer = _create(stack)
        except OSError as error:
            obstacle = f"rank 0 cannot make a memory file ({error.strerror})"
        offers = share(offer)
        try:
            if offers[0] and not obstacle:
                memory = SharedMemory(_open(*offers[0]), rank, len(offers))
        except OSError:
            obstacle = f"rank {rank} cannot open rank 0's files in /proc"
        return next(filter(None, share(obstacle)), None) or memory


def _create(stack: ExitStack) -> tuple[str, str]:
    """Create the memory file. Return its path in /proc, and what that links to."""
    descriptor = os.memfd_create(f"cpuinfer-{secrets.token_hex(16)}")
    stack.callback(os.close, descriptor)
    os.ftruncate(descriptor, _FILE_BYTES)
    path = f"{os.path.realpath('/proc/self')}/fd/{descriptor}"
    return path, os.readlink(path)


def _open(path: str, name: str) -> int:
    if os.readlink(path) != name:  # In another PID namespace, the number is another process's.
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR)
