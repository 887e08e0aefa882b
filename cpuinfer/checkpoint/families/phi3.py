"""Phi-3: a Mistral with fused matrices, whose RoPE may rotate a part of each head."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    read_decoder,
    rope_fields,
    with_windows,
)
from cpuinfer.checkpoint.config.names import GATE_UP, QKV, TensorNames, in_layer
from cpuinfer.checkpoint.families import llama

_NAMES: TensorNames = {
    **llama.NAMES,
    **dict.fromkeys(QKV, in_layer("self_attn.qkv_proj", QKV)),
    **dict.fromkeys(GATE_UP, in_layer("mlp.gate_up_proj", GATE_UP)),
}
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 32000,
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    rope = rope_fields(config)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # longrope's earlier names
        rope = rope.with_values({"rope_type": "longrope"})
    return with_windows(read_decoder(config, max_len, rope=rope, partial_rotary=True), config)


FAMILIES = {"phi3": Family(_read, _NAMES, _DEFAULTS)}
