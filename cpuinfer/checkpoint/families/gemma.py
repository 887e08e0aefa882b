"""Gemma 1 to 3: norms of 1 + w and a scaled embedding; from 2 on, windows and output norms."""

import math

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    Multimodal,
    read_decoder,
    read_head_rope,
    rope_fields,
    sliding_layers,
    with_attention_bias,
    with_windows,
)
from cpuinfer.checkpoint.config.names import TensorNames, in_layer
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.mlp import Mlp

NAMES: TensorNames = {
    **llama.NAMES,
    "attention_output_norm": in_layer("post_attention_layernorm"),
    "mlp_norm": in_layer("pre_feedforward_layernorm"),
    "mlp_output_norm": in_layer("post_feedforward_layernorm"),
}
_GEMMA = llama.DEFAULTS | {
    "vocab_size": 256000,
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_GEMMA2_OR_3 = _GEMMA | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2 = _GEMMA2_OR_3 | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
_GEMMA3 = _GEMMA2_OR_3 | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10000.0,
}


def _as_gemma(model: ModelConfig, config: ConfigFields) -> ModelConfig:
    scale = math.sqrt(model.spec.hidden_size)
    return with_attention_bias(model, config).amend(norm_offset=1.0, embedding_scale=scale)


def _gemma(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = _as_gemma(read_decoder(config, max_len), config)
    if config.get("hidden_act") == "gelu":  # The releases say so, but were trained with tanh.
        return model.amend_blocks(Mlp, activation="gelu_tanh")
    return model


def _gemma2_or_3(config: ConfigFields, max_len: int | None, rope: ConfigFields) -> ModelConfig:
    model = read_decoder(config, max_len, rope=rope, activation_key="hidden_activation")
    model = _as_gemma(model, config).amend_blocks(
        Attention,
        scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
        softcap=config.number("attn_logit_softcapping", 0, zero=True),
        output_norm=True,
    )
    cap = config.number("final_logit_softcapping", 0, zero=True)
    return model.amend_blocks(Mlp, output_norm=True).amend(logit_softcap=cap)


def _gemma2(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = _gemma2_or_3(config, max_len, rope_fields(config))
    return with_windows(model, config, lambda layer: layer % 2 == 0)


def _gemma3(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.refuse("attn_logit_softcapping")  # transformers reads it, and does not apply it.
    kinds = config.section("rope_parameters")
    for key in kinds.values.keys() - {"full_attention", "sliding_attention"}:
        raise kinds.unsupported(key, "Gemma 3 has one entry for each type of layer")
    full = kinds.section("full_attention").with_defaults({"rope_theta": config.get("rope_theta")})
    if config.get("rope_scaling"):
        full = config.section("rope_scaling").with_defaults(full.values)
    local = kinds.section("sliding_attention")
    local = local.with_defaults({"rope_theta": config.get("rope_local_base_freq")})

    model = _gemma2_or_3(config, max_len, full).amend_blocks(Attention, head_norms=True)
    period = config.integer("sliding_window_pattern", 6)
    sliding = sliding_layers(model, config, lambda layer: (layer + 1) % period)
    rope = read_head_rope(config, local, model.spec.blocks(Attention)[0].head_size, max_len)
    model = with_windows(model, config, sliding).amend_blocks(Attention, sliding, rope=rope)
    return model._replace(longest_context=model.context_length)


FAMILIES = {
    "gemma": Family(_gemma, llama.NAMES, _GEMMA),
    "gemma2": Family(_gemma2, NAMES, _GEMMA2),
    "gemma3_text": Family(_gemma3, NAMES, _GEMMA3, {"gemma3": Multimodal(tied=True)}),
}
