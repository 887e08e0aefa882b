"""Llama 3.2 Vision: an image lies on a canvas of squares, to which the decoder cross-attends."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cpuinfer.checkpoint.config.model_config import (
    read_activation,
    read_layer_count,
    read_plain_attention,
)
from cpuinfer.checkpoint.config.names import named
from cpuinfer.checkpoint.towers import siglip
from cpuinfer.checkpoint.towers.config import (
    DEFAULT_NORMALIZATION,
    TowerConfig,
    TowerSettings,
    framed,
    read_pixels,
    read_resample,
)
from cpuinfer.images.processor import ImageLayout, ImageProcessor
from cpuinfer.images.resize import BILINEAR, Size
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.canvas import Canvas, ClearBlanks, Collect, SquarePositions, arrangements
from cpuinfer.model.blocks.cross import Gated
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.pooling import Dense
from cpuinfer.model.blocks.vision import Projector, TowerNorm
from cpuinfer.model.spec import ImageRows, Layer
from cpuinfer.model.tower import TowerSpec

_OUTSIDE = {
    "patches": "patch_embedding",
    "class": "class_embedding",
    "positions": "gated_positional_embedding.embedding",
    "square_positions": "gated_positional_embedding.tile_embedding",
    "positions_gate": "gated_positional_embedding.gate",
    "squares_before": "pre_tile_positional_embedding.embedding",
    "squares_before_gate": "pre_tile_positional_embedding.gate",
    "squares_after": "post_tile_positional_embedding.embedding",
    "squares_after_gate": "post_tile_positional_embedding.gate",
    "first_norm": "layernorm_pre",
    "middle_norm": "layernorm_post",
}
_LAYER = siglip.LAYER | {
    "attention_norm": "input_layernorm",
    "o": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "attention_weight": "gate_attn",
    "mlp_weight": "gate_ffn",
}
_NAMES = {
    **named("vision_model.", _OUTSIDE),
    **named("vision_model.transformer.layers.{layer}.", _LAYER),
    **named("", {"projection": "multi_modal_projector"}),
}
_DEFAULTS = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_global_layers": 8,
    "attention_heads": 16,
    "hidden_act": "gelu",
    "image_size": 448,
    "patch_size": 14,
    "norm_eps": 1e-5,
    "intermediate_layers_indices": [3, 7, 15, 23, 30],
}
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True)
class MllamaProcessor(ImageProcessor):
    marker = "<|image|>"  # Its id lies beyond the vocabulary.
    placeholder = "<|finetune_right_pad_id|>"

    square: int  # In pixels.
    squares: int

    @property
    def most_tile_tokens(self) -> int:
        return self.grid(Size(self.square, self.squares * self.square))[0]

    def grid(self, tile: Size) -> tuple[int, int]:
        """A square's patches and its class row take places in the context, as does the marker."""
        squares = math.prod(tile) // self.square**2
        rows_per_square = 1 + (self.square // self.token_size) ** 2
        return squares * rows_per_square + 1, 1

    def layout(self, size: Size) -> ImageLayout:
        def misfit(canvas: Size) -> tuple[bool, float, int]:
            scale = min(canvas.height / size.height, canvas.width / size.width)
            return scale < 1, scale if scale >= 1 else -scale, math.prod(canvas)

        canvases = (Size(*(n * self.square for n in each)) for each in arrangements(self.squares))
        canvas = min(canvases, key=misfit)
        height, width = (min(max(a, self.square), b) for a, b in zip(size, canvas, strict=True))
        if width / size.width < height / size.height:
            height = min(math.floor(size.height * (width / size.width)) or 1, height)
        else:
            width = min(math.floor(size.width * (height / size.height)) or 1, width)
        return ImageLayout((Size(height, width),), canvas, ("", ""))

    def cut(self, pixels: np.ndarray, layout: ImageLayout) -> list[np.ndarray]:
        (fitted,) = super().cut(pixels, layout)
        return [np.pad(fitted, [(0, n) for n in np.subtract((*layout.tile, 3), fitted.shape)])]


def read(settings: TowerSettings) -> TowerConfig:
    vision = settings.config.section("vision_config").with_defaults(_DEFAULTS)
    images, text = settings.images.with_defaults(DEFAULT_NORMALIZATION), settings.text
    settings.config.choice("image_token_index", text.vocab_size, default=text.vocab_size)
    hidden, square = vision.integer("hidden_size"), vision.integer("image_size")
    squares = vision.choice("max_num_tiles", 4, default=4)
    images.choice("max_image_tiles", squares, default=squares)
    attention = read_plain_attention(vision, "hidden_size", "attention_heads", bias=False)
    attention = replace(attention, bidirectional=True, in_windows=True)
    activation = read_activation(vision, "hidden_act")
    mlp = Mlp(vision.integer("intermediate_size"), activation, gated=False, bias=True)

    depth = read_layer_count(vision, "num_hidden_layers")
    layers: list[Layer] = [(attention, mlp)] * depth
    collected = vision.items("intermediate_layers_indices", int)
    for index, layer in enumerate(collected):
        if layer not in range(depth):
            raise vision.invalid("intermediate_layers_indices", f"layers below {depth}")
        layers[layer] += (Collect(len(collected), index),)
    layers[-1] += (
        TowerNorm("middle_norm", hidden, _LAYER_NORM_EPS, True),
        SquarePositions(squares),
    )
    gated = Gated(attention, "attention_weight"), Gated(mlp, "mlp_weight")
    layers += [gated] * read_layer_count(vision, "num_global_layers")

    pixels = read_pixels(images, vision.integer("patch_size"), "tcyx")
    first = (
        pixels,
        Dense("patches", pixels.width, hidden, bias=False),
        Canvas(square // pixels.size, squares),
        TowerNorm("first_norm", hidden, _LAYER_NORM_EPS, True),
        ClearBlanks(),
    )
    projection = Dense("projection", (1 + len(collected)) * hidden, text.hidden_size)
    blocks = framed(first, layers, (Projector((Collect(len(collected)), projection)),))
    pairs = max(len(each.rope.frequencies) for each in text.blocks(Attention) if each.rope)
    rows = ImageRows(rope_axes=(0,) * pairs, cross=True)
    spec = TowerSpec(0, hidden, blocks, vision.number("norm_eps"), "layer", rows=rows)
    processor = MllamaProcessor(read_resample(images, BILINEAR), pixels.size, square, squares)
    return TowerConfig(spec, processor, _NAMES, partial(_numbered_on, depth))


def _numbered_on(depth: int, name: str) -> str:
    """Name the gated layers as if they followed the plain ones in one list."""
    pattern = r"global_transformer\.layers\.(\d{1,9})"
    return re.sub(pattern, lambda found: f"transformer.layers.{depth + int(found[1])}", name)
