"""GLM-4: RoPE on adjacent pairs of half a head, and a fused MLP; from 0414 on, output norms."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig, read_decoder
from cpuinfer.checkpoint.config.names import GATE_UP, TensorNames, in_layer
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.mlp import Mlp

_NAMES: TensorNames = {
    **llama.NAMES,
    **{role: in_layer(f"self_attn.{role}_proj", rope_interleaved=True) for role in ("q", "k")},
    "attention_output_norm": in_layer("post_self_attn_layernorm"),
    **dict.fromkeys(GATE_UP, in_layer("mlp.gate_up_proj", GATE_UP)),
    "mlp_output_norm": in_layer("post_mlp_layernorm"),
}
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151552,
    "intermediate_size": 13696,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1.5625e-7,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "eos_token_id": [151329, 151336, 151338],
}


def _glm(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = read_decoder(config, max_len, partial_rotary=True)
    return model.amend_blocks(Attention, qkv_bias=config.flag("attention_bias"))


def _glm4(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = _glm(config, max_len).amend_blocks(Attention, output_norm=True)
    return model.amend_blocks(Mlp, output_norm=True)


FAMILIES = {"glm": Family(_glm, _NAMES, _DEFAULTS), "glm4": Family(_glm4, _NAMES, _DEFAULTS)}
