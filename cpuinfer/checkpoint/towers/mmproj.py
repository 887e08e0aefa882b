"""Translates a GGUF projector (mmproj) into a family's settings, and names its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.names import QKV, TensorName, named
from cpuinfer.checkpoint.files.stored import DiskArray, TensorFiles
from cpuinfer.checkpoint.gguf.config import Config
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.checkpoint.towers.config import TowerConfig, TowerSettings
from cpuinfer.errors import CpuinferError
from cpuinfer.model.blocks.clipped import BOUNDS
from cpuinfer.model.blocks.layer_inputs import LayerInputs
from cpuinfer.model.blocks.vision import Pixels, Positions
from cpuinfer.model.spec import Block

_BLOCK = "v.blk.{layer}."
_PATCHES = "v.patch_embd.weight"
_OUTSIDE = {
    "patches": "v.patch_embd",
    "positions": "v.position_embd",
    "last_norm": "v.post_ln",
    "merger_up": "mm.0",
    "merger_down": "mm.2",
    "projection_norm": "mm.soft_emb_norm",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
    "pixels_norm": "v.patch_norm.1",
    "patches_norm": "v.patch_norm.2",
    "positions_norm": "v.patch_norm.3",
}
_NORMS = {
    "attention_norm": "ln1",
    "mlp_norm": "ln2",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "attention_output_norm": "attn_post_norm",
    "mlp_output_norm": "ffn_post_norm",
}
_DEEPSTACK = {"norm": "norm", "up": "fc1", "down": "fc2"}


class _File(NamedTuple):
    keys: ConfigFields  # Those below `clip.vision.`.
    tensors: TensorFiles
    text: Checkpoint


def _siglip(file: _File) -> Config:
    return {"scale_factor": file.keys.integer("projector.scale_factor", 2)}


def _gemma3(file: _File) -> Config:
    side = file.keys.integer("image_size") // file.keys.integer("patch_size")
    return {"mm_tokens_per_image": (side // file.keys.integer("projector.scale_factor", 4)) ** 2}


def _qwen(file: _File) -> Config:
    keys, text = file.keys, file.text
    depth, period = keys.integer("block_count"), keys.integer("n_wa_pattern", 1)
    deepstack = keys.items("is_deepstack_layers", bool)
    vision = {
        "depth": depth,
        "num_heads": keys.integer("attention.head_count"),
        "spatial_merge_size": keys.integer("spatial_merge_size", 2),
        "window_size": keys.integer("window_size", 112),
        "fullatt_block_indexes": [*range(period - 1, depth, period)],
        "num_position_embeddings": (keys.integer("image_size") // keys.integer("patch_size")) ** 2,
        "deepstack_visual_indexes": [layer for layer, feeds in enumerate(deepstack) if feeds],
    }
    sections = text.config.items(f"{text.architecture}.rope.dimension_sections", int)
    return {"vision_config": vision, "rope_scaling": {"mrope_section": sections[:3]}}


def _gemma4(file: _File) -> Config:
    keys, text = file.keys, file.text
    heads, hidden = (
        keys.integer("attention.head_count", minimum=0),
        keys.integer("embedding_length"),
    )
    positions = file.tensors["v.position_embd.weight"].shape[-2:][0]
    vision = {
        "pooling_kernel_size": keys.integer("projector.scale_factor", 3),
        "rms_norm_eps": keys.get("attention.layer_norm_epsilon"),
        "num_key_value_heads": heads,
        "head_dim": hidden // max(heads, 1),
        "mm_embed_dim": hidden,
        **dict.fromkeys(("position_embedding_size", "mm_posemb_size"), positions),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in file.tensors,
        "standardize": "v.std_bias" in file.tensors,
    }
    # No file says which models are causal. Those released are the ones with per-layer inputs.
    text_config = {
        "use_bidirectional_attention": not text.spec.blocks(LayerInputs),
        "pad_token_id": text.config.get("tokenizer.ggml.padding_token_id"),
    }
    return {"vision_config": vision, "text_config": text_config}


class _Projector(NamedTuple):
    model_type: str
    read: Callable[[_File], Config]
    architectures: tuple[str, ...]  # Of the models that it goes with.


_PROJECTORS = {
    "idefics3": _Projector("idefics3", _siglip, ("llama",)),
    "qwen2.5vl_merger": _Projector("qwen2_5_vl", _qwen, ("qwen2vl",)),
    "qwen3vl_merger": _Projector(
        "qwen3_vl", _qwen, ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp")
    ),
    "gemma3": _Projector("gemma3", _gemma3, ("gemma3",)),
    "gemma4v": _Projector("gemma4", _gemma4, ("gemma4",)),
    "gemma4uv": _Projector("gemma4_unified", _gemma4, ("gemma4",)),
}


def may_have_projector(text: Checkpoint) -> bool:
    if text.architecture == "llama":
        return "<image>" in text.config.items("tokenizer.ggml.tokens", str)
    return any(text.architecture in each.architectures for each in _PROJECTORS.values())


def read_settings(
    metadata: ConfigFields, stored: Mapping[str, DiskArray], text: Checkpoint, tokens: int | None
) -> tuple[str, TowerSettings]:
    """Return the original model's `model_type`, and its settings as transformers has them."""
    if metadata.get("general.architecture") != "clip":
        raise CpuinferError(f"{metadata.file} is not a vision projector (mmproj)")
    prefix = "clip.vision."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items()}
    keys = ConfigFields(values, metadata.file, prefix)
    kind = keys.choice("projector_type", *_PROJECTORS, default=keys.get("clip.projector_type"))
    projector = _PROJECTORS[kind]
    if text.architecture not in projector.architectures:
        raise CpuinferError(f"{metadata.file} is a projector for {kind}, not {text.architecture}")
    store = TensorFiles(stored, metadata.file)
    config = projector.read(_File(keys, store, text))
    vision = {
        "hidden_size": keys.get("embedding_length"),
        "intermediate_size": _inner_size(keys, stored),
        "num_hidden_layers": keys.get("block_count"),
        "num_attention_heads": keys.get("attention.head_count"),
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon"),
        **{key: keys.get(key) for key in ("image_size", "patch_size")},
    }
    config["vision_config"] = vision | config.get("vision_config", {})
    images = {
        **{key: keys.get(key) for key in ("image_mean", "image_std")},
        "size": {"longest_edge": keys.get("preproc_image_size")},
    }
    config_fields, image_fields = (ConfigFields(each, metadata.file) for each in (config, images))
    return projector.model_type, TowerSettings(config_fields, image_fields, text.spec, tokens)


def _inner_size(keys: ConfigFields, stored: Mapping[str, DiskArray]) -> int | None:
    """Read the MLP's width from its tensors, since early converters wrote a wrong one."""
    names = ("v.blk.0.ffn_up.weight", "v.blk.0.ffn_down.weight")
    return max((stored[name].shape[0] for name in names if name in stored), default=None)


def as_converted(config: TowerConfig, stored: Mapping[str, DiskArray]) -> TowerConfig:
    """Give a family's tower the names and the layouts that llama.cpp's converter writes."""

    def converted(block: Block) -> Block:
        if isinstance(block, Positions) and block.layout == "alternating":
            return replace(block, layout="stacked")
        return replace(block, order="tcyx") if isinstance(block, Pixels) else block

    spec = config.spec
    layers = tuple(tuple(map(converted, layer)) for layer in spec.layers)
    products = {role: f"attn_{role}" for role in QKV} | {"o": "attn_out", "gate": "ffn_gate"}
    products |= {"up": "ffn_up", "down": "ffn_down"}
    up = stored.get("v.blk.0.ffn_up.weight")
    if up and up.shape[0] < stored.get("v.blk.0.ffn_down.weight", up).shape[0]:  # An early file.
        products |= {"up": "ffn_down", "down": "ffn_up"}
    bounds = {
        f"{role}_{end}": f"{module}.{end}" for role, module in products.items() for end in BOUNDS
    }
    modules = {**named("", _OUTSIDE), **named(_BLOCK, products | bounds | _NORMS)}
    modules["projection"] = (TensorName("mm.input_projection"), TensorName("mm.model.fc"))

    names: dict[str, tuple[TensorName, ...]] = {}
    for role, (own, *_) in config.names.items():
        layout = own._replace(fused=())
        if role.startswith("deepstack"):
            module = "v.deepstack.{layer}." + _DEEPSTACK[role.partition("_")[2]]
            names[role] = (layout._replace(module=module),)
        else:
            names[role] = tuple(layout._replace(module=name.module) for name in modules[role])
        if role in QKV:
            names[role] += (layout._replace(module=_BLOCK + "attn_qkv", fused=QKV),)
    return TowerConfig(replace(spec, layers=layers), config.processor, names)


@dataclass(frozen=True)
class _TwoFrames(DiskArray):
    """A matrix whose second half of inputs is a tensor of its own."""

    first: DiskArray
    second: DiskArray

    def rows(self, start: int, stop: int) -> np.ndarray:
        return np.hstack([self.first.rows(start, stop), self.second.rows(start, stop)])


def with_joined_frames(stored: dict[str, DiskArray]) -> dict[str, DiskArray]:
    if _PATCHES not in stored or f"{_PATCHES}.1" not in stored:
        return stored
    first = stored[_PATCHES]
    second = stored[f"{_PATCHES}.1"].expect(first.shape, first.dtype)
    fields = vars(replace(first, shape=(first.shape[0], 2 * first.shape[-1])))
    return stored | {_PATCHES: _TwoFrames(**fields, first=first, second=second)}
