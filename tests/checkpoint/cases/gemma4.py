"""Gemma 4, in the shapes of its small, its mixed and its unified releases."""

from tests.checkpoint.cases.plain import VOCAB, Case, text

SLIDING, FULL = "sliding_attention", "full_attention"


def ropes(part=0.25, local=50.0):
    full = {"rope_type": "proportional", "rope_theta": 200.0, "partial_rotary_factor": part}
    return {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": local}, FULL: full}}


HEADS = {"pad_token_id": 0, "head_dim": 16, "global_head_dim": 24, "sliding_window": 19, **ropes()}
SMALL = text(
    "gemma4_text",
    **HEADS,
    num_hidden_layers=5,
    layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL],
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=24,
    vocab_size_per_layer_input=VOCAB,
    final_logit_softcapping=3.0,
)
ONE_MATRIX = HEADS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MIXED = text(
    "gemma4_text",
    **ONE_MATRIX,
    hidden_size_per_layer_input=0,
    use_bidirectional_attention="vision",
    enable_moe_block=True,
    num_experts=5,
    top_k_experts=2,
    moe_intermediate_size=24,
)
UNIFIED = text("gemma4_unified_text", **ONE_MATRIX, attention_bias=True)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
PATCHES = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}

CASES = {
    "gemma4": Case(SMALL),
    "gemma4-moe": Case(MIXED),
    "gemma4-unified": Case(UNIFIED, "float16"),
    "gemma4-vision": Case(
        {"model_type": "gemma4", "text_config": SMALL, "vision_config": VISION}, "float32"
    ),
    "gemma4-unified-vision": Case(
        {"model_type": "gemma4_unified", "text_config": UNIFIED, "vision_config": PATCHES}
    ),
}

MISREADINGS = {
    "gemma4-turned-part": ("gemma4", ropes(part=0.5)),
    "gemma4-local-rope": ("gemma4", ropes(local=200.0)),
    "gemma4-window-by-one": ("gemma4", {"sliding_window": 20}),
    "gemma4-no-layer-inputs": ("gemma4", {"hidden_size_per_layer_input": 0}),
    "gemma4-no-experts": ("gemma4-moe", {"enable_moe_block": False}),
}
