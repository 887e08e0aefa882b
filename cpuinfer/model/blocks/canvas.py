"""The tower of Llama 3.2 Vision reads a canvas: some squares of pixels, and empty ones beside them.

Each square has a class row, its patches, and blank rows up to a multiple of 8. The rows of empty
squares and the blank ones see only the others, but are seen by those, and so must be computed.
"""

from dataclasses import dataclass

import numpy as np

from cpuinfer.kernels.ops.places import FEATURE, PLACE_WORDS, PLACES, RUN_END, RUN_START
from cpuinfer.kernels.ops.vision import TAPS, AddPositions, ClearRows, Interleave
from cpuinfer.model.blocks.cross import learned_gate
from cpuinfer.model.blocks.vision import PIXELS, POSITION_TAPS, Pixels, tap_words
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.projection import whole_vectors
from cpuinfer.model.weights.tensors import ArraySpec, Table

SQUARE_TAPS = "square taps"  # A tower's input.
BLANK, WITHOUT_PIXELS, WITH_PIXELS = range(3)  # A row's kind, in its `FEATURE` word.


def arrangements(squares: int) -> list[tuple[int, int]]:
    """Return the rows and columns of squares that a canvas may have. They are numbered from 1."""
    sides = range(1, squares + 1)
    return [(rows, columns) for rows in sides for columns in sides if rows * columns <= squares]


@dataclass(frozen=True)
class Canvas(BuildableBlock):
    """Adds the class row and all learned positions, which depend on the arrangement."""

    side: int  # Of a square, in patches.
    squares: int

    @property
    def square_rows(self) -> int:
        return 1 + self.side**2

    @property
    def rows(self) -> int:
        return self.squares * -(-self.square_rows // 8) * 8

    def tensors(self, model: ModelSpec) -> Table:
        hidden, count = model.hidden_size, 1 + len(arrangements(self.squares))
        return {
            "class": ArraySpec((hidden,)),
            "squares_before": ArraySpec((count, self.squares * hidden)),
            "positions": ArraySpec((self.square_rows, hidden)),
            "square_positions": ArraySpec((count, self.squares * self.square_rows * hidden)),
            **dict.fromkeys(("squares_before_gate", "positions_gate"), ArraySpec((1,))),
        }

    def emit(self, b: Builder) -> None:
        gate = learned_gate(b, "positions_gate")
        b.add(ClearRows(x=b.residual, places=b.places(), below=WITH_PIXELS))
        _add_positions(
            b,
            POSITION_TAPS,
            b.array("class"),
            b.array("positions") * (1 - gate),
            b.array("squares_before") * learned_gate(b, "squares_before_gate"),
            b.array("square_positions") * gate,
        )

    def inputs(self, patches: Pixels, pixels: np.ndarray) -> tuple[dict[str, np.ndarray], int]:
        """Return the tower's inputs, and how many first rows belong to squares with pixels."""
        size, side, square_rows = patches.size, self.side, self.square_rows
        rows, columns = (length // (side * size) for length in pixels.shape[:2])
        square, place = np.divmod(np.arange(self.rows), self.rows // self.squares)
        is_padding = (square >= rows * columns) | (place >= square_rows)
        square, place = (each[np.argsort(is_padding, kind="stable")] for each in (square, place))
        used = rows * columns * square_rows
        kinds = np.where(place < square_rows, WITHOUT_PIXELS, BLANK)
        kinds[:used][place[:used] > 0] = WITH_PIXELS

        grid = pixels.reshape(rows, side, size, columns, side, size, 3).transpose(
            0, 3, 1, 4, 2, 5, 6
        )
        words = np.zeros((self.rows, patches.words), np.int32)
        words.view(np.uint8)[kinds == WITH_PIXELS, : 3 * size**2] = grid.reshape(-1, 3 * size**2)
        places = np.zeros((self.rows, PLACE_WORDS), np.int32)
        places[:, FEATURE] = kinds
        places[:used, RUN_END] = self.rows
        places[used:, RUN_START] = places[used:, RUN_END] = used

        known = arrangements(self.squares)
        square += (1 + known.index((rows, columns))) * self.squares
        place, zero = place % square_rows, np.zeros_like(place)
        last_table = 1 + square_rows + (1 + len(known)) * self.squares
        first = np.where(place, 1 + square_rows + square, 0)
        taps = [first, 1 + place, last_table + square * square_rows + place, zero]
        return {
            PIXELS: words,
            PLACES: places,
            POSITION_TAPS: tap_words(taps, [zero + 1] * 3 + [zero]),
            SQUARE_TAPS: tap_words([square] + [zero] * 3, [zero + 1] + [zero] * 3),
        }, used


@dataclass(frozen=True)
class ClearBlanks(BuildableBlock):
    def tensors(self, model: ModelSpec) -> Table:
        return {}

    def emit(self, b: Builder) -> None:
        b.add(ClearRows(x=b.residual, places=b.places(), below=WITHOUT_PIXELS))


@dataclass(frozen=True)
class SquarePositions(BuildableBlock):
    """Adds a learned row for each square of each arrangement."""

    squares: int

    def tensors(self, model: ModelSpec) -> Table:
        shape = 1 + len(arrangements(self.squares)), self.squares * model.hidden_size
        return {"squares_after": ArraySpec(shape), "squares_after_gate": ArraySpec((1,))}

    def emit(self, b: Builder) -> None:
        table = b.array("squares_after") * learned_gate(b, "squares_after_gate")
        _add_positions(b, SQUARE_TAPS, table)


@dataclass(frozen=True)
class Collect(BuildableBlock):
    """Writes rows into wider ones: the last layer's first, and then earlier ones' interleaved."""

    earlier: int  # How many earlier layers are collected,
    index: int | None = None  # and which of them this is. The last one's become the residual.

    def tensors(self, model: ModelSpec) -> Table:
        return {}

    def emit(self, b: Builder) -> None:
        x = b.residual
        out = b.rows("collected", (1 + self.earlier) * x.width)
        if self.index is None:
            b.add(Interleave(x=x, out=out, first=0, step=1))
            b.residual = out
        else:
            b.add(Interleave(x=x, out=out, first=x.width + self.index, step=self.earlier))


def _add_positions(b: Builder, taps: str, *tables: np.ndarray) -> None:
    table = whole_vectors(np.concatenate([each.reshape(-1, b.residual.width) for each in tables]))
    b.buffer_bytes += table.nbytes
    b.add(
        AddPositions(x=b.residual, taps=b.input(taps, 2 * TAPS), table=table, stride=table.shape[1])
    )
