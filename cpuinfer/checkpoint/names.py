"""Where each family keeps the tensor of each role."""

from collections.abc import Mapping
from typing import NamedTuple


class Place(NamedTuple):
    """A module's name below the decoder's prefix, with `{layer}` and `{expert}` to fill in."""

    module: str
    fused: tuple[str, ...] = ()  # The roles whose outputs lie side by side in it.
    transposed: bool = False  # [inputs, outputs]
    stacked: bool = False  # A first axis runs over the experts.


# A role's places are tried in order. An expert's roles are "expert_gate" and so on.
Names = Mapping[str, tuple[Place, ...]]

QKV = ("q", "k", "v")
GATE_UP = ("gate", "up")


def in_layer(module: str, fused: tuple[str, ...] = (), **layout: bool) -> tuple[Place, ...]:
    return (Place("layers.{layer}." + module, fused, **layout),)


def _experts(block: str, gate: str, up: str, down: str) -> Names:
    """One module an expert, as releases have them, or transformers 5's stacks."""
    gate_up = in_layer("mlp.experts.gate_up_proj", GATE_UP, stacked=True)
    return {
        "router": in_layer(f"{block}.gate") + in_layer("mlp.gate"),
        "expert_gate": in_layer(f"{block}.experts.{{expert}}.{gate}") + gate_up,
        "expert_up": in_layer(f"{block}.experts.{{expert}}.{up}") + gate_up,
        "expert_down": in_layer(f"{block}.experts.{{expert}}.{down}")
        + in_layer("mlp.experts.down_proj", stacked=True),
    }


LLAMA: Names = {
    "embedding": (Place("embed_tokens"),),
    "attention_norm": in_layer("input_layernorm"),
    **{role: in_layer(f"self_attn.{role}_proj") for role in (*QKV, "o")},
    "mlp_norm": in_layer("post_attention_layernorm"),
    **{role: in_layer(f"mlp.{role}_proj") for role in (*GATE_UP, "down")},
    "final_norm": (Place("norm"),),
}
_QK_NORMS: Names = {role: in_layer(f"self_attn.{role}") for role in ("q_norm", "k_norm")}
QWEN3: Names = {**LLAMA, **_QK_NORMS}
GEMMA2: Names = {
    **LLAMA,
    "attention_output_norm": in_layer("post_attention_layernorm"),
    "mlp_norm": in_layer("pre_feedforward_layernorm"),
    "mlp_output_norm": in_layer("post_feedforward_layernorm"),
}
GEMMA3: Names = {**GEMMA2, **_QK_NORMS}
PHI3: Names = {
    **LLAMA,
    **dict.fromkeys(QKV, in_layer("self_attn.qkv_proj", QKV)),
    **dict.fromkeys(GATE_UP, in_layer("mlp.gate_up_proj", GATE_UP)),
}
MIXTRAL: Names = {**LLAMA, **_experts("block_sparse_moe", "w1", "w3", "w2")}
QWEN3_MOE: Names = {**QWEN3, **_experts("mlp", "gate_proj", "up_proj", "down_proj")}
GRANITE_MOE: Names = {
    **LLAMA,
    "router": in_layer("block_sparse_moe.router.layer") + in_layer("block_sparse_moe.router"),
    **dict.fromkeys(
        ("expert_gate", "expert_up"),
        in_layer("block_sparse_moe.input_linear", GATE_UP, stacked=True)
        + in_layer("block_sparse_moe.experts.gate_up_proj", GATE_UP, stacked=True),
    ),
    "expert_down": in_layer("block_sparse_moe.output_linear", stacked=True)
    + in_layer("block_sparse_moe.experts.down_proj", stacked=True),
}
GPT2: Names = {
    "embedding": (Place("wte"),),
    "positions": (Place("wpe"),),
    "attention_norm": (Place("h.{layer}.ln_1"),),
    **dict.fromkeys(QKV, (Place("h.{layer}.attn.c_attn", QKV, transposed=True),)),
    "o": (Place("h.{layer}.attn.c_proj", transposed=True),),
    "mlp_norm": (Place("h.{layer}.ln_2"),),
    "up": (Place("h.{layer}.mlp.c_fc", transposed=True),),
    "down": (Place("h.{layer}.mlp.c_proj", transposed=True),),
    "final_norm": (Place("ln_f"),),
}

# What comes before those names: in a language model, in a bare decoder, and under a vision tower.
PREFIXES = (
    *("model.", "transformer.", ""),
    *("language_model.model.", "model.language_model.", "model.text_model.", "language_model."),
)
HEADS = ("lm_head", "language_model.lm_head")
