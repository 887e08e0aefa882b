"""The images of one conversation, from their sources to the tiles of its prompt."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from cpuinfer.errors import RequestError
from cpuinfer.images.decode import count_pixels, decode, upright_size
from cpuinfer.images.processor import ImageLayout, ImageProcessor
from cpuinfer.images.sources import read_source
from cpuinfer.model.run.images import Tile, pixels_digest

MAX_IMAGES = 256
MAX_TOTAL_PIXELS = 2**29
MAX_TOTAL_BYTES = 2**27
DOWNLOAD_SECONDS = 30  # For all of a conversation's images.
# Tiles take far more memory than files, so only the latest images' are kept. A request that has
# waited for longer has its images decoded again.
_KEPT_IMAGES = 16


@dataclass(frozen=True)
class ImagePart:
    """An image in a message."""

    source: object  # As `read_source` takes it.
    path: str | None = None  # Its place in the request, for errors.


class _Image(NamedTuple):
    data: bytes
    layout: ImageLayout
    salt: str | None  # Callers share no work, since its time would tell them of each other.


class ConversationImages:
    """Reads a conversation's images and lays them out. Only `tiles` resizes them."""

    def __init__(
        self, processor: ImageProcessor, domains: Collection[str], salt: str | None
    ) -> None:
        self.processor = processor
        self._domains = domains
        self._salt = salt
        self._parts: Sequence[ImagePart] = ()
        self._images: list[_Image] = []
        self._placed: list[tuple[int, int, int]] = []  # Each tile's image, number there and start.

    @property
    def count(self) -> int:
        return len(self._images)

    def read(self, parts: Sequence[ImagePart]) -> None:
        if len(parts) > MAX_IMAGES:
            raise RequestError(f"A conversation may have at most {MAX_IMAGES} images.", "messages")
        self._parts = parts
        deadline = time.monotonic() + DOWNLOAD_SECONDS
        files: list[bytes] = []
        pixels = 0
        for number, part in enumerate(parts):
            with self._naming(number):
                files.append(read_source(part.source, self._domains, deadline))
                pixels += count_pixels(files[-1])
                if pixels > MAX_TOTAL_PIXELS:
                    raise ValueError(f"brings the conversation to over {MAX_TOTAL_PIXELS} pixels")
                if sum(map(len, files)) > MAX_TOTAL_BYTES:
                    raise ValueError(f"brings the conversation to over {MAX_TOTAL_BYTES} bytes")
        for number, data in enumerate(files):
            with self._naming(number):
                layout = self.processor.layout(upright_size(data))
                self._images.append(_Image(data, layout, self._salt))

    def texts(self, image: int) -> Sequence[str]:
        """Return the text before, between and after an image's tiles."""
        return self._images[image].layout.texts

    def place(self, image: int, tile: int, start: int) -> int:
        """Note where a tile's tokens start in the prompt, and count them."""
        self._placed.append((image, tile, start))
        rows, columns = self._grid(image)
        return rows * columns

    def tiles(self) -> list[Tile]:
        tiles = []
        for number, tile, start in self._placed:
            image = self._images[number]
            with self._naming(number):
                digest = _cut(self.processor, image)[tile][1]
            pixels = partial(_pixels, self.processor, image, tile)
            tiles.append(Tile(start, *self._grid(number), digest, pixels))
        return tiles

    def _grid(self, image: int) -> tuple[int, int]:
        return self.processor.grid(self._images[image].layout.tile)

    @contextmanager
    def _naming(self, number: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            path = self._parts[number].path
            name = f"{path}: the image" if path else f"Image {number + 1} of the conversation"
            raise RequestError(f"{name} {error}.", "messages") from None


@lru_cache(_KEPT_IMAGES)
def _cut(processor: ImageProcessor, image: _Image) -> list[tuple[np.ndarray, bytes]]:
    tiles = processor.cut(decode(image.data), image.layout)
    return [(tile, pixels_digest(tile)) for tile in tiles]


def _pixels(processor: ImageProcessor, image: _Image, tile: int) -> np.ndarray:
    return _cut(processor, image)[tile][0]
