"""Shared experts and sigmoid routers."""

from tests.checkpoint.cases.plain import Case, text

QWEN2_MOE = text(
    "qwen2_moe",
    num_hidden_layers=4,
    num_experts=6,
    num_experts_per_tok=2,
    moe_intermediate_size=24,
    shared_expert_intermediate_size=40,
    decoder_sparse_step=2,
    use_sliding_window=True,
    sliding_window=21,
    max_window_layers=2,
)
GLM4_MOE = text(
    "glm4_moe",
    head_dim=32,
    attention_bias=True,
    use_qk_norm=True,
    n_routed_experts=20,
    num_experts_per_tok=3,
    n_group=4,
    topk_group=2,
    n_shared_experts=2,
    moe_intermediate_size=20,
    routed_scaling_factor=2.5,
)

CASES = {
    "qwen2-moe": Case(QWEN2_MOE),
    "qwen2-moe-stacked": Case(QWEN2_MOE | {"qkv_bias": False}, original_names=False),
    "glm4-moe": Case(GLM4_MOE),
    "glm4-moe-stacked": Case(GLM4_MOE | {"norm_topk_prob": False}, original_names=False),
}
MISREADINGS = {
    "qwen2-moe-windows": ("qwen2-moe", {"max_window_layers": 4}),
    "glm4-moe-groups": ("glm4-moe", {"topk_group": 4}),
    "glm4-moe-scale": ("glm4-moe", {"routed_scaling_factor": 2.0}),
    "glm4-moe-weights": ("glm4-moe", {"norm_topk_prob": False}),
    "glm4-moe-rotary": ("glm4-moe", {"partial_rotary_factor": 1.0}),
}
