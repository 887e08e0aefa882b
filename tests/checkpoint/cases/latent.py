"""Families with latent attention."""

from tests.checkpoint.cases.plain import ORIGINAL, Case, scaled, text


def yarn(every=0.7):
    return scaled("yarn", factor=4.0, mscale=1.3, mscale_all_dim=every, **ORIGINAL)


def latent(model_type, heads=4, **changes):
    sizes = {"kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": 36}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    experts |= {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
    return text(model_type, **sizes | experts | {"rope_theta": 100.0} | changes)


V2 = latent(
    "deepseek_v2",
    heads=2,  # One of three ranks has none.
    q_lora_rank=None,
    topk_method="group_limited_greedy",
    num_experts_per_tok=3,
    routed_scaling_factor=3.0,
    **yarn(),
)
V3 = latent("deepseek_v3", attention_bias=True, rms_norm_eps=0.1, **yarn())

CASES = {
    "deepseek-v2": Case(V2),
    "deepseek-v3": Case(V3),
    "glm4-moe-lite": Case(latent("glm4_moe_lite", heads=35, mlp_layer_types=["sparse", "dense"])),
}

MISREADINGS = {
    "deepseek-attention-gain": ("deepseek-v3", yarn(every=1.3)),
    "deepseek-groups": ("deepseek-v2", {"topk_method": "greedy"}),
    "deepseek-rope-base": ("deepseek-v2", {"rope_theta": 200.0}),
}
