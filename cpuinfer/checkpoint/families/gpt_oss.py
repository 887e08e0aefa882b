"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped gate."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    read_decoder,
    with_attention_bias,
    with_windows,
)
from cpuinfer.checkpoint.config.moe import EXPERT_GATE_UP, with_experts
from cpuinfer.checkpoint.config.names import TensorNames, in_layer
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import Clamp, Router

_STACK = {"stacked": True, "transposed": True}
_NAMES: TensorNames = {
    **llama.NAMES,
    "sinks": in_layer("self_attn.sinks"),
    "router": in_layer("mlp.router"),
    **dict.fromkeys(
        EXPERT_GATE_UP, in_layer("mlp.experts.gate_up_proj", EXPERT_GATE_UP, by_row=True, **_STACK)
    ),
    "expert_down": in_layer("mlp.experts.down_proj", (), **_STACK),
}
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "eos_token_id": None,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    if config.get("rope_parameters") is None:
        config = config.with_values({"rope_parameters": _YARN})
    model = with_attention_bias(read_decoder(config, max_len), config)
    model = with_windows(model, config, lambda layer: layer % 2 == 0)
    return with_experts(
        model.amend_blocks(Attention, sinks=True),
        config,
        "num_local_experts",
        bias=True,
        clamp=Clamp(config.number("swiglu_limit"), config.number("swiglu_alpha")),
        router=Router(bias=True),
    )


FAMILIES = {"gpt_oss": Family(_read, _NAMES, _DEFAULTS)}
