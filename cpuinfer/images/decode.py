"""Decodes an image's file to RGB, with Pillow. Faults are ValueErrors that follow its name."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from cpuinfer.images.processor import MAX_ASPECT_RATIO
from cpuinfer.images.resize import Size

MAX_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF's orientations that swap height and width.
_TOO_LARGE = f"has over {MAX_PIXELS} pixels"

_at_once = threading.Semaphore(2)  # It bounds the memory that decoding takes.


def count_pixels(data: bytes) -> int:
    """Read only the header."""
    with _opened(data) as image:
        return image.width * image.height


def upright_size(data: bytes) -> Size:
    with _at_once, _opened(data) as image:
        if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
            return Size(image.width, image.height)
        return Size(image.height, image.width)


def decode(data: bytes) -> np.ndarray:
    """Return the first frame, upright and on white, as [row][column][channel]."""
    with _at_once, _opened(data) as image:
        return np.asarray(_as_rgb(image))


def as_png(image: Image.Image) -> bytes:
    """Return a file that decodes to this image's pixels."""
    file = io.BytesIO()
    Image.fromarray(np.asarray(_as_rgb(image))).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _as_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    with _explaining_errors():
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"has one side over {MAX_ASPECT_RATIO} times as long as the other")
    with image, _explaining_errors():
        yield image


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError("is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise ValueError(f"is damaged ({str(error)[:200]})") from None
