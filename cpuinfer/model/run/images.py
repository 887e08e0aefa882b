"""The images of a prompt, and what a decoder's step is told of them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.ops.places import (
    BUNDLE_ROPE,
    FEATURE,
    PLACE_WORDS,
    PLACES,
    ROPE,
    RUN_END,
    RUN_START,
    SPAN_KINDS,
)
from cpuinfer.model.decoder import FEATURES
from cpuinfer.model.run.batch import Span
from cpuinfer.model.spec import ImageRows


class Tile(NamedTuple):
    """What a tower takes in one pass, a whole image or a part, and where its tokens lie."""

    start: int  # In the prompt.
    rows: int  # Of tokens.
    columns: int
    digest: bytes  # From `pixels_digest`.
    pixels: Callable[[], np.ndarray]  # Bytes [row][column][channel]. It may take long.

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


def pixels_digest(pixels: np.ndarray) -> bytes:
    digest = sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()


class PromptImages:
    """A prompt's tiles, in order. Text follows each."""

    def __init__(self, tiles: Sequence[Tile], rows: ImageRows) -> None:
        self.tiles = tiles
        self.text_start = 0  # Earlier rows are images', and go through no layer.
        self.bidirectional = rows.bidirectional != "none"
        self._starts = [tile.start for tile in tiles]
        self._ends = [tile.end for tile in tiles]
        # By this much, RoPE's positions lag behind the text after each tile.
        lags = accumulate(t.rows * t.columns - max(t.rows, t.columns) for t in tiles)
        self._table = np.array(
            [
                (0, 0, 1, 0),
                *((t.start, t.end, t.columns, lag) for t, lag in zip(tiles, lags, strict=True)),
            ]
        )

    def arranged(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        """Return the prompt as the engine runs it."""
        return prompt

    def within(self, start: int, end: int) -> range:
        """Return the numbers of the tiles that have a token from `start` up to `end`."""
        return range(bisect_right(self._ends, start), bisect_left(self._starts, end))

    def indivisible(self, end: int) -> range:
        """Return the tokens of the tile that a step would cut by ending here, if it must not."""
        cut = self.within(end, end) if self.bidirectional else ()
        return range(self._starts[cut[0]], self._ends[cut[0]]) if cut else range(end, end)

    def page_digests(self) -> dict[int, bytes]:
        """Return what the key of each page that has an image covers, beside its tokens."""
        digests: dict[int, bytes] = {}
        for tile in self.tiles:
            for page in range(tile.start // PAGE_TOKENS, (tile.end - 1) // PAGE_TOKENS + 1):
                digests[page] = digests.get(page, b"") + tile.start.to_bytes(8) + tile.digest
        return digests

    def place(self, positions: np.ndarray, bundle: int, places: np.ndarray) -> None:
        """Write the words of these positions. `FEATURE` is 0 in an image, and -1 in text."""
        start, end, _, _ = self._table[self._last_tile(positions)].T
        inside = positions < end
        places[:, ROPE : ROPE + 3] = self._rope(positions)
        places[:, BUNDLE_ROPE : BUNDLE_ROPE + 3] = self._rope(positions - positions % bundle)
        places[:, RUN_START] = np.where(inside, start, end)
        places[:, RUN_END] = np.where(inside & self.bidirectional, end, 0)
        places[:, FEATURE] = np.where(inside, 0, -1)

    def _last_tile(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, positions, "right")

    def _rope(self, positions: np.ndarray) -> np.ndarray:
        """Return M-RoPE's positions: an image at p has (p, p + row, p + column)."""
        index = self._last_tile(positions)
        start, end, columns, lag = self._table[index].T
        first = start - self._table[index - 1, 3]
        row, column = np.divmod(positions - start, columns)
        return np.where(positions < end, [first, first + row, first + column], positions - lag).T


class SpanImages(NamedTuple):
    images: PromptImages
    features: Mapping[int, np.ndarray]  # The tower's rows, by tile, of those that the span has.


def image_inputs(
    rows: ImageRows, spans: Sequence[Span], images: Sequence[SpanImages | None]
) -> dict[str, np.ndarray]:
    """Return a step's inputs. It needs none if all its rows are as in a text."""
    ranges = [range(span.position, span.position + len(span.tokens)) for span in spans]
    features = []
    for tokens, each in zip(ranges, images, strict=True):
        if each is None:
            continue
        for number in each.images.within(tokens.start, tokens.stop):
            start = each.images.tiles[number].start
            features.append(
                each.features[number][max(tokens.start - start, 0) : tokens.stop - start]
            )
    if not (features or (rows.rope_axes and any(images))):
        return {}

    inputs = {FEATURES: np.concatenate(features)} if features else {}
    leading = list(map(is_leading, spans, images))
    if any(leading):
        inputs[SPAN_KINDS] = np.array(leading, np.int32)
    parts = zip(ranges, images, leading, strict=True)
    if text := [_places(tokens, each, rows.bundle) for tokens, each, leads in parts if not leads]:
        places = inputs[PLACES] = np.concatenate(text)
        if features and not rows.cross:
            places[places[:, FEATURE] == 0, FEATURE] = np.arange(len(inputs[FEATURES]))
    return inputs


def is_leading(span: Span, images: SpanImages | None) -> bool:
    return images is not None and span.position < images.images.text_start


def _places(tokens: range, images: SpanImages | None, bundle: int) -> np.ndarray:
    positions = np.arange(tokens.start, tokens.stop)
    places = np.zeros((len(positions), PLACE_WORDS), np.int32)
    places[:, ROPE : ROPE + 3] = positions[:, None]
    places[:, BUNDLE_ROPE : BUNDLE_ROPE + 3] = (positions - positions % bundle)[:, None]
    places[:, FEATURE] = -1
    if images:
        images.images.place(positions, bundle, places)
    return places
