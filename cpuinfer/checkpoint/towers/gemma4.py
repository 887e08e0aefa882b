"""Gemma 4 fills a budget of tokens with an image. The unified model has no tower's layers."""

import math
from dataclasses import dataclass, replace

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import read_layer_count
from cpuinfer.checkpoint.config.names import GATE_UP, QKV, TensorName, named
from cpuinfer.checkpoint.towers.config import (
    TowerConfig,
    TowerSettings,
    axes,
    framed,
    read_pixels,
    read_resample,
    with_axial_rope,
)
from cpuinfer.images.processor import ImageLayout, ImageProcessor
from cpuinfer.images.resize import BICUBIC, Size
from cpuinfer.model.blocks.attention import Attention, ValueSpec
from cpuinfer.model.blocks.clipped import BOUNDS, ClippedAttention, ClippedMlp
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.pooling import Dense
from cpuinfer.model.blocks.vision import (
    LearnedStatistics,
    MergePatches,
    Positions,
    Projector,
    TowerNorm,
)
from cpuinfer.model.spec import ImageRows
from cpuinfer.model.tower import TowerSpec

_LAYER = "vision_tower.encoder.layers.{layer}."
_PRODUCTS = {
    **{role: f"self_attn.{role}_proj" for role in (*QKV, "o")},
    **{role: f"mlp.{role}_proj" for role in (*GATE_UP, "down")},
}
_NORMS = {
    "attention_norm": "input_layernorm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_NAMES = {
    **named("vision_tower.patch_embedder.", {"patches": "input_proj"}),
    **named("vision_tower.patch_embedder.", {"positions": "position_embedding_table"}),
    **named("vision_tower.", {"std_bias": "std_bias", "std_scale": "std_scale"}),
    **named("embed_vision.", {"projection": "embedding_projection"}),
    **named(_LAYER, _NORMS | {role: f"{module}.linear" for role, module in _PRODUCTS.items()}),
    **named(
        _LAYER, {f"{r}_{bound}": f"{m}.{bound}" for r, m in _PRODUCTS.items() for bound in BOUNDS}
    ),
    **{r: (TensorName(f"{_LAYER}{_PRODUCTS[r]}.linear", rope_by_halves=True),) for r in "qk"},
    **{
        f"{r}_norm": (TensorName(f"{_LAYER}self_attn.{r}_norm", rope_by_halves=True),) for r in "qk"
    },
}
_UNIFIED_MODULES = {
    "pixels_norm": "patch_ln1",
    "patches": "patch_dense",
    "patches_norm": "patch_ln2",
    "positions": "pos_embedding",
    "positions_norm": "pos_norm",
}
_UNIFIED_NAMES = {
    **{
        role: (TensorName(f"vision_embedder.{module}"), TensorName(f"embed_vision.{module}"))
        for role, module in _UNIFIED_MODULES.items()
    },
    "projection": (
        *_NAMES["projection"],
        TensorName("embed_vision.multimodal_embedder.embedding_projection"),
    ),
}
_SHARED = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_TOWER = _SHARED | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "position_embedding_size": 10240,
}
_UNIFIED = _SHARED | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True)
class Gemma4Processor(ImageProcessor):
    marker = placeholder = "<|image|>"

    tokens: int

    @property
    def most_tile_tokens(self) -> int:
        return self.tokens

    def layout(self, size: Size) -> ImageLayout:
        unit = self.token_size
        factor = math.sqrt(self.tokens * unit**2 / (size.height * size.width))
        sides = [math.floor(factor * side / unit) for side in size]
        if 0 in sides:
            long = min(max(size) // min(size), self.tokens)
            sides = [1, long] if size.width > size.height else [long, 1]
        fitted = Size(*(side * unit for side in sides))
        return ImageLayout((fitted,), fitted, ("<|image>", "<image|>"))


def read(settings: TowerSettings) -> TowerConfig:
    vision = settings.config.section("vision_config").with_defaults(_TOWER)
    vision.choice("hidden_activation", "gelu_pytorch_tanh", default="gelu_pytorch_tanh")
    hidden, eps = vision.integer("hidden_size"), vision.number("rms_norm_eps")
    merge, clipped = vision.integer("pooling_kernel_size"), vision.flag("use_clipped_linears")
    heads, kv_heads = (vision.integer(f"num_{kind}_heads") for kind in ("attention", "key_value"))
    if heads % kv_heads:
        raise vision.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    attention = (ClippedAttention if clipped else Attention)(
        heads, kv_heads, vision.integer("head_dim"), 1.0, None, head_norms=True, output_norm=True,
        values=ValueSpec(normed=True), bidirectional=True,
    )  # fmt: skip
    attention = with_axial_rope(attention, vision, 100.0)
    size = vision.integer("intermediate_size")
    mlp = (ClippedMlp if clipped else Mlp)(size, "gelu_tanh", output_norm=True)

    pixels = read_pixels(_images(settings), vision.integer("patch_size"), "tyxc")
    pixels = replace(  # The model itself maps them on, from [0, 1] to [-1, 1].
        pixels,
        mean=tuple(m + d / 2 for m, d in zip(pixels.mean, pixels.deviation, strict=True)),
        deviation=tuple(deviation / 2 for deviation in pixels.deviation),
    )
    positions = Positions(vision.integer("position_embedding_size"), "stacked")
    projector = (
        MergePatches(merge, math.sqrt(hidden) / merge**2),
        *([LearnedStatistics()] if vision.flag("standardize") else []),
        *_projection(settings, hidden, eps),
    )
    layers = framed(
        (pixels, Dense("patches", pixels.width, hidden, bias=False), positions),
        [(attention, mlp)] * read_layer_count(vision, "num_hidden_layers"),
        (Projector(projector),),
    )
    spec = TowerSpec(
        0, hidden, layers, eps, merge=merge, rope_axes=axes(attention, 1, 0), rows=_rows(settings)
    )
    return TowerConfig(spec, _processor(settings, spec, positions.side // merge), _NAMES)


def read_unified(settings: TowerSettings) -> TowerConfig:
    vision = settings.config.section("vision_config").with_defaults(_UNIFIED)
    hidden, eps = vision.integer("mm_embed_dim"), vision.number("rms_norm_eps")
    size = vision.integer("patch_size") * vision.integer("pooling_kernel_size")
    pixels = read_pixels(_images(settings), size, "tyxc")
    positions = Positions(vision.integer("mm_posemb_size"), "alternating")
    blocks = (
        pixels,
        TowerNorm("pixels_norm", pixels.width, _LAYER_NORM_EPS, centered=True),
        Dense("patches", pixels.width, hidden),
        TowerNorm("patches_norm", hidden, _LAYER_NORM_EPS, centered=True),
        positions,
        TowerNorm("positions_norm", hidden, _LAYER_NORM_EPS, centered=True),
        Projector(_projection(settings, hidden, eps)),
    )
    spec = TowerSpec(0, hidden, (blocks,), eps, rows=_rows(settings))
    return TowerConfig(spec, _processor(settings, spec, positions.side), _UNIFIED_NAMES)


def _images(settings: TowerSettings) -> ConfigFields:
    return settings.images.with_defaults({"do_normalize": False})


def _projection(settings: TowerSettings, width: int, eps: float) -> tuple[TowerNorm, Dense]:
    projection = Dense("projection", width, settings.text.hidden_size, bias=False)
    return TowerNorm(None, width, eps), projection


def _rows(settings: TowerSettings) -> ImageRows:
    text = settings.config.section("text_config")
    return ImageRows(
        bidirectional="sliding" if text.get("use_bidirectional_attention") else "none",
        pad_token=text.integer("pad_token_id", 0, minimum=0) % settings.text.vocab_size,
    )


def _processor(settings: TowerSettings, spec: TowerSpec, longest_side: int) -> Gemma4Processor:
    """`longest_side` is the most tokens in a line that have learned positions."""
    tokens = settings.max_tokens or settings.images.integer("max_soft_tokens", 280)
    method = read_resample(settings.images, BICUBIC)
    return Gemma4Processor(method, spec.token_size, min(tokens, longest_side))
