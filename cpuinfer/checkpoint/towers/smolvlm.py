"""SmolVLM and Idefics3: square tiles and a view of the whole, whose patches are concatenated."""

import math
from dataclasses import dataclass

from cpuinfer.checkpoint.config.names import named
from cpuinfer.checkpoint.towers import siglip
from cpuinfer.checkpoint.towers.config import (
    DEFAULT_NORMALIZATION,
    TowerConfig,
    TowerSettings,
    read_resample,
)
from cpuinfer.images.processor import ImageLayout, ImageProcessor
from cpuinfer.images.resize import LANCZOS, Size
from cpuinfer.model.blocks.pooling import Dense
from cpuinfer.model.blocks.vision import MergePatches

_NAMES = {
    **siglip.names("vision_model."),
    **named("connector.", {"projection": "modality_projection.proj"}),
}
_DEFAULTS = siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_AROUND = "<fake_token_around_image>"
_WHOLE = f"{_AROUND}<global-img>"
_LONGEST_EDGE = 4096


@dataclass(frozen=True)
class SmolVlmProcessor(ImageProcessor):
    marker = placeholder = "<image>"

    tile_size: int
    longest_edge: int
    splits: bool

    @property
    def most_tile_tokens(self) -> int:
        return (self.tile_size // self.token_size) ** 2

    def layout(self, size: Size) -> ImageLayout:
        tile = Size(self.tile_size, self.tile_size)
        short = _short_side(size, self.longest_edge)
        scaled = _like(size, self.longest_edge, max(short + short % 2, 1))
        long = self._whole_tiles(max(scaled))
        tiled = _like(scaled, long, self._whole_tiles(_short_side(scaled, long)))
        if not self.splits or tiled == tile:
            return ImageLayout((scaled, tile), tile, (_WHOLE, _AROUND))
        texts = [
            ("\n" if row and not column else "") + f"{_AROUND}<row_{row + 1}_col_{column + 1}>"
            for row in range(tiled.height // self.tile_size)
            for column in range(tiled.width // self.tile_size)
        ]
        return ImageLayout((scaled, tiled), tile, (*texts, f"\n\n{_WHOLE}", _AROUND))

    def _whole_tiles(self, side: int) -> int:
        return max(math.ceil(side / self.tile_size), 1) * self.tile_size


def _short_side(size: Size, long: int) -> int:
    """Scale the shorter side, with transformers' roundings."""
    ratio = size.width / size.height
    return int(long / ratio if size.width >= size.height else long * ratio)


def _like(size: Size, long: int, short: int) -> Size:
    return Size(short, long) if size.width >= size.height else Size(long, short)


def read(settings: TowerSettings) -> TowerConfig:
    vision = settings.config.section("vision_config").with_defaults(_DEFAULTS)
    images = settings.images.with_defaults(DEFAULT_NORMALIZATION)
    merge = settings.config.integer("scale_factor", 2)
    width = vision.integer("hidden_size") * merge**2
    projection = Dense("projection", width, settings.text.hidden_size, bias=False)
    spec = siglip.read_spec(vision, images, merge, MergePatches(merge), projection)

    tile = vision.integer("image_size")
    images.section("max_image_size").choice("longest_edge", tile, default=tile)
    edge = images.section("size").integer("longest_edge", 4 * tile)
    if settings.max_tokens:
        tiles = settings.max_tokens // (tile // spec.token_size) ** 2
        edge = max(math.isqrt(max(tiles - 1, 0)), 1) * tile
    splits = images.flag("do_image_splitting", True)
    method = read_resample(images, LANCZOS)
    processor = SmolVlmProcessor(method, spec.token_size, tile, min(edge, _LONGEST_EDGE), splits)
    return TowerConfig(spec, processor, _NAMES)
