"""Qwen3-Next and Qwen3.5: Gated DeltaNet in three layers of four, and attention with a gate."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    Multimodal,
    layer_types,
    read_decoder,
    with_attention_bias,
)
from cpuinfer.checkpoint.config.moe import QWEN_NAMES, with_qwen_experts
from cpuinfer.checkpoint.config.names import TensorNames, in_layer
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.delta_net import DELTA_QKV, DeltaNet

GATED_Q = ("q", "attention_gate")
QKVZ = (*DELTA_QKV, "z")
BETA_DT = ("beta", "dt")
NAMES: TensorNames = {
    **llama.NAMES,
    **QWEN_NAMES,
    **dict.fromkeys(GATED_Q, in_layer("self_attn.q_proj", GATED_Q, by_head=True)),
    "mixer_norm": in_layer("input_layernorm"),
    **dict.fromkeys(DELTA_QKV, in_layer("linear_attn.in_proj_qkv", DELTA_QKV)),
    "z": in_layer("linear_attn.in_proj_z"),
    "beta": in_layer("linear_attn.in_proj_b"),
    "dt": in_layer("linear_attn.in_proj_a"),
    "convolution": in_layer("linear_attn.conv1d"),
    "dt_bias": in_layer("linear_attn.dt_bias"),
    "log_rate": in_layer("linear_attn.A_log"),
    "state_norm": in_layer("linear_attn.norm"),
    "mixer_out": in_layer("linear_attn.out_proj"),
}
_NEXT_NAMES: TensorNames = {
    **NAMES,
    **dict.fromkeys(QKVZ, in_layer("linear_attn.in_proj_qkvz", QKVZ, by_head=True)),
    **dict.fromkeys(BETA_DT, in_layer("linear_attn.in_proj_ba", BETA_DT, by_head=True)),
}
DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "eos_token_id": None,
}
MOE_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_NEXT = MOE_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}


def read_hybrid(config: ConfigFields, max_len: int | None, *attention_types: str) -> ModelConfig:
    config.choice("hidden_act", "silu", "swish")  # The convolution has it too.
    config.choice("attn_output_gate", True, default=True)
    model = read_decoder(config, max_len, partial_rotary=True).amend(norm_offset=1.0)
    size = model.spec.blocks(Attention)[0].head_size
    model = model.amend_blocks(Attention, head_norms=True, gate_size=size)

    keys, values = (config.integer(f"linear_num_{kind}_heads") for kind in ("key", "value"))
    if values % keys:
        raise config.invalid("linear_num_key_heads", f"a divisor of the {values} value heads")
    key_size, value_size = (config.integer(f"linear_{kind}_head_dim") for kind in ("key", "value"))
    delta = DeltaNet(keys, values, key_size, value_size, config.integer("linear_conv_kernel_dim"))
    kinds = layer_types(config, len(model.spec.layers), "linear_attention", *attention_types)
    period = config.integer("full_attention_interval")
    return with_attention_bias(model, config).swap_blocks(
        Attention,
        lambda _: delta,
        lambda layer: kinds[layer] == "linear_attention" if kinds else (layer + 1) % period,
    )


def _dense(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.choice("output_gate_type", "silu", "swish", default="silu")
    return read_hybrid(config, max_len, "full_attention")


def _next(config: ConfigFields, max_len: int | None) -> ModelConfig:
    return with_qwen_experts(_dense(config, max_len), config)


def _moe(config: ConfigFields, max_len: int | None) -> ModelConfig:
    return _next(config.with_values({"norm_topk_prob": True}), max_len)


FAMILIES = {
    "qwen3_next": Family(_next, _NEXT_NAMES, _NEXT),
    "qwen3_5_text": Family(_dense, NAMES, DEFAULTS, {"qwen3_5": Multimodal()}),
    "qwen3_5_moe_text": Family(_moe, NAMES, MOE_DEFAULTS, {"qwen3_5_moe": Multimodal()}),
}
