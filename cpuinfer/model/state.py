"""The memory in which blocks keep the state of sequences, in groups that share a table."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.model.batch import StateGroup
from cpuinfer.model.sizing import Limits, pages_for


class _Claim(NamedTuple):
    group: int
    page_bytes: int
    receive: Callable[[np.ndarray], None]


class States:
    """Blocks claim state first, so that the pool can be sized from what a page costs."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._windows: list[int] = []
        self._claims: list[_Claim] = []

    def claim_pages(
        self, window: int, page_bytes: int, receive: Callable[[np.ndarray], None]
    ) -> int:
        """Returns the group. `receive` will get the memory, [pages][page_bytes]."""
        window = window if window < self._limits.context_length else 0
        if window not in self._windows:
            self._windows.append(window)
        self._claims.append(_Claim(self._windows.index(window), page_bytes, receive))
        return self._claims[-1].group

    def groups(self, pages: int) -> tuple[StateGroup, ...]:
        """For a pool that holds `pages` of context."""
        return tuple(StateGroup(self._size(window, pages), window) for window in self._windows)

    def bytes(self, pages: int) -> int:
        groups = self.groups(pages)
        return sum(groups[claim.group].size * claim.page_bytes for claim in self._claims)

    def allocate(self, pages: int) -> list[np.ndarray]:
        """Give each claim its memory."""
        groups = self.groups(pages)
        arrays = [allocate((groups[claim.group].size, claim.page_bytes)) for claim in self._claims]
        for claim, array in zip(self._claims, arrays, strict=True):
            claim.receive(array)
        return arrays

    def _size(self, window: int, pages: int) -> int:
        if not window:
            return pages
        limits = self._limits
        sequence, step = pages_for(window) + 2, pages_for(limits.max_rows)
        # A pool that was asked for holds its tokens in sequences of any length. One that is sized
        # from memory assumes long ones, and leaves the room to the layers that see everything.
        tokens = max(window, limits.context_length // 4)
        share = pages if limits.pool_is_fixed else pages * tokens // limits.context_length
        busy = 2 * limits.max_sequences * sequence + step  # As much again for the prefix cache.
        return min(pages, max(sequence + step, min(share, busy)))
