"""The blocks that only vision towers have. Each replaces or changes the builder's residual."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cpuinfer.kernels.ops.norm import Norm, NormWeights
from cpuinfer.kernels.ops.step import CopyRows
from cpuinfer.kernels.ops.vision import TAPS, AddPositions, MergeRows, ReadPixels, Standardize
from cpuinfer.model.blocks.recurrent import columns_of
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.decoder import FEATURES
from cpuinfer.model.spec import Block, ModelSpec
from cpuinfer.model.weights.projection import whole_vectors
from cpuinfer.model.weights.tensors import ArraySpec, Table

PIXELS, POSITION_TAPS = "pixels", "position taps"  # A tower's inputs.


def tap_words(rows: list[np.ndarray], weights: list[np.ndarray]) -> np.ndarray:
    """Return `AddPositions`' words, from each tap's rows of the table and their weights."""
    bits = np.stack(weights, 1).astype(np.float32).view(np.int32)
    return np.hstack([np.stack(rows, 1).astype(np.int32), bits])


@dataclass(frozen=True)
class Pixels(BuildableBlock):
    """A tower's first block. A patch's row has (level * scale - mean) / deviation of each byte."""

    size: int  # A patch's side.
    order: str  # Of a row's axes: c for the channel, t for the frame, y and x.
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    frames: int = 1  # An image is repeated, where the tower also takes video.

    @property
    def width(self) -> int:
        return 3 * self.frames * self.size**2

    @property
    def words(self) -> int:
        """The 4-byte words that hold a patch's bytes."""
        return math.ceil(3 * self.size**2 / 4)

    def tensors(self, model: ModelSpec) -> Table:
        return {}

    def emit(self, b: Builder) -> None:
        mean, deviation = (np.array(x, np.float32)[:, None] for x in (self.mean, self.deviation))
        levels = ((np.arange(256) * self.scale).astype(np.float32) - mean) / deviation
        frame = np.arange(3 * self.size**2, dtype=np.int32).reshape(self.size, self.size, 3)
        sources = np.stack([frame] * self.frames).transpose(*map("tyxc".index, self.order))
        b.residual = b.rows(PIXELS, self.width)
        pixels = b.input(PIXELS, self.words)
        b.add(ReadPixels(pixels=pixels, sources=sources.ravel(), levels=levels, out=b.residual))


@dataclass(frozen=True)
class Positions(BuildableBlock):
    """Adds learned positions to patches.

    A grid is sampled bilinearly, with its corners on the image's. Otherwise a row of the table for
    x and one for y are added; the two lie one after the other, or alternate.
    """

    side: int
    layout: Literal["grid", "stacked", "alternating"] = "grid"

    def tensors(self, model: ModelSpec) -> Table:
        rows = self.side**2 if self.layout == "grid" else 2 * self.side
        return {"positions": ArraySpec((rows, model.hidden_size))}

    def emit(self, b: Builder) -> None:
        table, taps = whole_vectors(b.array("positions")), b.input(POSITION_TAPS, 2 * TAPS)
        b.add(AddPositions(x=b.residual, taps=taps, table=table, stride=table.shape[1]))

    def taps(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return `AddPositions`' words for all of an image's patches, at these rows and columns."""
        if self.layout == "grid":
            pairs = [(row, column) for row in self._sampled(y) for column in self._sampled(x)]
            rows = [row[0] * self.side + column[0] for row, column in pairs]
            weights = [row[1] * column[1] for row, column in pairs]
        else:
            rows = [x, self.side + y] if self.layout == "stacked" else [2 * x, 2 * y + 1]
            rows += [np.zeros_like(x)] * 2
            weights = [np.full(len(x), weight) for weight in (1, 1, 0, 0)]
        return tap_words(rows, weights)

    def _sampled(self, index: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the two neighbours on one axis, each with its weight."""
        steps = max(int(index.max()), 1)
        below, rest = np.divmod(index * (self.side - 1), steps)
        return [(below, 1 - rest / steps), (np.minimum(below + 1, self.side - 1), rest / steps)]


@dataclass(frozen=True)
class TowerNorm(BuildableBlock):
    """Replaces rows of any width with their norm."""

    role: str | None  # Without one, it has no weight.
    width: int
    eps: float
    centered: bool = False  # LayerNorm, which has a bias.
    offset: float = 0.0  # Added to its weight.

    def tensors(self, model: ModelSpec) -> Table:
        return {self.role: ArraySpec((self.width,), bias=self.centered)} if self.role else {}

    def emit(self, b: Builder) -> None:
        weight = b.array(self.role) + np.float32(self.offset) if self.role else np.ones(self.width)
        bias = b.bias(self.role) if self.role else None
        weights = NormWeights(
            weight=whole_vectors(weight),
            bias=None if bias is None else whole_vectors(bias),
            eps=self.eps,
            centered=self.centered,
        )
        b.add(Norm(x=b.residual, weights=weights, out=b.residual))


@dataclass(frozen=True)
class MergePatches(BuildableBlock):
    """Makes one row of each square of patches: side by side, or their sum times a `factor`."""

    side: int
    factor: float = 0.0

    def tensors(self, model: ModelSpec) -> Table:
        return {}

    def emit(self, b: Builder) -> None:
        x, count = b.residual, self.side**2
        width = x.width if self.factor else count * x.width
        b.residual = b.once(
            "merged", lambda: b.new_rows(b.capacity // count, width, np.zeros(1, np.int64))
        )
        b.add(MergeRows(x=x, count=count, factor=self.factor, out=b.residual))


@dataclass(frozen=True)
class LearnedStatistics(BuildableBlock):
    """Subtracts a learned bias, and multiplies by a learned scale."""

    def tensors(self, model: ModelSpec) -> Table:
        return dict.fromkeys(("std_bias", "std_scale"), ArraySpec((model.hidden_size,)))

    def emit(self, b: Builder) -> None:
        bias, scale = (whole_vectors(b.array(role)) for role in ("std_bias", "std_scale"))
        b.add(Standardize(x=b.residual, bias=bias, scale=scale))


@dataclass(frozen=True)
class Projector(BuildableBlock):
    """Blocks that make one of the `parts` of the tower's rows. The layers after it go on."""

    blocks: tuple[Block, ...]
    part: int = 0
    parts: int = 1

    def tensors(self, model: ModelSpec) -> Table:
        return {role: t for block in self.blocks for role, t in block.tensors(model).items()}

    def emit(self, b: Builder) -> None:
        residual = b.residual
        for block in self.blocks:
            b.add_block(block)
        x, b.residual = b.residual, residual
        out = b.outputs[FEATURES] = b.rows(FEATURES, self.parts * x.width, x)
        columns = range(self.part * x.width, (self.part + 1) * x.width)
        b.add(CopyRows(x=x, out=columns_of(out, columns)))
