"""GLM-4.5 to 4.7: RoPE on half of each head, and DeepSeek V3's experts."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig, read_decoder
from cpuinfer.checkpoint.config.moe import (
    DEEPSEEK_NAMES,
    sigmoid_router,
    with_deepseek_experts,
)
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention

_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_routed_experts": 128,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "eos_token_id": None,
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = read_decoder(config, max_len, partial_rotary=True).amend_blocks(
        Attention, qkv_bias=config.flag("attention_bias"), head_norms=config.flag("use_qk_norm")
    )
    return with_deepseek_experts(model, config, sigmoid_router(config))


FAMILIES = {"glm4_moe": Family(_read, {**llama.NAMES, **DEEPSEEK_NAMES}, _DEFAULTS)}
