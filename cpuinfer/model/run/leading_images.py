"""Images that a decoder cross-attends to.

Their rows are moved to the start of the sequence, where they take pages like any tokens. So the
scheduler, the prefix cache and preemption treat them as a prompt. Each leaves a marker in the text.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.ops.places import CROSS_END, CROSS_START, FEATURE, ROPE, RUN_START, SEEN_START
from cpuinfer.model.run.images import PromptImages, Tile
from cpuinfer.model.spec import ImageRows


class LeadingImages(PromptImages):
    def __init__(self, tiles: Sequence[Tile], rows: ImageRows) -> None:
        """`tiles` lie where they were written, each with a last token that is its marker."""
        bounds = [0, *accumulate(tile.rows - 1 for tile in tiles)]
        moved = zip(tiles, bounds, strict=False)
        super().__init__([t._replace(start=start, rows=t.rows - 1) for t, start in moved], rows)
        self.text_start = bounds[-1]
        self._written = tiles
        self._markers = np.array([tile.start for tile in tiles]) + self.text_start - bounds[:-1]
        # A token sees the last image before it, and those that follow each other up to that one.
        begins_run = np.diff(self._markers, prepend=-2) > 1
        firsts = np.maximum.accumulate(np.where(begins_run, bounds[:-1], 0))
        self._seen = np.array([(0, 0), *zip(firsts, bounds[1:], strict=True)])

    def arranged(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        moved = np.zeros(len(prompt), bool)
        for tile in self._written:
            moved[tile.start : tile.end - 1] = True
        return tuple(np.array(prompt)[np.argsort(~moved, kind="stable")].tolist())

    def page_digests(self) -> dict[int, bytes]:
        digests = super().page_digests()
        for marker in self._markers.tolist():
            page = marker // PAGE_TOKENS
            digests[page] = digests.get(page, b"") + marker.to_bytes(8)
        return digests

    def place(self, positions: np.ndarray, bundle: int, places: np.ndarray) -> None:
        """Write the words of positions in the text. `FEATURE` is 0 at a marker."""
        places[:, ROPE] = positions - self.text_start
        places[:, RUN_START] = places[:, SEEN_START] = self.text_start
        seen = self._seen[np.searchsorted(self._markers, positions, "right")]
        places[:, CROSS_START], places[:, CROSS_END] = seen.T
        places[:, FEATURE] = np.where(np.isin(positions, self._markers), 0, -1)
