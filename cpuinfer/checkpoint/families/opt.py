"""OPT: GPT-2's arithmetic with ReLU, and two unused positions at the start of its table."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    read_activation,
    read_layer_count,
    read_plain_attention,
)
from cpuinfer.checkpoint.config.names import QKV, TensorName, TensorNames
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.spec import ModelSpec

_MODULES = {
    "embedding": "embed_tokens",
    "positions": "embed_positions",
    "attention_norm": "layers.{layer}.self_attn_layer_norm",
    **{role: f"layers.{{layer}}.self_attn.{role}_proj" for role in QKV},
    "o": "layers.{layer}.self_attn.out_proj",
    "mlp_norm": "layers.{layer}.final_layer_norm",
    "up": "layers.{layer}.fc1",
    "down": "layers.{layer}.fc2",
    "final_norm": "final_layer_norm",
}
_NAMES: TensorNames = {
    role: (TensorName("decoder." + module),) for role, module in _MODULES.items()
}
_DEFAULTS = {
    "vocab_size": 50272,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "ffn_dim": 3072,
    "max_position_embeddings": 2048,
    "num_attention_heads": 12,
    "activation_function": "relu",
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    hidden = config.integer("hidden_size")
    bias = config.flag("enable_bias", True)
    config.refuse("_remove_final_layer_norm")
    config.choice("do_layer_norm_before", True, default=True)
    config.choice("layer_norm_elementwise_affine", True, default=True)
    config.choice("word_embed_proj_dim", hidden, default=hidden)
    attention = read_plain_attention(config, "hidden_size", "num_attention_heads", bias)
    activation = read_activation(config, "activation_function")
    mlp = Mlp(config.integer("ffn_dim"), activation, gated=False, bias=bias)
    positions = config.integer("max_position_embeddings", minimum=2)
    spec = ModelSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        layers=((attention, mlp),) * read_layer_count(config, "num_hidden_layers"),
        norm_eps=1e-5,
        norm="layer",
        positions=positions + 2,
        first_position=2,
        tied=config.flag("tie_word_embeddings"),
    )
    return ModelConfig(spec, positions, positions)


FAMILIES = {"opt": Family(_read, _NAMES, _DEFAULTS)}
