"""Qwen's towers take an image whole, with RoPE by row and column, and give its decoder M-RoPE.

Qwen2.5-VL's attends in windows. Later ones add learned positions, and Qwen3-VL's middle layers feed
the decoder's first ones (deepstack).
"""

import math
from dataclasses import dataclass, replace

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    read_activation,
    read_layer_count,
    read_plain_attention,
    rope_fields,
)
from cpuinfer.checkpoint.config.names import GATE_UP, QKV, TensorName, named
from cpuinfer.checkpoint.towers.config import (
    DEFAULT_NORMALIZATION,
    TowerConfig,
    TowerSettings,
    axes,
    framed,
    read_pixels,
    read_resample,
    with_axial_rope,
)
from cpuinfer.images.processor import MAX_ASPECT_RATIO, ImageLayout, ImageProcessor
from cpuinfer.images.resize import BICUBIC, Size
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.norms import Normalize
from cpuinfer.model.blocks.pooling import Dense
from cpuinfer.model.blocks.sparse import SparseAttention
from cpuinfer.model.blocks.vision import MergePatches, Positions, Projector, TowerNorm
from cpuinfer.model.spec import ImageRows, Layer
from cpuinfer.model.tower import TowerSpec

_BLOCK = "visual.blocks.{layer}."
_MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
_SHARED_NAMES = {
    **named("visual.", {"patches": "patch_embed.proj", "positions": "pos_embed"}),
    **named(_BLOCK, {"attention_norm": "norm1", "o": "attn.proj", "mlp_norm": "norm2"}),
    **dict.fromkeys(QKV, (TensorName(_BLOCK + "attn.qkv", QKV),)),
}
_QWEN2_5_NAMES = {
    **_SHARED_NAMES,
    **named(_BLOCK, {role: f"mlp.{role}_proj" for role in (*GATE_UP, "down")}),
    **named("visual.merger.", {"last_norm": "ln_q", "merger_up": "mlp.0", "merger_down": "mlp.2"}),
}
_QWEN3_NAMES = {
    **_SHARED_NAMES,
    **named(_BLOCK, {"up": "mlp.linear_fc1", "down": "mlp.linear_fc2"}),
    **named("visual.merger.", {f"merger_{part}": _MERGER[part] for part in ("up", "down")}),
    **named("visual.merger.", {"last_norm": "norm"}),
}
_SHARED = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN2_5 = _SHARED | {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "hidden_act": "silu",
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_QWEN3 = _SHARED | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "num_position_embeddings": 2304,
}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_EPS = 1e-6
# Releases allow 16,384 tokens an image, whose tower takes 16 times the attention of these.
_USUAL_MOST_TOKENS = 4096


@dataclass(frozen=True)
class QwenProcessor(ImageProcessor):
    placeholder = "<|image_pad|>"
    marker = f"<|vision_start|>{placeholder}<|vision_end|>"

    least_pixels: int
    most_pixels: int

    @property
    def most_tile_tokens(self) -> int:
        least, most = (n // self.token_size**2 for n in (self.least_pixels, self.most_pixels))
        return max(most, 2 * least + MAX_ASPECT_RATIO)  # Sides may be rounded up.

    def layout(self, size: Size) -> ImageLayout:
        unit, area = self.token_size, size.height * size.width
        sides = [round(side / unit) * unit for side in size]
        if math.prod(sides) > self.most_pixels:
            excess = math.sqrt(area / self.most_pixels)
            sides = [max(math.floor(side / excess / unit), 1) * unit for side in size]
        elif math.prod(sides) < self.least_pixels:
            growth = math.sqrt(self.least_pixels / area)
            sides = [math.ceil(side * growth / unit) * unit for side in size]
        return ImageLayout((Size(*sides),), Size(*sides), (*self.marker.split(self.placeholder),))


def read_qwen2_5(settings: TowerSettings) -> TowerConfig:
    vision = settings.config.section("vision_config").with_defaults(_QWEN2_5)
    attention = _attention(vision)
    mlp = Mlp(vision.integer("intermediate_size"), read_activation(vision, "hidden_act"), bias=True)
    whole = vision.items("fullatt_block_indexes", int)
    layers: list[Layer] = [
        (replace(attention, in_windows=layer not in whole), mlp)
        for layer in range(read_layer_count(vision, "depth"))
    ]
    settings = settings._replace(images=settings.images.with_defaults(_CLIP))
    pairs, sections = _sections(settings, [16, 24, 24])
    if sum(sections) != pairs:
        raise settings.config.invalid("mrope_section", f"sections of the {pairs} pairs of RoPE")
    rope_axes = tuple(axis for axis, count in enumerate(sections) for _ in range(count))
    spec = _spec(settings, vision, layers, ImageRows(rope_axes=rope_axes))
    window = vision.integer("window_size", minimum=spec.token_size) // spec.token_size
    processor = _processor(settings, spec, 56**2, 1280 * 28**2)
    return TowerConfig(replace(spec, window=window), processor, _QWEN2_5_NAMES)


def read_qwen3(settings: TowerSettings) -> TowerConfig:
    vision = settings.config.section("vision_config").with_defaults(_QWEN3)
    vision = vision.with_defaults({"deepstack_visual_indexes": [8, 16, 24]})
    deepstack = vision.items("deepstack_visual_indexes", int)
    depth = read_layer_count(vision, "depth")
    if deepstack != sorted(set(deepstack) & set(range(depth))):
        raise vision.invalid("deepstack_visual_indexes", f"ascending layers, below {depth}")
    return _qwen3(settings, deepstack, [24, 20, 20])


def read_qwen3_5(settings: TowerSettings) -> TowerConfig:
    return _qwen3(settings, [], [11, 11, 10])


def _qwen3(settings: TowerSettings, deepstack: list[int], usual: list[int]) -> TowerConfig:
    vision = settings.config.section("vision_config").with_defaults(_QWEN3)
    activation = read_activation(vision, "hidden_act")
    mlp = Mlp(vision.integer("intermediate_size"), activation, gated=False, bias=True)
    layers: list[Layer] = [(_attention(vision), mlp)] * read_layer_count(vision, "depth")
    layers[0] = (Positions(math.isqrt(vision.integer("num_position_embeddings"))), *layers[0])
    names, parts = dict(_QWEN3_NAMES), 1 + len(deepstack)
    for index, layer in enumerate(deepstack):
        role = f"deepstack{index}"
        merge, up, down = _merger(settings, vision, role)
        norm = TowerNorm(f"{role}_norm", up.inputs, _EPS, centered=True)
        layers[layer] += (Projector((merge, norm, up, down), 1 + index, parts),)
        modules = {f"{role}_{part}": module for part, module in _MERGER.items()}
        names |= named(f"visual.deepstack_merger_list.{index}.", modules)

    settings = settings._replace(images=settings.images.with_defaults(DEFAULT_NORMALIZATION))
    pairs, sections = _sections(settings, usual)
    rope_axes = tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(pairs))
    bundles = (block.indexer.bundle for block in settings.text.blocks(SparseAttention))
    spec = _spec(settings, vision, layers, ImageRows(parts, rope_axes, bundle=next(bundles, 1)))
    processor = _processor(settings, spec, 256**2, 4096**2)
    return TowerConfig(replace(spec, norm="layer"), processor, names)


def _attention(vision: ConfigFields) -> Attention:
    attention = read_plain_attention(vision, "hidden_size", "num_heads", bias=True)
    return with_axial_rope(replace(attention, bidirectional=True), vision, 10000.0)


def _merger(
    settings: TowerSettings, vision: ConfigFields, role: str
) -> tuple[MergePatches, Dense, Dense]:
    merge = vision.integer("spatial_merge_size")
    width = vision.integer("hidden_size") * merge**2
    up = Dense(f"{role}_up", width, width, activation="gelu")
    return MergePatches(merge), up, Dense(f"{role}_down", width, settings.text.hidden_size)


def _spec(
    settings: TowerSettings, vision: ConfigFields, layers: list[Layer], rows: ImageRows
) -> TowerSpec:
    hidden, frames = vision.integer("hidden_size"), vision.integer("temporal_patch_size")
    pixels = read_pixels(settings.images, vision.integer("patch_size"), "ctyx", frames)
    # Of these towers, those with learned positions have a bias here.
    patches = Dense("patches", pixels.width, hidden, bias=isinstance(layers[0][0], Positions))
    merger = Projector(_merger(settings, vision, "merger"), parts=rows.depth)
    return TowerSpec(
        0,
        hidden,
        framed((pixels, patches), layers, (Normalize("last_norm"), merger)),
        _EPS,
        merge=vision.integer("spatial_merge_size"),
        rope_axes=axes(_attention(vision), 0, 1),
        rows=rows,
    )


def _sections(settings: TowerSettings, usual: list[int]) -> tuple[int, list[int]]:
    """Return the decoder's pairs of RoPE, and how many M-RoPE gives to each axis."""
    config, text = settings.config, settings.text
    attentions = text.blocks(Attention) + [each.attention for each in text.blocks(SparseAttention)]
    pairs = max((len(each.rope.frequencies) for each in attentions if each.rope), default=0)
    for holder in (config.section("text_config"), config):
        if sections := rope_fields(holder).items("mrope_section", int):
            if len(sections) != 3 or min(sections) < 0:
                raise rope_fields(holder).invalid("mrope_section", "three counts")
            return pairs, sections
    return pairs, usual


def _processor(settings: TowerSettings, spec: TowerSpec, least: int, most: int) -> QwenProcessor:
    images, size, token = settings.images, settings.images.section("size"), spec.token_size**2
    least = images.integer("min_pixels", size.integer("shortest_edge", least))
    most = images.integer("max_pixels", size.integer("longest_edge", most))
    most = min(most, _USUAL_MOST_TOKENS * token)
    if settings.max_tokens:
        most = settings.max_tokens * token
    return QwenProcessor(read_resample(images, BICUBIC), spec.token_size, min(least, most), most)
