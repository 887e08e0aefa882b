"""Granite 4: a Granite 3 with Mamba-2 in most layers, and an MLP alone or beside its experts."""

import math

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig, layer_types
from cpuinfer.checkpoint.config.moe import SHARED_GATE_UP, with_experts
from cpuinfer.checkpoint.config.names import GATE_UP, TensorNames, in_layer
from cpuinfer.checkpoint.families import granite
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import SharedExpert
from cpuinfer.model.blocks.mamba import MAMBA_INPUTS, Mamba
from cpuinfer.model.blocks.mlp import Mlp

MAMBA_TYPES, ATTENTION_TYPES = ("linear_attention", "mamba"), ("full_attention", "attention")
_INFINITIES = ({"__float__": "Infinity"}, "Infinity", "inf")  # JSON has no number for it.
_LARGEST_STEP = 1e30  # No step comes near it, so such a limit is none.


def mamba_names(module: str) -> TensorNames:
    return {
        **dict.fromkeys(MAMBA_INPUTS, in_layer(f"{module}.in_proj", MAMBA_INPUTS)),
        "convolution": in_layer(f"{module}.conv1d"),
        "dt_bias": in_layer(f"{module}.dt_bias"),
        "log_rate": in_layer(f"{module}.A_log"),
        "skip": in_layer(f"{module}.D"),
        "state_norm": in_layer(f"{module}.norm"),
        "mixer_out": in_layer(f"{module}.out_proj"),
    }


_MOE = granite.FAMILIES["granitemoe"]
_NAMES: TensorNames = {
    **_MOE.names,
    **mamba_names("mamba"),
    "mixer_norm": in_layer("input_layernorm"),
    **dict.fromkeys(GATE_UP, in_layer("shared_mlp.input_linear", GATE_UP)),
    **dict.fromkeys(SHARED_GATE_UP, in_layer("shared_mlp.input_linear", SHARED_GATE_UP)),
    **dict.fromkeys(("down", "shared_down"), in_layer("shared_mlp.output_linear")),
}
_DEFAULTS = {
    **_MOE.defaults,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}


def read_mamba_groups(config: ConfigFields, key: str, heads: int) -> int:
    groups = config.integer(key)
    if heads % groups:
        raise config.invalid(key, f"a divisor of the {heads} Mamba heads")
    return groups


def refuse_step_limit(config: ConfigFields, key: str) -> None:
    limits = config.get(key, [0, math.inf])
    lowest, highest = limits if type(limits) is list and len(limits) == 2 else (None, None)
    is_huge = isinstance(highest, int | float) and highest >= _LARGEST_STEP
    if lowest != 0 or not (is_huge or highest in _INFINITIES):
        raise config.unsupported(key, "transformers applies it to prompts and not to answers")


def _mamba(config: ConfigFields) -> Mamba:
    config.choice("hidden_act", "silu", "swish")  # The convolution has it too.
    refuse_step_limit(config, "time_step_limit")
    inner = config.integer("mamba_expand") * config.integer("hidden_size")
    heads = config.integer("mamba_n_heads")
    if inner % heads:
        raise config.invalid("mamba_n_heads", f"a divisor of mamba_expand * hidden_size, {inner}")
    config.choice("mamba_d_head", inner // heads, "auto", default="auto")
    return Mamba(
        heads=heads,
        groups=read_mamba_groups(config, "mamba_n_groups", heads),
        head_size=inner // heads,
        state_size=config.integer("mamba_d_state"),
        taps=config.integer("mamba_d_conv"),
        bias=config.flag("mamba_proj_bias"),
        convolution_bias=config.flag("mamba_conv_bias"),
    )


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.refuse("mlp_bias")
    model = granite.FAMILIES["granite"].read(config, max_len)
    if config.choice("position_embedding_type", "rope", "nope", default="nope") == "nope":
        model = model.amend_blocks(Attention, rope=None)
    config = config.with_defaults({"layer_types": config.get("layers_block_type")})
    kinds = layer_types(config, len(model.spec.layers), *MAMBA_TYPES, *ATTENTION_TYPES)
    model = model.swap_blocks(
        Attention, lambda _: _mamba(config), lambda layer: not kinds or kinds[layer] in MAMBA_TYPES
    )
    shared = config.integer("shared_intermediate_size")
    if config.integer("num_local_experts", minimum=0):
        return with_experts(model, config, "num_local_experts", shared=SharedExpert(shared))
    return model.amend_blocks(Mlp, size=shared)


FAMILIES = {"granitemoehybrid": Family(_read, _NAMES, _DEFAULTS)}
