"""SigLIP, the tower of SmolVLM and Gemma 3: LayerNorms and biases over learned positions."""

from dataclasses import replace

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    read_activation,
    read_layer_count,
    read_plain_attention,
)
from cpuinfer.checkpoint.config.names import TensorNames, named
from cpuinfer.checkpoint.towers.config import framed, read_pixels
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.norms import Normalize
from cpuinfer.model.blocks.pooling import Dense
from cpuinfer.model.blocks.vision import Positions, Projector
from cpuinfer.model.spec import Block
from cpuinfer.model.tower import TowerSpec

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
LAYER = {
    "attention_norm": "layer_norm1",
    **{role: f"self_attn.{role}_proj" for role in "qkv"},
    "o": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}


def names(start: str) -> TensorNames:
    outside = {
        "patches": "embeddings.patch_embedding",
        "positions": "embeddings.position_embedding",
        "last_norm": "post_layernorm",
    }
    return {**named(start, outside), **named(start + "encoder.layers.{layer}.", LAYER)}


def read_spec(
    vision: ConfigFields, images: ConfigFields, merge: int, *projector: Block
) -> TowerSpec:
    hidden, patch = vision.integer("hidden_size"), vision.integer("patch_size")
    side, rest = divmod(vision.integer("image_size"), patch)
    if rest or not merge or side % merge:
        raise vision.invalid("image_size", "a whole number of tokens")
    attention = read_plain_attention(vision, "hidden_size", "num_attention_heads", bias=True)
    activation = read_activation(vision, "hidden_act")
    mlp = Mlp(vision.integer("intermediate_size"), activation, gated=False, bias=True)
    pixels = read_pixels(images, patch, "tcyx")
    layer = (replace(attention, bidirectional=True), mlp)
    layers = framed(
        (pixels, Dense("patches", pixels.width, hidden), Positions(side)),
        [layer] * read_layer_count(vision, "num_hidden_layers"),
        (Normalize("last_norm"), Projector(projector)),
    )
    return TowerSpec(0, hidden, layers, vision.number("layer_norm_eps"), "layer", merge=merge)
