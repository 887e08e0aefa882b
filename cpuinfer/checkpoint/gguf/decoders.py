"""Translates the metadata of attention-only architectures into their families' keys."""

from cpuinfer.checkpoint.gguf.config import (
    FULL,
    SLIDING,
    Config,
    ConfigReader,
    experts,
    original_length,
    rope_by_layer_type,
    rope_scaling,
    windows,
)


def llama(gguf: ConfigReader) -> Config:
    if gguf.size("expert_count", 0):
        return {"model_type": "mixtral", **experts(gguf)}
    return {"mlp_bias": gguf.has("ffn_up.bias")}


def mistral3(gguf: ConfigReader) -> Config:
    if not gguf.keys.get("attention.temperature_scale"):
        return {"model_type": "llama"}
    rope = gguf.given(
        llama_4_scaling_beta="attention.temperature_scale",
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
    )
    rope |= {"mscale": 1.0, "original_max_position_embeddings": original_length(gguf)}
    return {"rope_scaling": rope}


def smollm3(gguf: ConfigReader) -> Config:
    key = "attention.rope_pattern"
    return {"no_rope_layers": gguf.sizes(key)} if gguf.keys.get(key) else {}


def phi3(gguf: ConfigReader) -> Config:
    return {"original_max_position_embeddings": original_length(gguf)}


def gpt2(gguf: ConfigReader) -> Config:
    return gguf.given(
        n_positions="context_length",
        n_embd="embedding_length",
        n_layer="block_count",
        n_head="attention.head_count",
        n_inner="feed_forward_length",
        layer_norm_epsilon="attention.layer_norm_epsilon",
    )


def qwen_moe(gguf: ConfigReader) -> Config:
    shared = gguf.size("expert_shared_feed_forward_length", 0) or gguf.size(
        "feed_forward_length", 0
    )
    return {**experts(gguf), "shared_expert_intermediate_size": shared}


def qwen2_moe(gguf: ConfigReader) -> Config:
    return {**qwen_moe(gguf), "norm_topk_prob": False}


def _gemma(gguf: ConfigReader, period: int, largest: int) -> Config:
    """Translates Gemma 2 and 3. The 27B models, of `largest` layers, scale queries differently."""
    usual = gguf.size("embedding_length") // gguf.size("attention.head_count")
    return {
        **windows(gguf, period),
        **gguf.given(rope_local_base_freq="rope.freq_base_swa"),
        **{
            key: gguf.keys.get(key) for key in ("attn_logit_softcapping", "final_logit_softcapping")
        },
        "query_pre_attn_scalar": usual
        if gguf.layers == largest
        else gguf.size("attention.key_length"),
    }


def gemma2(gguf: ConfigReader) -> Config:
    return {**_gemma(gguf, 2, 46), "sliding_window": gguf.size("attention.sliding_window", 4096)}


def gemma3(gguf: ConfigReader) -> Config:
    return _gemma(gguf, 6, 62)


def gemma4(gguf: ConfigReader) -> Config:
    kinds = windows(gguf, 6)
    sizes = {
        FULL: gguf.size("attention.key_length"),
        SLIDING: gguf.size("attention.key_length_swa"),
    }
    heads, widths = gguf.sizes("attention.head_count_kv"), gguf.sizes("feed_forward_length")
    shared = gguf.size("attention.shared_kv_layers", 0)
    owners = enumerate(kinds["layer_types"][: gguf.layers - shared])
    values = [
        any(f"blk.{layer}.attn_{name}.weight" in gguf.store for name in ("v", "qkv"))
        for layer, kind in owners
        if kind == FULL
    ]
    return {
        **kinds,
        **experts(gguf),
        "enable_moe_block": gguf.size("expert_count", 0) > 0,
        "rope_parameters": rope_by_layer_type(gguf),
        "num_key_value_heads": heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": heads[layer]}
            for layer, kind in enumerate(kinds["layer_types"])
        },
        "attention_k_eq_v": not all(values),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": gguf.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": gguf.store["token_embd.weight"].shape[0],
        **gguf.given(final_logit_softcapping="final_logit_softcapping"),
    }


def gpt_oss(gguf: ConfigReader) -> Config:
    config = {**experts(gguf), **windows(gguf, 2)}
    if rope_scaling(gguf, gguf.size("attention.key_length") // 2)["rope_type"] == "yarn":
        config["rope_scaling"] = {"truncate": gguf.keys.flag("rope.scaling.yarn_truncate")}
    return config


def granite(gguf: ConfigReader) -> Config:
    multipliers = gguf.given(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    gguf.keys.number("attention.scale")  # Without it, transformers and llama.cpp differ.
    return {**multipliers, **experts(gguf), "mlp_bias": gguf.has("ffn_up.bias")}


def glm4(gguf: ConfigReader) -> Config:
    gguf.keys.refuse("rope.dimension_sections")  # The converter orders such models' rows otherwise.
    return {}


def _deepseek_experts(gguf: ConfigReader) -> Config:
    """Translates DeepSeek's experts. In older files, only a correction bias shows a sigmoid."""
    usual = 2 if gguf.has("exp_probs_b.bias") else 1
    scoring = gguf.keys.choice("expert_gating_func", 1, 2, default=usual)
    return {
        **experts(gguf),
        "scoring_func": "sigmoid" if scoring == 2 else "softmax",
        "n_shared_experts": gguf.size("expert_shared_count", 0),
        "first_k_dense_replace": gguf.size("leading_dense_block_count", 0),
    }


def glm4_moe(gguf: ConfigReader) -> Config:
    return {**_deepseek_experts(gguf), "use_qk_norm": gguf.has("attn_q_norm.weight")}


def deepseek(gguf: ConfigReader) -> Config:
    gguf.keys.refuse("attention.temperature_scale")
    suffix = "_mla" if gguf.has("attn_k_b.weight") else ""  # Older files have whole heads.
    rotary_size = gguf.size("rope.dimension_count")
    config = _deepseek_experts(gguf)
    if config["scoring_func"] == "softmax":
        config |= {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    weight = 10 * gguf.keys.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
    if weight and rope_scaling(gguf, rotary_size // 2)["rope_type"] == "yarn":
        config["rope_scaling"] = {"mscale": weight, "mscale_all_dim": weight}
    return {
        **config,
        "norm_topk_prob": gguf.keys.flag("expert_weights_norm"),
        "q_lora_rank": gguf.size("attention.q_lora_rank", 0),
        "kv_lora_rank": gguf.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": gguf.size("attention.key_length" + suffix) - rotary_size,
        "qk_rope_head_dim": rotary_size,
        "v_head_dim": gguf.size("attention.value_length" + suffix),
        "partial_rotary_factor": 1,
    }
