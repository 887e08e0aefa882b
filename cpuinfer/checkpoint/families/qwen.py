"""Qwen2, with biases on queries, keys and values, and Qwen3, with norms on its heads."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    Multimodal,
    all_layers,
    read_decoder,
    with_attention_bias,
    with_optional_windows,
)
from cpuinfer.checkpoint.config.moe import QWEN_NAMES, with_qwen_experts
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention

_MOE_NAMES = {**llama.NAMES, **QWEN_NAMES}
_QWEN2 = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "eos_token_id": None,
}
_QWEN2_MOE = _QWEN2 | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}
_QWEN3_MOE = _QWEN2 | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
_QWEN2_VL = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
    "eos_token_id": 151645,
}
_QWEN2_MULTIMODAL = {
    "llava_onevision": Multimodal(),
    "internvl": Multimodal(tied=True),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Multimodal(defaults=_QWEN2_VL)),
}
_QWEN3_VL = Multimodal(defaults={"max_position_embeddings": 128000, "rope_theta": 5e5})

_QWEN3_VL_MOE = Multimodal(
    defaults={
        **_QWEN3_VL.defaults,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "num_experts": 60,
        "num_experts_per_tok": 4,
    },
    fixed={"norm_topk_prob": True, "tie_word_embeddings": False},  # The outer config may tie.
)


def _dense(config: ConfigFields, max_len: int | None) -> ModelConfig:
    first = config.integer("max_window_layers", 0, minimum=0)
    return with_optional_windows(
        read_decoder(config, max_len), config, lambda layer: layer >= first
    )


def _qwen2(config: ConfigFields, max_len: int | None) -> ModelConfig:
    return _dense(config, max_len).amend_blocks(Attention, qkv_bias=True)


def _qwen2_moe(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = read_decoder(config, max_len)
    stop = config.integer("max_window_layers", 0, minimum=0)
    model = with_optional_windows(model, config, lambda layer: layer % 2 == 0 and layer < stop)
    model = model.amend_blocks(Attention, qkv_bias=config.flag("qkv_bias", True))
    return with_qwen_experts(model, config)


def _qwen3(config: ConfigFields, max_len: int | None) -> ModelConfig:
    return _with_head_norms(_dense(config, max_len), config)


def _qwen3_moe(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = with_optional_windows(read_decoder(config, max_len), config, all_layers)
    return with_qwen_experts(_with_head_norms(model, config), config, shared=False)


def _with_head_norms(model: ModelConfig, config: ConfigFields) -> ModelConfig:
    return with_attention_bias(model, config).amend_blocks(Attention, head_norms=True)


FAMILIES = {
    "qwen2": Family(_qwen2, llama.NAMES, _QWEN2, _QWEN2_MULTIMODAL),
    "qwen2_moe": Family(_qwen2_moe, _MOE_NAMES, _QWEN2_MOE),
    "qwen3": Family(_qwen3, llama.NAMES, _QWEN2 | {"head_dim": 128}, {"qwen3_vl": _QWEN3_VL}),
    "qwen3_moe": Family(_qwen3_moe, _MOE_NAMES, _QWEN3_MOE, {"qwen3_vl_moe": _QWEN3_VL_MOE}),
}
