"""Hybrids of attention and recurrent layers, with heads that fill no whole strip or vector."""

from tests.checkpoint.cases.plain import GRANITE, QWEN_VISION, Case, scaled, text, tower

DELTA = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "linear_conv_kernel_dim": 3,
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
MROPE = scaled("default", mrope_section=[2, 1, 1], mrope_interleaved=True)
QWEN3_5 = text("qwen3_5_text", **DELTA, **MROPE, rope_theta=500.0, attention_bias=True)
QWEN3_5_MOE = text("qwen3_5_moe_text", **DELTA, **QWEN_EXPERTS, **MROPE)
QWEN3_NEXT = text("qwen3_next", **DELTA, **QWEN_EXPERTS, partial_rotary_factor=0.5)
QWEN4 = {
    **DELTA,
    "num_hidden_layers": 4,
    "hidden_size": 56,
    "partial_rotary_factor": 0.25,
    "hc_count": 3,
    "hc_lowrank": 20,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    **QWEN_EXPERTS,
    "eos_token_id": [25, 2],  # The first of these occurs in the text.
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 54,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 100,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 5,
}
QWEN4_DENSE = text("qwen4_text", **QWEN4)
QWEN4_MOE = text("qwen4_moe_text", **QWEN4, **NGRAMS, output_gate_type="sigmoid")
QWEN4_EXP = QWEN4_MOE | {"model_type": "qwen4_exp_text", "num_experts": 3, "output_gate_type": None}
QWEN4_EXP |= {"ngram_size": 4, "norm_topk_prob": False}

LFM2 = text(
    "lfm2",
    num_hidden_layers=3,
    full_attn_idxs=[1],
    block_ff_dim=150,
    block_ffn_dim_multiplier=0.9,
    block_multiple_of=16,
    conv_bias=True,
    rope_theta=500.0,
)
LFM2_MOE = text(
    "lfm2_moe",
    num_hidden_layers=3,
    layer_types=["conv", "conv", "full_attention"],
    num_dense_layers=1,
    num_experts=5,
    num_experts_per_tok=2,
    moe_intermediate_size=24,
    routed_scaling_factor=1.5,
)
LFM3 = text("lfm3", num_hidden_layers=5, head_dim=32, sliding_window=11, attention_bias=True)

GRANITE4 = text(
    "granitemoehybrid",
    **GRANITE,
    num_hidden_layers=3,
    layer_types=["mamba", "attention", "mamba"],
    num_local_experts=4,
    shared_intermediate_size=40,
    mamba_n_heads=16,
    mamba_d_state=20,
    position_embedding_type="nope",
)
GRANITE4_DENSE = GRANITE4 | {
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "mamba_n_heads": 2,
    "mamba_n_groups": 2,
    "mamba_conv_bias": False,
    "mamba_proj_bias": True,
}
NEMOTRON = text(
    "nemotron_h",
    num_hidden_layers=5,
    hybrid_override_pattern="ME*M-",
    head_dim=24,
    mamba_num_heads=4,
    mamba_head_dim=48,
    n_groups=2,
    ssm_state_size=16,
    chunk_size=32,
    n_routed_experts=8,
    n_group=2,
    moe_intermediate_size=24,
    moe_shared_expert_intermediate_size=40,
    routed_scaling_factor=1.5,
)

CASES = {
    "qwen3.5": Case(QWEN3_5),
    "qwen3.5-moe": Case(QWEN3_5_MOE),
    "qwen3.5-vision": Case(tower("qwen3_5", QWEN3_5, **QWEN_VISION)),
    "qwen3.5-moe-vision": Case(tower("qwen3_5_moe", QWEN3_5_MOE, **QWEN_VISION)),
    "qwen3-next": Case(QWEN3_NEXT | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen4": Case(QWEN4_DENSE),
    "qwen4-moe": Case(QWEN4_MOE),
    "qwen4-exp-stacked": Case(QWEN4_EXP, "float16", original_names=False),
    "qwen4-vision": Case(tower("qwen4", QWEN4_DENSE, **QWEN_VISION)),
    "qwen4-moe-vision": Case(tower("qwen4_moe", QWEN4_MOE, **QWEN_VISION)),
    "qwen4-exp-vision": Case(tower("qwen4_exp", QWEN4_EXP, **QWEN_VISION)),
    "lfm2": Case(LFM2),
    "lfm2-moe": Case(LFM2_MOE),
    "lfm2-moe-stacked": Case(LFM2_MOE | {"use_expert_bias": False}, original_names=False),
    "lfm2-vision": Case(tower("lfm2_vl", LFM2) | {"projector_hidden_size": 16}),
    "lfm3": Case(LFM3),
    "lfm3-vision": Case(tower("lfm3_vl", LFM3) | {"projector_hidden_size": 16}),
    "granite4": Case(GRANITE4),
    "granite4-dense": Case(GRANITE4_DENSE),
    "nemotron": Case(NEMOTRON),
    "nemotron-latent-stacked": Case(NEMOTRON | {"moe_latent_size": 24}, original_names=False),
}

MISREADINGS = {
    "qwen3.5-whole-rope": ("qwen3.5", {"partial_rotary_factor": 1.0}),
    "qwen4-dense-attention": ("qwen4", {"indexer_budget": 128}),
    "qwen4-moe-silu-gate": ("qwen4-moe", {"output_gate_type": "silu"}),
    "qwen4-moe-other-separator": ("qwen4-moe", {"eos_token_id": 2}),
    "qwen4-moe-one-table": ("qwen4-moe", {"ple_layer_ids": [1]}),
    "lfm2-no-bias": ("lfm2", {"conv_bias": False}),
    "lfm2-moe-uncorrected": ("lfm2-moe", {"use_expert_bias": False}),
    "lfm3-no-gate": ("lfm3", {"use_attention_gate": False}),
    "lfm3-window": ("lfm3", {"sliding_window": 12}),
    "granite4-rope": ("granite4", {"position_embedding_type": "rope"}),
    "granite4-no-bias": ("granite4", {"mamba_conv_bias": False}),
    "nemotron-all-groups": ("nemotron", {"topk_group": 2}),
}
