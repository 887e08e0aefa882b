"""The memory in which blocks keep the state of sequences, in groups that share a table."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.runtime.memory import staggered
from cpuinfer.model.run.batch import StateGroup
from cpuinfer.model.run.portable import Layout, PortableGroup
from cpuinfer.model.run.sizing import Limits, pages_for

Receiver = Callable[[np.ndarray], None]  # Gets the memory, [pages or slots][bytes].
_RECURRENT = StateGroup(0, recurrent=True)


class _Claim(NamedTuple):
    group: int
    bytes: int  # Of a page or slot.
    layout: Layout
    receive: Receiver


class States:
    """Collects blocks' claims on state, so that the pool can be sized before it is allocated."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._kinds: list[StateGroup] = []  # Without their sizes.
        self._claims: list[_Claim] = []

    def claim_pages(self, window: int, page_bytes: int, layout: Layout, receive: Receiver) -> int:
        """Claim bytes in every page of a group, and return the group's index."""
        window = window if window < self._limits.context_length else 0
        return self._claim(StateGroup(0, window), page_bytes, layout, receive)

    def claim_slots(self, slot_bytes: int, layout: Layout, receive: Receiver) -> int:
        """Claim bytes in every recurrent slot, and return the group's index."""
        return self._claim(_RECURRENT, slot_bytes, layout, receive)

    def groups(self, pages: int, slots: int) -> tuple[StateGroup, ...]:
        """Return the groups, sized for a pool that holds `pages` of context."""
        return tuple(
            kind._replace(size=slots if kind.recurrent else self._size(kind.window, pages))
            for kind in self._kinds
        )

    def bytes(self, pages: int, slots: int) -> int:
        groups = self.groups(pages, slots)
        return sum(groups[claim.group].size * claim.bytes for claim in self._claims)

    def allocate(self, pages: int, slots: int) -> list[np.ndarray]:
        """Give each claim its memory. Layers fill at one rate, so theirs is staggered."""
        groups = self.groups(pages, slots)
        arrays = [
            staggered((groups[claim.group].size, claim.bytes), index / len(self._claims))
            for index, claim in enumerate(self._claims)
        ]
        for claim, array in zip(self._claims, arrays, strict=True):
            claim.receive(array)
        return arrays

    def portable(self, arrays: list[np.ndarray]) -> list[PortableGroup]:
        """Return each group's portable form, over the arrays that `allocate` gave."""
        pairs = list(zip(self._claims, arrays, strict=False))
        return [
            PortableGroup([(array, claim.layout) for claim, array in pairs if claim.group == group])
            for group in range(len(self._kinds))
        ]

    def _claim(self, kind: StateGroup, size: int, layout: Layout, receive: Receiver) -> int:
        if kind not in self._kinds:
            self._kinds.append(kind)
        self._claims.append(_Claim(self._kinds.index(kind), size, layout, receive))
        return self._claims[-1].group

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
