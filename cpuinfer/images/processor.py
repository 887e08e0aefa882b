"""How a family of models turns an image into tiles, and marks them in a prompt."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from cpuinfer.images.resize import Size, resize

MAX_ASPECT_RATIO = 200


class ImageLayout(NamedTuple):
    """What becomes of an image of one size. If it has several tiles, the last shows all of it."""

    sizes: tuple[Size, ...]  # It is resized to each in turn.
    tile: Size
    texts: tuple[str, ...]  # Before, between and after the tiles' tokens.

    @property
    def tiles(self) -> int:
        return len(self.texts) - 1


@dataclass(frozen=True)
class ImageProcessor(ABC):
    """A family's settings for images. The fingerprint has their values in order."""

    marker: ClassVar[str]  # What its chat templates write for an image.
    placeholder: ClassVar[str]  # The token that stands for each of a tile's rows.

    method: int  # Of resizing.
    token_size: int  # The side of a token's square, in pixels.

    @property
    @abstractmethod
    def most_tile_tokens(self) -> int: ...

    @abstractmethod
    def layout(self, size: Size) -> ImageLayout: ...

    def grid(self, tile: Size) -> tuple[int, int]:
        """Return the rows and columns of a tile's tokens."""
        return tile.height // self.token_size, tile.width // self.token_size

    def cut(self, pixels: np.ndarray, layout: ImageLayout) -> list[np.ndarray]:
        for size in layout.sizes:
            pixels = resize(pixels, size, self.method)
        if layout.tiles == 1:
            return [pixels]
        height, width = layout.tile
        parts = [
            pixels[top : top + height, left : left + width]
            for top in range(0, pixels.shape[0], height)
            for left in range(0, pixels.shape[1], width)
        ]
        return [*parts, resize(pixels, layout.tile, self.method)]
