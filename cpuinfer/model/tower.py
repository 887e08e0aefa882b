"""A vision tower: from the pixels of one tile of an image to the rows of its tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.ops.places import PLACE_WORDS, PLACES, ROPE, RUN_END, RUN_START, SEEN_START
from cpuinfer.model.blocks.canvas import Canvas
from cpuinfer.model.blocks.vision import PIXELS, POSITION_TAPS, Pixels, Positions
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import FEATURES, Network, emit_blocks
from cpuinfer.model.encoder import OneLayerStates
from cpuinfer.model.run.batch import Span
from cpuinfer.model.run.lane import Inputs
from cpuinfer.model.run.sizing import Limits, pages_for
from cpuinfer.model.spec import ImageRows, ModelSpec
from cpuinfer.model.weights.tensors import Table

_PLAIN_ROWS = ImageRows()


@dataclass(frozen=True)
class TowerSpec(ModelSpec):
    """A tower's layers, which begin with `Pixels` and end with a `Projector`."""

    merge: int = 1  # A token stands for a square of so many patches a side.
    rope_axes: tuple[int, ...] = ()  # What each pair of a head follows: 0 the row, 1 the column.
    window: int = 0  # The side of a window, in tokens, for attention `in_windows`.
    rows: ImageRows = _PLAIN_ROWS

    @property
    def token_size(self) -> int:
        """The side of a token's square, in pixels."""
        return self.merge * self.blocks(Pixels)[0].size

    def rows_for(self, tokens: int) -> int:
        """Count the rows of a tile that gives so many tokens."""
        canvases = self.blocks(Canvas)
        return canvases[0].rows if canvases else tokens * self.merge**2

    def tensors(self, layer: int | None) -> Table:
        return {} if layer is None else super().tensors(layer)


class TowerBatch(NamedTuple):
    """One tile as a tower takes it."""

    spans: list[Span]
    inputs: Inputs
    token_rows: np.ndarray  # The tower's output row for each token.


def emit_tower(b: Builder) -> Network:
    assert isinstance(b.spec, TowerSpec)
    b.states = OneLayerStates(b.limits)
    b.rope_axes = b.spec.rope_axes
    b.keep_all_rows()
    emit_blocks(b)
    return Network(b, b.outputs[FEATURES], logits=False)


def tower_limits(patches: int) -> tuple[Limits, int]:
    """Return a tower's limits, and the pages that its largest tile takes."""
    return Limits(patches, 1, 1, patches, Element.FP16), pages_for(patches)


def tower_batch(spec: TowerSpec, pixels: np.ndarray) -> TowerBatch:
    """Cut bytes [row][column][channel] into patches, by window, then by token, then by row."""
    patches, merge = spec.blocks(Pixels)[0], spec.merge
    if canvases := spec.blocks(Canvas):
        canvas = canvases[0]
        inputs, used = canvas.inputs(patches, pixels)
        return TowerBatch([_span(canvas.rows)], inputs, np.arange(used))
    rows, columns = (side // spec.token_size for side in pixels.shape[:2])
    token_y, token_x = np.divmod(np.arange(rows * columns), columns)
    side = spec.window or max(rows, columns)
    windows = token_y // side * columns + token_x // side
    order = np.argsort(windows, kind="stable")
    inner_y, inner_x = np.divmod(np.arange(merge**2), merge)
    y = (token_y[order, None] * merge + inner_y).ravel()
    x = (token_x[order, None] * merge + inner_x).ravel()

    grid = pixels.reshape(rows * merge, patches.size, columns * merge, patches.size, 3)
    words = np.zeros((len(y), patches.words), np.int32)
    words.view(np.uint8)[:, : 3 * patches.size**2] = grid[y, :, x].reshape(len(y), -1)

    places = np.zeros((len(y), PLACE_WORDS), np.int32)
    places[:, ROPE], places[:, ROPE + 1] = y, x
    patch_windows = np.repeat(windows[order], merge**2)
    places[:, RUN_START] = places[:, SEEN_START] = np.searchsorted(
        patch_windows, patch_windows, "left"
    )
    places[:, RUN_END] = np.searchsorted(patch_windows, patch_windows, "right")

    inputs = {PIXELS: words, PLACES: places}
    for positions in spec.blocks(Positions):
        inputs[POSITION_TAPS] = positions.taps(y, x)
    return TowerBatch([_span(len(y))], inputs, np.argsort(order))


def _span(rows: int) -> Span:
    return Span([0] * rows, 0, [range(pages_for(rows))], 0)
