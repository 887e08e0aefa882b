"""The metadata of architectures that only attend, under the keys of their families' configs."""

from cpuinfer.checkpoint.gguf.config import (
    FULL,
    SLIDING,
    Config,
    ConfigReader,
    experts,
    original_length,
    rope_scaling,
    ropes_by_kind,
    windows,
)


def llama(s: ConfigReader) -> Config:
    if s.size("expert_count", 0):
        return {"model_type": "mixtral", **experts(s)}
    return {"mlp_bias": s.has("ffn_up.bias")}


def mistral3(s: ConfigReader) -> Config:
    if not s.keys.get("attention.temperature_scale"):
        return {"model_type": "llama"}
    rope = s.given(
        llama_4_scaling_beta="attention.temperature_scale",
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
    )
    rope |= {"mscale": 1.0, "original_max_position_embeddings": original_length(s)}
    return {"rope_scaling": rope}


def smollm3(s: ConfigReader) -> Config:
    key = "attention.rope_pattern"
    return {"no_rope_layers": s.sizes(key)} if s.keys.get(key) else {}


def phi3(s: ConfigReader) -> Config:
    return {"original_max_position_embeddings": original_length(s)}


def gpt2(s: ConfigReader) -> Config:
    return s.given(
        n_positions="context_length",
        n_embd="embedding_length",
        n_layer="block_count",
        n_head="attention.head_count",
        n_inner="feed_forward_length",
        layer_norm_epsilon="attention.layer_norm_epsilon",
    )


def qwen_moe(s: ConfigReader) -> Config:
    shared = s.size("expert_shared_feed_forward_length", 0) or s.size("feed_forward_length", 0)
    return {**experts(s), "shared_expert_intermediate_size": shared}


def qwen2_moe(s: ConfigReader) -> Config:
    return {**qwen_moe(s), "norm_topk_prob": False}


def _gemma(s: ConfigReader, period: int, largest: int) -> Config:
    """The 27B models, which have `largest` layers, scale their queries in their own way."""
    usual = s.size("embedding_length") // s.size("attention.head_count")
    return {
        **windows(s, period),
        **s.given(rope_local_base_freq="rope.freq_base_swa"),
        **{key: s.keys.get(key) for key in ("attn_logit_softcapping", "final_logit_softcapping")},
        "query_pre_attn_scalar": usual if s.layers == largest else s.size("attention.key_length"),
    }


def gemma2(s: ConfigReader) -> Config:
    return {**_gemma(s, 2, 46), "sliding_window": s.size("attention.sliding_window", 4096)}


def gemma3(s: ConfigReader) -> Config:
    return _gemma(s, 6, 62)


def gemma4(s: ConfigReader) -> Config:
    kinds = windows(s, 6)
    sizes = {FULL: s.size("attention.key_length"), SLIDING: s.size("attention.key_length_swa")}
    heads, widths = s.sizes("attention.head_count_kv"), s.sizes("feed_forward_length")
    shared = s.size("attention.shared_kv_layers", 0)
    owners = enumerate(kinds["layer_types"][: s.layers - shared])
    values = [f"blk.{layer}.attn_v.weight" in s.store for layer, kind in owners if kind == FULL]
    return {
        **kinds,
        **experts(s),
        "enable_moe_block": s.size("expert_count", 0) > 0,
        "rope_parameters": ropes_by_kind(s),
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


def gpt_oss(s: ConfigReader) -> Config:
    config = {**experts(s), **windows(s, 2)}
    if rope_scaling(s, s.size("attention.key_length") // 2)["rope_type"] == "yarn":
        config["rope_scaling"] = {"truncate": s.keys.flag("rope.scaling.yarn_truncate")}
    return config


def granite(s: ConfigReader) -> Config:
    multipliers = s.given(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    s.keys.number("attention.scale")  # Without it, transformers and llama.cpp differ.
    return {**multipliers, **experts(s), "mlp_bias": s.has("ffn_up.bias")}


def glm4(s: ConfigReader) -> Config:
    s.keys.refuse("rope.dimension_sections")  # The converter orders such models' rows otherwise.
    return {}


def _deepseek_experts(s: ConfigReader) -> Config:
    """Only a router with a sigmoid has corrections, and older files say no more."""
    usual = 2 if s.has("exp_probs_b.bias") else 1
    scoring = s.keys.choice("expert_gating_func", 1, 2, default=usual)
    return {
        **experts(s),
        "scoring_func": "sigmoid" if scoring == 2 else "softmax",
        "n_shared_experts": s.size("expert_shared_count", 0),
        "first_k_dense_replace": s.size("leading_dense_block_count", 0),
    }


def glm4_moe(s: ConfigReader) -> Config:
    return {**_deepseek_experts(s), "use_qk_norm": s.has("attn_q_norm.weight")}


def deepseek(s: ConfigReader) -> Config:
    s.keys.refuse("attention.temperature_scale")
    suffix = "_mla" if s.has("attn_k_b.weight") else ""  # Older files have whole heads.
    turned, config = s.size("rope.dimension_count"), _deepseek_experts(s)
    if config["scoring_func"] == "softmax":
        config |= {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    weight = 10 * s.keys.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
    if weight and rope_scaling(s, turned // 2)["rope_type"] == "yarn":
        config["rope_scaling"] = {"mscale": weight, "mscale_all_dim": weight}
    return {
        **config,
        "norm_topk_prob": s.keys.flag("expert_weights_norm"),
        "q_lora_rank": s.size("attention.q_lora_rank", 0),
        "kv_lora_rank": s.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": s.size("attention.key_length" + suffix) - turned,
        "qk_rope_head_dim": turned,
        "v_head_dim": s.size("attention.value_length" + suffix),
        "partial_rotary_factor": 1,
    }
