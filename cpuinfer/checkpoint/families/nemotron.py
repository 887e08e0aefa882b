"""Nemotron-H: each layer is one block: Mamba-2, attention without RoPE, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    read_activation,
    read_attention,
)
from cpuinfer.checkpoint.config.moe import read_experts, shared_names, sigmoid_router
from cpuinfer.checkpoint.config.names import QKV, TensorName, TensorNames, in_layer
from cpuinfer.checkpoint.families import granite4
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import Experts, SharedExpert
from cpuinfer.model.blocks.mamba import Mamba
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.spec import Block, ModelSpec

_NAMES: TensorNames = {
    "embedding": (TensorName("embeddings"),),
    **dict.fromkeys(("mixer_norm", "attention_norm", "mlp_norm"), in_layer("norm")),
    **granite4.mamba_names("mixer"),
    **{role: in_layer(f"mixer.{role}_proj") for role in (*QKV, "o", "up", "down")},
    "router": in_layer("mixer.gate"),
    "router_correction": in_layer("mixer.gate.e_score_correction_bias"),
    **{
        f"expert_{part}": in_layer(f"mixer.experts.{{expert}}.{part}_proj")
        + in_layer(f"mixer.experts.{part}_proj", stacked=True)
        for part in ("up", "down")
    },
    **shared_names("mixer.shared_experts"),
    "latent_in": in_layer("mixer.fc1_latent_proj"),
    "latent_out": in_layer("mixer.fc2_latent_proj"),
    "final_norm": (TensorName("norm_f"),),
}
_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "hybrid_override_pattern": "ME*-",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "intermediate_size": 21504,
    "mlp_hidden_act": "relu2",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "layer_norm_epsilon": 1e-5,
    "eos_token_id": 2,
}


def _mamba(config: ConfigFields) -> Mamba:
    def key(older: str, newer: str) -> str:
        return older if older in config.values else newer

    config.choice("mamba_hidden_act", "silu", "swish", default="silu")
    granite4.refuse_step_limit(config, key("mamba_dt_limit", "time_step_limit"))
    heads = config.integer("mamba_num_heads")
    return Mamba(
        heads=heads,
        groups=granite4.read_mamba_groups(config, key("mamba_n_groups", "n_groups"), heads),
        head_size=config.integer("mamba_head_dim"),
        state_size=config.integer("ssm_state_size"),
        taps=config.integer(key("mamba_d_conv", "conv_kernel")),
        bias=config.flag("use_bias"),
        convolution_bias=config.flag(key("mamba_conv_bias", "use_conv_bias")),
    )


def _attention(config: ConfigFields) -> Attention:
    config.refuse("attention_bias", "sliding_window")  # transformers does not apply them.
    unused_rope = replace(config, values={"rope_theta": 1e4})
    return replace(read_attention(config, None, unused_rope), rope=None)


def _mlp(config: ConfigFields) -> Mlp:
    size = config.integer("intermediate_size")
    activation = read_activation(config, "mlp_hidden_act")
    return Mlp(size, activation, gated=False, bias=config.flag("mlp_bias"))


def _experts(config: ConfigFields) -> Experts:
    config.refuse("mlp_bias")
    return read_experts(
        config,
        "n_routed_experts",
        _mlp(config),
        size=config.integer("moe_intermediate_size"),
        normalize=config.flag("norm_topk_prob"),
        router=sigmoid_router(config),
        shared=SharedExpert(config.integer("moe_shared_expert_intermediate_size")),
        latent=config.integer("moe_latent_size", 0, minimum=0),
    )


# By a layer's letter in the pattern, or its name in the list.
_READERS: dict[str, Callable[[ConfigFields], Block]] = {
    **dict.fromkeys(("M", *granite4.MAMBA_TYPES), _mamba),
    **dict.fromkeys(("*", *granite4.ATTENTION_TYPES), _attention),
    **dict.fromkeys(("-", "mlp"), _mlp),
    **dict.fromkeys(("E", "moe"), _experts),
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    key = next(filter(config.get, ("layers_block_type", "layer_types")), "hybrid_override_pattern")
    kinds = config.get(key) if type(config.get(key)) is str else config.items(key, str)
    if set(kinds) - _READERS.keys():
        raise config.unsupported(key, "supported: " + ", ".join(_READERS))
    blocks = {kind: _READERS[kind](config) for kind in dict.fromkeys(kinds)}
    if not any(block.mixes_tokens for block in blocks.values()):
        raise config.invalid(key, "with a Mamba or attention layer")
    spec = ModelSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        layers=tuple((blocks[kind],) for kind in kinds),
        norm_eps=config.number("layer_norm_epsilon"),
        tied=config.flag("tie_word_embeddings"),
    )
    positions = config.integer("max_position_embeddings", minimum=2)
    return ModelConfig(spec, positions, positions)


FAMILIES = {"nemotron_h": Family(_read, _NAMES, _DEFAULTS)}
