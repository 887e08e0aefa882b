"""Defines a family of vision towers, and reads the settings that most of them share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.names import TensorNames
from cpuinfer.checkpoint.config.rope import read_rope
from cpuinfer.images.processor import ImageProcessor
from cpuinfer.images.resize import BICUBIC, BILINEAR, LANCZOS
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.vision import Pixels
from cpuinfer.model.spec import Layer, ModelSpec
from cpuinfer.model.tower import TowerSpec

MOST_TILE_PATCHES = 2**18
DEFAULT_NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class TowerSettings(NamedTuple):
    config: ConfigFields  # The whole model's.
    images: ConfigFields  # Its preprocessor's.
    text: ModelSpec
    max_tokens: int | None  # --image-max-tokens


class TowerConfig(NamedTuple):
    spec: TowerSpec
    processor: ImageProcessor
    names: TensorNames
    renamed: Callable[[str], str] = str  # From a stored tensor's name to one that `names` have.


TowerFamily = Callable[[TowerSettings], TowerConfig]


def framed(first: Layer, layers: Sequence[Layer], last: Layer) -> tuple[Layer, ...]:
    """Put blocks at the start of the first layer, and at the end of the last."""
    *earlier, final = (*first, *layers[0]), *layers[1:]
    return (*earlier, (*final, *last))


def read_pixels(images: ConfigFields, size: int, order: str, frames: int = 1) -> Pixels:
    scale = images.number("rescale_factor", 1 / 255) if images.flag("do_rescale", True) else 1.0
    if not images.flag("do_normalize", True):
        return Pixels(size, order, scale, (0.0,) * 3, (1.0,) * 3, frames)
    means = images.get("image_mean")
    mean = [0, 0, 0] if means == [0, 0, 0] else images.numbers("image_mean", 3)
    deviation = images.numbers("image_std", 3)
    return Pixels(size, order, scale, (*map(float, mean),), (*map(float, deviation),), frames)


def read_resample(images: ConfigFields, default: int) -> int:
    images.choice("do_resize", True, default=True)
    return int(images.choice("resample", LANCZOS, BILINEAR, BICUBIC, default=default))


def with_axial_rope(attention: Attention, vision: ConfigFields, theta: float) -> Attention:
    """Give attention RoPE whose first half of pairs follows one axis, and the second the other."""
    given = vision.section("rope_parameters")
    given.choice("rope_type", "axial", "default", default="axial")
    fields = replace(given, values={"rope_theta": given.get("rope_theta", theta)})
    half = read_rope(fields, attention.head_size // 2, 2, 2)
    return replace(attention, rope=replace(half, frequencies=half.frequencies * 2))


def axes(attention: Attention, first: int, second: int) -> tuple[int, ...]:
    pairs = attention.head_size // 4
    return (first,) * pairs + (second,) * pairs
