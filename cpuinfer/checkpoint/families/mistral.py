"""Mistral, a Llama with windows, and Mixtral, which adds experts."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    Multimodal,
    read_decoder,
    with_windows,
)
from cpuinfer.checkpoint.config.moe import expert_names, with_experts
from cpuinfer.checkpoint.families import llama

_DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_MISTRAL = _DEFAULTS | {"sliding_window": 4096}
_MIXTRAL = _DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_MIXTRAL_NAMES = {**llama.NAMES, **expert_names("block_sparse_moe", "w1", "w3", "w2")}


def _mistral(config: ConfigFields, max_len: int | None) -> ModelConfig:
    return with_windows(read_decoder(config, max_len), config)


def _mixtral(config: ConfigFields, max_len: int | None) -> ModelConfig:
    return with_experts(_mistral(config, max_len), config, "num_local_experts")


FAMILIES = {
    "mistral": Family(_mistral, llama.NAMES, _MISTRAL, {"mistral3": Multimodal(tied=True)}),
    "ministral": Family(_mistral, llama.NAMES, _MISTRAL),
    "mixtral": Family(_mixtral, _MIXTRAL_NAMES, _MIXTRAL),
}
