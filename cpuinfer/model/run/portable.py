"""Copies pages and slots to and from a form that depends on no CPU, thread count or rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Run(NamedTuple):
    """Consecutive bytes of a page or slot: where they are on this rank, and in the whole."""

    local: int
    portable: int
    size: int


class Layout(NamedTuple):
    """How a rank's part of a claim lies in the whole model's."""

    size: int  # Of the whole.
    runs: Sequence[Run]

    @classmethod
    def of_units(cls, unit: int, held: range, count: int) -> "Layout":
        """Describe `count` units of so many bytes, such as heads, of which this rank holds some."""
        return cls(unit * count, [Run(0, unit * held.start, unit * len(held))])


class PortableGroup:
    """One group's state on this rank. An entry is one page or slot of all its claims, whole."""

    def __init__(self, claims: Sequence[tuple[np.ndarray, Layout]]) -> None:
        self.entry_bytes = 0
        self._runs: list[tuple[np.ndarray, Run]] = []
        for memory, layout in claims:
            for run in layout.runs:
                self._runs.append((memory, run._replace(portable=self.entry_bytes + run.portable)))
            self.entry_bytes += layout.size

    def places(self) -> list[tuple[int, int]]:
        """Return the start and size in an entry of each piece of what `read` returns."""
        return [(run.portable, run.size) for _, run in self._runs]

    def read(self, page: int) -> np.ndarray:
        """Return this rank's pieces of an entry, side by side."""
        pieces = [memory[page, start : start + size] for memory, (start, _, size) in self._runs]
        return np.concatenate(pieces)

    def write(self, page: int, entry: np.ndarray) -> None:
        for memory, (local, portable, size) in self._runs:
            memory[page, local : local + size] = entry[portable : portable + size]


def joined(
    size: int, parts: Sequence[np.ndarray], places: Sequence[Sequence[tuple[int, int]]]
) -> np.ndarray:
    """Make an entry from each rank's `read` and `places`."""
    if len(parts) == 1 and _is_in_order(places[0], size):
        return parts[0]
    entry = np.zeros(size, np.uint8)
    for part, pieces in zip(parts, places, strict=True):
        taken = 0
        for start, length in pieces:
            entry[start : start + length] = part[taken : taken + length]
            taken += length
    return entry


def _is_in_order(pieces: Sequence[tuple[int, int]], size: int) -> bool:
    ends = [start + length for start, length in pieces]
    return [0, *ends] == [*(start for start, _ in pieces), size]
