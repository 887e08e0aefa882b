"""LFM2 and LFM3: short convolutions in most layers, and attention in the rest."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    Multimodal,
    layer_types,
    read_decoder,
    read_head_rope,
    read_layer_count,
    rope_fields,
)
from cpuinfer.checkpoint.config.moe import EXPERT_GATE_UP, with_experts
from cpuinfer.checkpoint.config.names import TensorName, TensorNames, in_layer
from cpuinfer.checkpoint.config.rope import rope_type
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import Router
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.short_conv import CONV_INPUTS, ShortConv

_STACKED = in_layer("feed_forward.experts.gate_up_proj", EXPERT_GATE_UP, stacked=True)
_NAMES: TensorNames = {
    **llama.NAMES,
    **dict.fromkeys(("attention_norm", "mixer_norm"), in_layer("operator_norm")),
    **dict.fromkeys(("attention_output_norm", "mixer_output_norm"), in_layer("post_operator_norm")),
    **dict.fromkeys(CONV_INPUTS, in_layer("conv.in_proj", CONV_INPUTS)),
    "convolution": in_layer("conv.conv"),
    "mixer_out": in_layer("conv.out_proj"),
    "attention_gate": in_layer("self_attn.gate_proj") + in_layer("self_attn.g_proj"),
    "mlp_norm": in_layer("ffn_norm"),
    "gate": in_layer("feed_forward.w1"),
    "up": in_layer("feed_forward.w3"),
    "down": in_layer("feed_forward.w2"),
    "mlp_output_norm": in_layer("post_ffn_norm"),
    "final_norm": (TensorName("embedding_norm"),),
}
_LFM2_NAMES: TensorNames = {
    **_NAMES,
    "q_norm": in_layer("self_attn.q_layernorm"),
    "k_norm": in_layer("self_attn.k_layernorm"),
    "o": in_layer("self_attn.out_proj"),
    "router": in_layer("feed_forward.gate"),
    "router_correction": in_layer("feed_forward.expert_bias"),
    "expert_gate": in_layer("feed_forward.experts.{expert}.w1") + _STACKED,
    "expert_up": in_layer("feed_forward.experts.{expert}.w3") + _STACKED,
    "expert_down": in_layer("feed_forward.experts.{expert}.w2")
    + in_layer("feed_forward.experts.down_proj", stacked=True),
}
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 65536,
    "hidden_size": 2048,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "tie_word_embeddings": True,
}
_LFM2 = _DEFAULTS | {
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
_LFM2_MOE = _DEFAULTS | {
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_dense_layers": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "use_expert_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_LFM3 = _DEFAULTS | {
    "vocab_size": 128000,
    "intermediate_size": 7680,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
    "eos_token_id": 124900,
}
_LFM3_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.5,
    },
}


def _read(
    config: ConfigFields, max_len: int | None, kinds: list[str], rope: ConfigFields
) -> ModelConfig:
    values = {"rms_norm_eps": config.number("norm_eps"), "hidden_act": "silu"}
    config = config.with_values(values)
    model = read_decoder(
        config, max_len, rope=rope, partial_rotary=rope_type(rope) == "proportional"
    )
    conv = ShortConv(config.integer("conv_L_cache"), config.flag("conv_bias"))
    model = model.swap_blocks(Attention, lambda _: conv, lambda layer: kinds[layer] == "conv")
    return model.amend_blocks(Attention, head_norms=True)


def _lfm2_layers(config: ConfigFields, max_len: int | None) -> ModelConfig:
    count = read_layer_count(config, "num_hidden_layers")
    listed = config.get("full_attn_idxs") is not None
    full = config.items("full_attn_idxs", int) if listed else range(count)
    kinds = layer_types(config, count, "conv", "full_attention")
    kinds = kinds or ["full_attention" if layer in full else "conv" for layer in range(count)]
    model = _read(config, max_len, kinds, rope_fields(config))
    return model.amend(tied=config.flag("tie_embedding", model.spec.tied))


def _lfm2(config: ConfigFields, max_len: int | None) -> ModelConfig:
    size = config.integer("block_ff_dim", config.integer("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim"):
        size = int(2 * size / 3)
        if config.get("block_ffn_dim_multiplier") is not None:
            size = int(config.number("block_ffn_dim_multiplier") * size)
            size += -size % config.integer("block_multiple_of")
    return _lfm2_layers(config, max_len).amend_blocks(Mlp, size=size)


def _lfm2_moe(config: ConfigFields, max_len: int | None) -> ModelConfig:
    dense = config.integer("num_dense_layers", minimum=0)
    corrected = config.flag("use_expert_bias")
    scale = config.number("routed_scaling_factor")
    return with_experts(
        _lfm2_layers(config, max_len),
        config,
        "num_experts",
        lambda layer: layer >= dense,
        size=config.integer("moe_intermediate_size"),
        normalize=config.flag("norm_topk_prob"),
        router=Router(sigmoid=True, corrected=corrected, epsilon=1e-6, scale=scale),
    )


def _lfm3_rope(config: ConfigFields, kind: str) -> ConfigFields:
    rope = config.section("rope_parameters").with_defaults(_LFM3_ROPES).section(kind)
    if rope_type(rope) == "default" and rope.get("partial_rotary_factor", 1) != 1:
        # The first releases' own code reads it so. transformers ignores the factor.
        return rope.with_values({"rope_type": "proportional"})
    return rope


def _lfm3(config: ConfigFields, max_len: int | None) -> ModelConfig:
    count = read_layer_count(config, "num_hidden_layers")
    usual = ["conv", *["conv", "full_attention", "conv", "sliding_attention"] * count][:count]
    kinds = layer_types(config, count, "conv", *_LFM3_ROPES) or usual
    model = _read(config, max_len, kinds, _lfm3_rope(config, "full_attention"))
    size = config.integer(
        "head_dim", model.spec.hidden_size // config.integer("num_attention_heads")
    )
    for kind in _LFM3_ROPES.keys() & kinds:
        rope = read_head_rope(config, _lfm3_rope(config, kind), size, max_len)
        window = config.integer("sliding_window") if kind == "sliding_attention" else 0
        layers = {layer for layer in range(count) if kinds[layer] == kind}
        model = model.amend_blocks(Attention, layers.__contains__, rope=rope, window=window)
    bias = config.flag("attention_bias")
    gate = 1 if config.flag("use_attention_gate") else 0
    model = model.amend_blocks(Attention, qkv_bias=bias, output_bias=bias, gate_size=gate)
    for block in (Attention, ShortConv, Mlp):
        model = model.amend_blocks(block, output_norm=config.flag("use_sandwich_norm"))
    return model


FAMILIES = {
    "lfm2": Family(_lfm2, _LFM2_NAMES, _LFM2, {"lfm2_vl": Multimodal(tied=True)}),
    "lfm2_moe": Family(_lfm2_moe, _LFM2_NAMES, _LFM2_MOE),
    "lfm3": Family(_lfm3, _NAMES, _LFM3, {"lfm3_vl": Multimodal(tied=True)}),
}
