"""GPT-2: learned positions, LayerNorm, biases throughout and an MLP without a gate."""

from dataclasses import replace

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

_NAMES: TensorNames = {
    "embedding": (TensorName("wte"),),
    "positions": (TensorName("wpe"),),
    "attention_norm": (TensorName("h.{layer}.ln_1"),),
    **dict.fromkeys(QKV, (TensorName("h.{layer}.attn.c_attn", QKV, transposed=True),)),
    "o": (TensorName("h.{layer}.attn.c_proj", transposed=True),),
    "mlp_norm": (TensorName("h.{layer}.ln_2"),),
    "up": (TensorName("h.{layer}.mlp.c_fc", transposed=True),),
    "down": (TensorName("h.{layer}.mlp.c_proj", transposed=True),),
    "final_norm": (TensorName("ln_f"),),
}
_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
    "eos_token_id": 50256,
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.refuse("scale_attn_by_inverse_layer_idx")
    hidden, positions = config.integer("n_embd"), config.integer("n_positions", minimum=2)
    attention = read_plain_attention(config, "n_embd", "n_head", bias=True)
    if not config.flag("scale_attn_weights"):
        attention = replace(attention, scale=1.0)
    activation = read_activation(config, "activation_function")
    mlp = Mlp(config.integer("n_inner", 4 * hidden), activation, gated=False, bias=True)
    spec = ModelSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        layers=((attention, mlp),) * read_layer_count(config, "n_layer"),
        norm_eps=config.number("layer_norm_epsilon"),
        norm="layer",
        positions=positions,
        tied=config.flag("tie_word_embeddings"),
    )
    return ModelConfig(spec, positions, positions)


FAMILIES = {"gpt2": Family(_read, _NAMES, _DEFAULTS)}
