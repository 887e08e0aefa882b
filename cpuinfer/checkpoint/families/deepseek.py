"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and experts of which some are shared."""

import math

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig, read_decoder, rope_fields
from cpuinfer.checkpoint.config.moe import (
    DEEPSEEK_NAMES,
    read_groups,
    sigmoid_router,
    with_deepseek_experts,
)
from cpuinfer.checkpoint.config.names import TensorNames, in_layer
from cpuinfer.checkpoint.config.rope import rope_type, yarn_mscale
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import ExpertGroups, Router
from cpuinfer.model.blocks.latent import LatentAttention

LATENT_AND_KEY = ("latent", "rope_key")
_NAMES: TensorNames = {
    **llama.NAMES,
    **DEEPSEEK_NAMES,
    "q": in_layer("self_attn.q_proj", rope_interleaved=True),
    "q_latent": in_layer("self_attn.q_a_proj"),
    "q_latent_norm": in_layer("self_attn.q_a_layernorm"),
    "q_up": in_layer("self_attn.q_b_proj", rope_interleaved=True),
    "latent": in_layer("self_attn.kv_a_proj_with_mqa", LATENT_AND_KEY),
    "rope_key": in_layer("self_attn.kv_a_proj_with_mqa", LATENT_AND_KEY, rope_interleaved=True),
    "latent_norm": in_layer("self_attn.kv_a_layernorm"),
    "kv_up": in_layer("self_attn.kv_b_proj"),
}
_V2 = llama.DEFAULTS | {
    "vocab_size": 102400,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 1407,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.0,
}
_V3 = _V2 | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "eos_token_id": 1,
}
_GLM = _V3 | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}


def _dense(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.refuse("mlp_bias", "index_topk")
    config.choice("moe_layer_freq", 1, default=1)
    config.choice("rope_interleave", True, default=True)
    nope_size, rope_size = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
    if rope_size % 2 or rope_size < 4:
        raise config.invalid("qk_rope_head_dim", "even and at least 4")
    rope = rope_fields(config)
    scale = 1 / math.sqrt(nope_size + rope_size)
    if rope_type(rope) == "yarn" and (weight := rope.number("mscale_all_dim", 0, zero=True)):
        mscale = yarn_mscale(rope.number("factor"), weight)
        scale *= mscale * mscale

    def latent(attention: Attention) -> LatentAttention:
        assert attention.rope
        return LatentAttention(
            heads=attention.heads,
            latent_size=config.integer("kv_lora_rank"),
            plain_size=nope_size,
            value_size=config.integer("v_head_dim"),
            scale=scale,
            rope=attention.rope,
            norm_eps=1e-6,  # Whatever `rms_norm_eps` is.
            query_latent_size=config.integer("q_lora_rank", 0, minimum=0),
            bias=config.flag("attention_bias"),
        )

    rotary_part = {"head_dim": rope_size, "num_key_value_heads": None}
    model = read_decoder(config.with_values(rotary_part), max_len)
    return model.swap_blocks(Attention, latent)


def _v2(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.refuse("norm_topk_prob")  # transformers reads it, and does not apply it.
    config.choice("scoring_func", "softmax", default="softmax")
    method = config.choice("topk_method", "greedy", "group_limited_greedy", default="greedy")
    groups = ExpertGroups() if method == "greedy" else read_groups(config, best=1)
    router = Router(groups=groups, scale=config.number("routed_scaling_factor"))
    return with_deepseek_experts(_dense(config, max_len), config, router)


def _v3(config: ConfigFields, max_len: int | None) -> ModelConfig:
    return with_deepseek_experts(_dense(config, max_len), config, sigmoid_router(config))


def _glm(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = _dense(config, max_len)
    count = len(model.spec.layers)
    kinds = config.items("mlp_layer_types", str) or ["dense"] + ["sparse"] * (count - 1)
    if len(kinds) != count or set(kinds) - {"dense", "sparse"}:
        raise config.invalid("mlp_layer_types", f"a list of {count}, each dense or sparse")
    router = sigmoid_router(config)
    return with_deepseek_experts(model, config, router, lambda layer: kinds[layer] == "sparse")


FAMILIES = {
    "deepseek_v2": Family(_v2, _NAMES, _V2),
    "deepseek_v3": Family(_v3, _NAMES, _V3),
    "glm4_moe_lite": Family(_glm, _NAMES, _GLM),
}
