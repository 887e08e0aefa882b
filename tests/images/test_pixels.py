"""Decoding and resizing, against Pillow and transformers."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers import Idefics3ImageProcessorPil
from transformers.image_utils import load_image

from cpuinfer.images import known_answers
from cpuinfer.images.decode import decode, upright_size
from cpuinfer.images.resize import BICUBIC, BILINEAR, LANCZOS, Size, resize
from cpuinfer.model.weights.synthetic import synthetic_pixels
from tests.checkpoint.checks import refused
from tests.images.checkpoints import picture, saved


@pytest.mark.parametrize("method", [LANCZOS, BILINEAR, BICUBIC])
def test_resizing_gives_pillows_pixels(method):
    random = np.random.default_rng(0)
    for seed, (height, width, *size) in enumerate(random.integers(1, 300, (40, 4)).tolist()):
        pixels = synthetic_pixels(seed, height, width)
        across = Image.fromarray(pixels).resize((size[1], height), method)
        expected = across.resize(size[::-1], method)  # Pillow 13 may choose the other order.
        np.testing.assert_array_equal(resize(pixels, Size(*size), method), expected)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *((mode, "PNG") for mode in ("RGB", "L", "1", "P", "I;16")),
        *((mode, "JPEG") for mode in ("RGB", "L", "CMYK")),
        *(("RGB", format) for format in ("WEBP", "GIF")),
    ],
)
def test_every_kind_of_file_is_read_as_transformers_reads_it(mode, format):
    data = saved(picture(40, 30).convert("L" if mode == "I;16" else mode).convert(mode), format)
    np.testing.assert_array_equal(decode(data), load_image(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(picture(40, 30), "JPEG", exif=exif)
    expected = np.asarray(load_image(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(decode(data), expected)
    assert upright_size(data) == expected.shape[:2]


def test_what_is_transparent_lies_on_white():
    image = picture(40, 30)
    image.putalpha(picture(40, 30, seed=1).convert("L"))
    np.testing.assert_array_equal(
        decode(saved(image)), Idefics3ImageProcessorPil().convert_to_rgb(image)
    )


def test_a_decoder_that_gives_other_pixels_stops_the_start(monkeypatch):
    known_answers.check_decoding()
    monkeypatch.setattr(known_answers, "decode", lambda file: decode(file) ^ 1)
    with refused("Pillow", "JPEG", "--language-model-only"):
        known_answers.check_decoding()
