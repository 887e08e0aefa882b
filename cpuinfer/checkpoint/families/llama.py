"""Llama, from which the other families differ."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    Multimodal,
    read_decoder,
    with_attention_bias,
)
from cpuinfer.checkpoint.config.names import GATE_UP, QKV, TensorName, TensorNames, in_layer
from cpuinfer.model.blocks.mlp import Mlp

NAMES: TensorNames = {
    "embedding": (TensorName("embed_tokens"),),
    "attention_norm": in_layer("input_layernorm"),
    **{role: in_layer(f"self_attn.{role}_proj") for role in (*QKV, "o")},
    **{role: in_layer(f"self_attn.{role}") for role in ("q_norm", "k_norm")},
    "mlp_norm": in_layer("post_attention_layernorm"),
    **{role: in_layer(f"mlp.{role}_proj") for role in (*GATE_UP, "down")},
    "final_norm": (TensorName("norm"),),
}
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "eos_token_id": 2,
}


def read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = with_attention_bias(read_decoder(config, max_len), config)
    return model.amend_blocks(Mlp, bias=config.flag("mlp_bias"))


_MULTIMODAL = dict.fromkeys(("llava", "llava_next", "idefics3", "smolvlm"), Multimodal())
FAMILIES = {"llama": Family(read, NAMES, DEFAULTS, _MULTIMODAL)}
