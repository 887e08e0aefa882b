"""Llama and its near relatives, with configs as releases of transformers 4 have them."""

from typing import NamedTuple

VOCAB = 300


class Case(NamedTuple):
    config: dict
    dtype: str = "bfloat16"
    original_names: bool = True  # Or else tensors as transformers 5 holds them in memory.
    shard_size: str = "1GB"
    max_model_len: int | None = None


def text(model_type, **changes):
    return {
        "model_type": model_type,
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **changes,
    }


def scaled(rope_type, **settings):
    return {"rope_scaling": {"rope_type": rope_type, **settings}}


def tower(model_type, text_config, **vision):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision_config = sizes | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14} | vision
    return {"model_type": model_type, "text_config": text_config, "vision_config": vision_config}


ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
ALTERNATING = ["full_attention", "sliding_attention"]
GEMMA2 = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 19}
GEMMA3 = text(
    "gemma3_text",
    **GEMMA2,
    **scaled("linear", factor=8.0),
    num_hidden_layers=3,
    sliding_window_pattern=3,
    rope_theta=2000.0,
    rope_local_base_freq=100.0,
)
MLLAMA = {
    "model_type": "mllama",
    "image_token_index": VOCAB,
    "text_config": text("mllama_text_model", num_hidden_layers=5, cross_attention_layers=[1, 3]),
    "vision_config": {"hidden_size": 32, "intermediate_size": 40, "attention_heads": 2}
    | {"num_hidden_layers": 3, "num_global_layers": 2, "intermediate_layers_indices": [2, 0]}
    | {"image_size": 24, "patch_size": 4, "vision_output_dim": 96, "norm_eps": 1e-2},
}
PHI3_LONG = text(
    "phi3",
    partial_rotary_factor=0.75,
    original_max_position_embeddings=32,
    rope_scaling={
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
        "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
    },
)
GRANITE = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
MIXTRAL = text("mixtral", num_local_experts=4, sliding_window=40)
GRANITE_MOE = text("granitemoe", **GRANITE, num_local_experts=5, num_experts_per_tok=3)
QWEN3_MOE = text("qwen3_moe", num_experts=6, num_experts_per_tok=2, moe_intermediate_size=24)
GPT2 = {"model_type": "gpt2", "vocab_size": VOCAB, "n_embd": 48, "n_head": 3, "n_layer": 2}
GPT2 |= {"n_positions": 128, "bos_token_id": 2, "eos_token_id": 2}
QWEN_VISION = {
    "depth": 1,
    "num_heads": 2,
    "embed_dim": 16,
    "out_hidden_size": 64,
    "fullatt_block_indexes": [0],
}
MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
QWEN3_VL = text(
    "qwen3_vl_text",
    head_dim=16,
    **scaled("default", mrope_section=[4, 2, 2], mrope_interleaved=True),
)
QWEN3_VL_MOE = QWEN3_VL | QWEN3_MOE | {"model_type": "qwen3_vl_moe_text"}

CASES = {
    "llama": Case(text("llama", num_key_value_heads=4), "float32", shard_size="100KB"),
    "llama-biases": Case(
        text("llama", attention_bias=True, mlp_bias=True, hidden_act="gelu", head_dim=24), "float16"
    ),
    "llama-linear": Case(text("llama", rope_scaling={"type": "linear", "factor": 4.0})),
    "llama-dynamic": Case(
        text("llama", max_position_embeddings=32, **scaled("dynamic", factor=4.0)),
        max_model_len=70,
    ),
    "llama3": Case(text("llama", rope_theta=500.0, tie_word_embeddings=True, **LLAMA3)),
    "mistral": Case(text("mistral", sliding_window=17, num_key_value_heads=1)),
    "ministral": Case(text("ministral", head_dim=16, sliding_window=9, layer_types=ALTERNATING)),
    "mixtral": Case(MIXTRAL),
    "mixtral-stacked": Case(MIXTRAL, original_names=False),
    "qwen2": Case(text("qwen2", **QWEN_WINDOW)),
    "qwen2-yarn": Case(text("qwen2", **scaled("yarn", factor=4.0, **ORIGINAL))),
    "qwen3": Case(text("qwen3", head_dim=32, attention_bias=True)),
    "qwen3-moe": Case(QWEN3_MOE | {"mlp_only_layers": [0], **QWEN_WINDOW}),
    "qwen3-moe-stacked": Case(QWEN3_MOE | {"norm_topk_prob": True}, original_names=False),
    "gemma": Case(text("gemma", head_dim=32, hidden_act="gelu")),
    "gemma2": Case(
        text("gemma2", **GEMMA2, attn_logit_softcapping=2.0, final_logit_softcapping=3.0)
    ),
    "gemma3": Case(GEMMA3),
    "phi3": Case(text("phi3", sliding_window=33)),
    "phi3-longrope": Case(PHI3_LONG),
    "granite": Case(text("granite", **GRANITE, tie_word_embeddings=True)),
    "granite-moe": Case(GRANITE_MOE),
    "granite-moe-stacked": Case(GRANITE_MOE, original_names=False),
    "smollm3": Case(text("smollm3", num_hidden_layers=5)),
    "gpt2": Case(GPT2, "float32"),
    "gemma3-vision": Case(tower("gemma3", GEMMA3) | {"mm_tokens_per_image": 4}),
    "mllama-vision": Case(MLLAMA),
    "llava-vision": Case(tower("llava", text("llama")), original_names=False),
    "mistral3-vision": Case(tower("mistral3", text("mistral", sliding_window=None))),
    "smolvlm-vision": Case(tower("smolvlm", text("llama")) | {"pad_token_id": None}),
    "idefics3-vision": Case(tower("idefics3", text("llama")) | {"pad_token_id": None}),
    "llava-next-vision": Case(tower("llava_next", text("mistral"))),
    "llava-one-vision": Case(tower("llava_onevision", text("qwen2", tie_word_embeddings=True))),
    "internvl-vision": Case(tower("internvl", text("qwen3", head_dim=16))),
    "qwen2-vision": Case(tower("qwen2_vl", text("qwen2_vl_text", **MROPE), **QWEN_VISION)),
    "qwen3-moe-vision": Case(
        tower("qwen3_vl_moe", QWEN3_VL_MOE, **QWEN_VISION), original_names=False
    ),
    "qwen3-vision": Case(tower("qwen3_vl", QWEN3_VL, **QWEN_VISION)),
    "qwen2.5-vision": Case(tower("qwen2_5_vl", text("qwen2_5_vl_text", **MROPE), **QWEN_VISION)),
}

MISREADINGS = {
    "rope-base": ("llama", {"rope_theta": 12000.0}),
    "rope-scaling": ("llama3", {"rope_scaling": None}),
    "local-rope": ("gemma3", {"rope_local_base_freq": 2000.0}),
    "layer-without-rope": ("smollm3", {"no_rope_layer_interval": 3}),
    "window-by-one": ("mistral", {"sliding_window": 18}),
    "norm-epsilon": ("qwen3", {"rms_norm_eps": 1e-2}),
    "attention-softcap": ("gemma2", {"attn_logit_softcapping": None}),
    "expert-weights": ("qwen3-moe", {"norm_topk_prob": True}),
}
