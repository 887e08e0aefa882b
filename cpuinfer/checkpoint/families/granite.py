"""Granite 3: a Llama with four multipliers, dense or with experts."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig
from cpuinfer.checkpoint.config.moe import EXPERT_GATE_UP, with_experts
from cpuinfer.checkpoint.config.names import TensorNames, in_layer
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention

_MOE_NAMES: TensorNames = {
    **llama.NAMES,
    "router": in_layer("block_sparse_moe.router.layer") + in_layer("block_sparse_moe.router"),
    **dict.fromkeys(
        EXPERT_GATE_UP,
        in_layer("block_sparse_moe.input_linear", EXPERT_GATE_UP, stacked=True)
        + in_layer("block_sparse_moe.experts.gate_up_proj", EXPERT_GATE_UP, stacked=True),
    ),
    "expert_down": in_layer("block_sparse_moe.output_linear", stacked=True)
    + in_layer("block_sparse_moe.experts.down_proj", stacked=True),
}
_MOE_DEFAULTS = llama.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def _dense(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = llama.read(config, max_len).amend(
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
    return model.amend_blocks(Attention, scale=config.number("attention_multiplier", 1))


def _moe(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.refuse("mlp_bias", "shared_intermediate_size")
    return with_experts(_dense(config, max_len), config, "num_local_experts")


FAMILIES = {
    "granite": Family(_dense, llama.NAMES, llama.DEFAULTS),
    "granitemoe": Family(_moe, _MOE_NAMES, _MOE_DEFAULTS),
}
