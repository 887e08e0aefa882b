"""llama.cpp's architectures, each as the config of a family.

A setting that the converter drops is what llama.cpp assumes for it.
"""

from collections.abc import Callable
from typing import NamedTuple

from cpuinfer.checkpoint.gguf import names
from cpuinfer.checkpoint.gguf.config import Config, Source, original_length, rope_scaling
from cpuinfer.checkpoint.names import Names

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Architecture(NamedTuple):
    model_type: str
    names: Names = names.PLAIN
    read: Callable[[Source], Config] = lambda _: {}  # Its own keys, `model_type` among them.
    tiled: bool = False  # See `DeltaNet.tiled`.


def _experts(s: Source) -> Config:
    """Under the keys of every family."""
    if not (count := s.size("expert_count", 0)):
        return {"num_local_experts": 0}
    size = s.size("expert_feed_forward_length", 0) or s.size("feed_forward_length")
    return {
        **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), count),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), s.size("expert_used_count")),
        "moe_intermediate_size": size,
        "norm_topk_prob": s.keys.flag("expert_weights_norm", True),
        "routed_scaling_factor": s.keys.number("expert_weights_scale", 1),
        "n_group": s.size("expert_group_count", 0) or 1,
        "topk_group": s.size("expert_group_used_count", 0) or 1,
    }


def _windows(s: Source, period: int) -> Config:
    """The last layer of each period sees everything, unless the file lists the layers."""
    key = "attention.sliding_window_pattern"
    sliding = s.sizes(key, period)
    if type(s.keys.get(key)) is not list:
        sliding = [not own or (layer + 1) % own for layer, own in enumerate(sliding)]
    return {"layer_types": [_SLIDING if slides else _FULL for slides in sliding]}


def _mixers(s: Source, other: str) -> Config:
    """A layer without KV heads has the `other` kind."""
    return {"layer_types": [_FULL if n else other for n in s.sizes("attention.head_count_kv")]}


def _llama(s: Source) -> Config:
    if s.size("expert_count", 0):
        return {"model_type": "mixtral", **_experts(s)}
    return {"mlp_bias": s.has("ffn_up.bias")}


def _mistral3(s: Source) -> Config:
    if not s.keys.get("attention.temperature_scale"):
        return {"model_type": "llama"}
    rope = s.given(
        llama_4_scaling_beta="attention.temperature_scale",
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
    )
    rope |= {"mscale": 1.0, "original_max_position_embeddings": original_length(s)}
    return {"rope_scaling": rope}


def _smollm3(s: Source) -> Config:
    key = "attention.rope_pattern"
    return {"no_rope_layers": s.sizes(key)} if s.keys.get(key) else {}


def _phi3(s: Source) -> Config:
    return {"original_max_position_embeddings": original_length(s)}


def _gpt2(s: Source) -> Config:
    return s.given(
        n_positions="context_length",
        n_embd="embedding_length",
        n_layer="block_count",
        n_head="attention.head_count",
        n_inner="feed_forward_length",
        layer_norm_epsilon="attention.layer_norm_epsilon",
    )


def _qwen_moe(s: Source) -> Config:
    shared = s.size("expert_shared_feed_forward_length", 0) or s.size("feed_forward_length", 0)
    return {**_experts(s), "shared_expert_intermediate_size": shared}


def _qwen2_moe(s: Source) -> Config:
    return {**_qwen_moe(s), "norm_topk_prob": False}


def _qwen3_5(s: Source) -> Config:
    heads, key = s.size("ssm.time_step_rank"), "attention.recurrent_layers"
    listed = s.sizes(key) if s.keys.get(key) else []
    return {
        **_qwen_moe(s),
        "layer_types": ["linear_attention" if recurrent else _FULL for recurrent in listed],
        "full_attention_interval": s.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": s.size("ssm.conv_kernel"),
        "linear_key_head_dim": s.size("ssm.state_size"),
        "linear_num_key_heads": s.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": s.size("ssm.inner_size") / heads,
    }


def _gemma(s: Source, period: int, largest: int) -> Config:
    """The 27B models, which have `largest` layers, scale their queries in their own way."""
    usual = s.size("embedding_length") // s.size("attention.head_count")
    return {
        **_windows(s, period),
        **s.given(rope_local_base_freq="rope.freq_base_swa"),
        **{key: s.keys.get(key) for key in ("attn_logit_softcapping", "final_logit_softcapping")},
        "query_pre_attn_scalar": usual if s.layers == largest else s.size("attention.key_length"),
    }


def _gemma2(s: Source) -> Config:
    return {**_gemma(s, 2, 46), "sliding_window": s.size("attention.sliding_window", 4096)}


def _gemma4(s: Source) -> Config:
    kinds, full_size = _windows(s, 6), s.size("attention.key_length")
    divisors = s.divisors("rope_freqs", full_size // 2)  # 1 for the pairs that turn, else 1e30.
    turned = sum(divisor == 1 for divisor in divisors)
    if not all(divisor > 1e20 for divisor in divisors[turned:]):
        raise s.keys.unsupported("rope.freq_base", "with this rope_freqs.weight")
    full = {"rope_type": "proportional", "rope_theta": s.keys.number("rope.freq_base")}
    full["partial_rotary_factor"] = min((2 * turned + 1) / full_size, 1)  # It is rounded down.
    sizes = {_FULL: full_size, _SLIDING: s.size("attention.key_length_swa")}
    heads, widths = s.sizes("attention.head_count_kv"), s.sizes("feed_forward_length")
    shared = s.size("attention.shared_kv_layers", 0)
    owners = enumerate(kinds["layer_types"][: s.layers - shared])
    values = [f"blk.{layer}.attn_v.weight" in s.store for layer, kind in owners if kind == _FULL]
    return {
        **kinds,
        **_experts(s),
        "enable_moe_block": s.size("expert_count", 0) > 0,
        "rope_parameters": {
            _FULL: full,
            _SLIDING: {"rope_theta": s.keys.number("rope.freq_base_swa", 1e4)},
        },
        "num_key_value_heads": heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": heads[layer]}
            for layer, kind in enumerate(kinds["layer_types"])
        },
        "attention_k_eq_v": not all(values),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": s.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": s.store["token_embd.weight"].shape[0],
        **s.given(final_logit_softcapping="final_logit_softcapping"),
    }


def _gpt_oss(s: Source) -> Config:
    config = {**_experts(s), **_windows(s, 2)}
    if rope_scaling(s, s.size("attention.key_length") // 2)["rope_type"] == "yarn":
        config["rope_scaling"] = {"truncate": s.keys.flag("rope.scaling.yarn_truncate")}
    return config


def _granite(s: Source) -> Config:
    multipliers = s.given(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    s.keys.number("attention.scale")  # Without it, transformers and llama.cpp differ.
    return {**multipliers, **_experts(s), "mlp_bias": s.has("ffn_up.bias")}


def _granite_hybrid(s: Source) -> Config:
    return {
        **_granite(s),
        **_mixers(s, "mamba"),
        "shared_intermediate_size": s.size("expert_shared_feed_forward_length"),
        "position_embedding_type": "rope" if s.keys.flag("rope.scaling.finetuned", True) else None,
        "mamba_expand": s.size("ssm.inner_size") / s.size("embedding_length"),
        "mamba_n_heads": s.size("ssm.time_step_rank"),
        "mamba_n_groups": s.size("ssm.group_count"),
        "mamba_d_state": s.size("ssm.state_size"),
        "mamba_d_conv": s.size("ssm.conv_kernel"),
        "mamba_conv_bias": s.has("ssm_conv1d.bias"),
    }


def _nemotron(s: Source) -> Config:
    other = "moe" if s.size("expert_count", 0) else "mlp"
    sizes = zip(s.sizes("feed_forward_length"), _mixers(s, "mamba")["layer_types"], strict=True)
    heads = s.size("ssm.time_step_rank")
    return {
        **_experts(s),
        "layer_types": [other if width else kind for width, kind in sizes],
        **s.given(layer_norm_epsilon="attention.layer_norm_epsilon"),
        **s.given(layer_norm_epsilon="attention.layer_norm_rms_epsilon"),
        "moe_shared_expert_intermediate_size": s.size("expert_shared_feed_forward_length", 0),
        "mamba_num_heads": heads,
        "mamba_head_dim": s.size("ssm.inner_size") / heads,
        "n_groups": s.size("ssm.group_count"),
        "ssm_state_size": s.size("ssm.state_size"),
        "conv_kernel": s.size("ssm.conv_kernel"),
        "use_conv_bias": s.has("ssm_conv1d.bias"),
    }


def _lfm2(s: Source) -> Config:
    s.keys.refuse("attention.sliding_window")
    return {
        **_experts(s),
        **_mixers(s, "conv"),
        "norm_eps": s.keys.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": s.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": s.size("leading_dense_block_count", 0),
        "use_expert_bias": s.has("exp_probs_b.bias"),
    }


def _glm4(s: Source) -> Config:
    s.keys.refuse("rope.dimension_sections")  # The converter orders such models' rows otherwise.
    return {}


def _glm4_moe(s: Source) -> Config:
    return {
        **_experts(s),
        "use_qk_norm": s.has("attn_q_norm.weight"),
        "n_shared_experts": s.size("expert_shared_count", 0),
        "first_k_dense_replace": s.size("leading_dense_block_count", 0),
    }


ARCHITECTURES = {
    "llama": Architecture("llama", names.PAIRED, _llama),
    "mistral3": Architecture("ministral3", names.PAIRED, _mistral3),
    "smollm3": Architecture("smollm3", names.PAIRED, _smollm3),
    "phi3": Architecture("phi3", names.PHI3, _phi3),
    "gpt2": Architecture("gpt2", read=_gpt2),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", read=_qwen2_moe),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", read=_qwen_moe),
    "qwen3next": Architecture("qwen3_next", names.QWEN3_5, _qwen3_5),
    "qwen35": Architecture("qwen3_5_text", names.QWEN3_5, _qwen3_5, tiled=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", names.QWEN3_5, _qwen3_5, tiled=True),
    "gemma": Architecture("gemma"),
    "gemma2": Architecture("gemma2", read=_gemma2),
    "gemma3": Architecture("gemma3_text", read=lambda s: _gemma(s, 6, 62)),
    "gemma4": Architecture("gemma4_text", names.GEMMA4, _gemma4),
    "gpt-oss": Architecture("gpt_oss", names.POST_NORM, _gpt_oss),
    "granite": Architecture("granite", names.PAIRED, _granite),
    "granitemoe": Architecture("granitemoe", names.PAIRED, _granite),
    "granitehybrid": Architecture("granitemoehybrid", names.PAIRED, _granite_hybrid),
    "nemotron_h": Architecture("nemotron_h", names.NEMOTRON, _nemotron),
    "nemotron_h_moe": Architecture("nemotron_h", names.NEMOTRON, _nemotron),
    "lfm2": Architecture("lfm2", names.LFM2, _lfm2),
    "lfm2moe": Architecture("lfm2_moe", names.LFM2, _lfm2),
    "glm4": Architecture("glm4", names.GLM4, _glm4),
    "glm4moe": Architecture("glm4_moe", names.POST_NORM, _glm4_moe),
}
