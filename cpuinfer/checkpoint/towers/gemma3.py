"""Gemma 3: one square for SigLIP, whose patches are averaged. An image always sees itself."""

import math
from dataclasses import dataclass, replace

from cpuinfer.checkpoint.config.names import TensorName
from cpuinfer.checkpoint.towers import siglip
from cpuinfer.checkpoint.towers.config import (
    DEFAULT_NORMALIZATION,
    TowerConfig,
    TowerSettings,
    read_resample,
)
from cpuinfer.images.processor import ImageLayout, ImageProcessor
from cpuinfer.images.resize import BILINEAR, Size
from cpuinfer.model.blocks.pooling import Dense
from cpuinfer.model.blocks.vision import MergePatches, TowerNorm
from cpuinfer.model.spec import ImageRows

_OLDER = siglip.names("vision_tower.vision_model.")
_NAMES = {
    **{role: _OLDER[role] + newer for role, newer in siglip.names("vision_tower.").items()},
    "projection_norm": (TensorName("multi_modal_projector.mm_soft_emb_norm"),),
    "projection": (
        TensorName("multi_modal_projector.mm_input_projection_weight", transposed=True),
    ),
}


@dataclass(frozen=True)
class Gemma3Processor(ImageProcessor):
    marker = "<start_of_image>"
    placeholder = "<image_soft_token>"

    image_size: int

    @property
    def most_tile_tokens(self) -> int:
        return (self.image_size // self.token_size) ** 2

    def layout(self, size: Size) -> ImageLayout:
        square = Size(self.image_size, self.image_size)
        return ImageLayout((square,), square, (f"\n\n{self.marker}", "<end_of_image>\n\n"))


def read(settings: TowerSettings) -> TowerConfig:
    vision = settings.config.section("vision_config").with_defaults(siglip.DEFAULTS)
    images = settings.images.with_defaults(DEFAULT_NORMALIZATION)
    images.refuse("do_pan_and_scan")
    hidden, size = vision.integer("hidden_size"), vision.integer("image_size")
    tokens_per_side = math.isqrt(settings.config.integer("mm_tokens_per_image", 256))
    merge = size // vision.integer("patch_size") // tokens_per_side
    eps, offset = vision.number("layer_norm_eps"), settings.text.norm_offset
    projector = (
        MergePatches(merge, 1 / max(merge, 1) ** 2),
        TowerNorm("projection_norm", hidden, eps, offset=offset),
        Dense("projection", hidden, settings.text.hidden_size, bias=False),
    )
    spec = siglip.read_spec(vision, images, merge, *projector)
    processor = Gemma3Processor(read_resample(images, BILINEAR), spec.token_size, size)
    return TowerConfig(replace(spec, rows=ImageRows(bidirectional="all")), processor, _NAMES)
