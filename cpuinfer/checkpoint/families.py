"""Each family: how it differs from Llama, its tensor names, and the values of omitted keys."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from cpuinfer.checkpoint import names
from cpuinfer.checkpoint.decoder import (
    Decoder,
    read_activation,
    read_decoder,
    read_experts,
    read_layer_count,
    rope_fields,
    rotary,
    sliding_layers,
    with_biases,
    with_windows,
)
from cpuinfer.checkpoint.defaults import DEFAULTS
from cpuinfer.checkpoint.fields import Fields
from cpuinfer.model.spec import LayerSpec, ModelSpec


class Family(NamedTuple):
    read: Callable[[Fields, int | None], Decoder]  # From a config and --max-model-len.
    names: names.Names
    defaults: Mapping[str, Any]


def llama(config: Fields, length: int | None) -> Decoder:
    return with_biases(read_decoder(config, length), config, mlp=True)


def mistral(config: Fields, length: int | None) -> Decoder:
    return with_windows(read_decoder(config, length), config)


def mixtral(config: Fields, length: int | None) -> Decoder:
    return _all_sparse(mistral(config, length), config)


def _all_sparse(decoder: Decoder, config: Fields) -> Decoder:
    experts = read_experts(config, "num_local_experts", normalize=True)
    return decoder.amend_layers(lambda _, layer: replace(layer, experts=experts))


def _qwen(config: Fields, length: int | None, first_sliding: int) -> Decoder:
    decoder = read_decoder(config, length)
    if config.flag("use_sliding_window"):
        return with_windows(decoder, config, lambda index: index >= first_sliding)
    if any(sliding_layers(config, len(decoder.spec.layers), lambda _: False)):
        raise config.invalid("use_sliding_window", "true where layer_types has sliding layers")
    return decoder


def qwen2(config: Fields, length: int | None) -> Decoder:
    decoder = _qwen(config, length, config.integer("max_window_layers", 0, minimum=0))
    return decoder._replace(biased=names.QKV)


def qwen3(config: Fields, length: int | None) -> Decoder:
    return with_biases(qwen2(config, length), config)


def qwen3_moe(config: Fields, length: int | None) -> Decoder:
    key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    experts = read_experts(config, key, normalize=config.flag("norm_topk_prob"))
    size, step = config.integer("moe_intermediate_size"), config.integer("decoder_sparse_step")
    dense = config.items("mlp_only_layers", int)

    def sparse(index: int, layer: LayerSpec) -> LayerSpec:
        if index in dense or (index + 1) % step:
            return layer
        return replace(layer, mlp_size=size, experts=experts)

    return with_biases(_qwen(config, length, 0), config).amend_layers(sparse)


def _gemma(decoder: Decoder, config: Fields) -> Decoder:
    scale = math.sqrt(decoder.spec.hidden_size)
    return with_biases(decoder, config).amend(norm_offset=1.0, embedding_scale=scale)


def gemma(config: Fields, length: int | None) -> Decoder:
    decoder = _gemma(read_decoder(config, length), config)
    # The releases say "gelu", and were trained with its tanh form.
    return decoder.amend(activation="gelu_tanh") if config.get("hidden_act") == "gelu" else decoder


def _gemma2(config: Fields, length: int | None, rope: Fields) -> Decoder:
    decoder = read_decoder(config, length, rope=rope, activation_key="hidden_activation")
    return _gemma(decoder, config).amend(
        attention_scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
        attention_softcap=config.number("attn_logit_softcapping", 0, zero=True),
        logit_softcap=config.number("final_logit_softcapping", 0, zero=True),
    )


def gemma2(config: Fields, length: int | None) -> Decoder:
    decoder = _gemma2(config, length, rope_fields(config))
    return with_windows(decoder, config, lambda index: index % 2 == 0)


def gemma3(config: Fields, length: int | None) -> Decoder:
    config.refuse("attn_logit_softcapping")  # transformers reads it, and does not apply it.
    kinds = config.section("rope_parameters")
    for key in kinds.values.keys() - {"full_attention", "sliding_attention"}:
        raise kinds.unsupported(key, "Gemma 3 has one entry for each type of layer")
    full = kinds.section("full_attention").over({"rope_theta": config.get("rope_theta")})
    if config.get("rope_scaling"):
        full = config.section("rope_scaling").over(full.values)
    local = kinds.section("sliding_attention")
    local = local.over({"rope_theta": config.get("rope_local_base_freq")})
    decoder = _gemma2(config, length, full)
    local_rope = rotary(config, local, decoder.spec.head_size, length)
    period = config.integer("sliding_window_pattern", 6)
    sliding = sliding_layers(config, len(decoder.spec.layers), lambda i: (i + 1) % period > 0)
    decoder = with_windows(decoder, config, sliding.__getitem__)
    return decoder.amend_layers(
        lambda index, layer: replace(layer, rope=local_rope) if sliding[index] else layer
    )._replace(longest_context=decoder.context_length)


def phi3(config: Fields, length: int | None) -> Decoder:
    rope = rope_fields(config)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # longrope's earlier names
        rope = replace(rope, values={**rope.values, "rope_type": "longrope"})
    return with_windows(read_decoder(config, length, rope=rope, partial_rotary=True), config)


def granite(config: Fields, length: int | None) -> Decoder:
    return llama(config, length).amend(
        attention_scale=config.number("attention_multiplier", 1),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def granite_moe(config: Fields, length: int | None) -> Decoder:
    config.refuse("mlp_bias", "shared_intermediate_size")
    return _all_sparse(granite(config, length), config)


def gpt2(config: Fields, length: int | None) -> Decoder:
    config.refuse("scale_attn_by_inverse_layer_idx")
    hidden_size, heads = config.integer("n_embd"), config.integer("n_head")
    if hidden_size % heads:
        raise config.invalid("n_head", f"a divisor of n_embd, {hidden_size}")
    head_size, positions = hidden_size // heads, config.integer("n_positions", minimum=2)
    layer = LayerSpec(config.integer("n_inner", 4 * hidden_size), rope=None)
    spec = ModelSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        layers=(layer,) * read_layer_count(config, "n_layer"),
        norm_eps=config.number("layer_norm_epsilon"),
        attention_scale=1 / math.sqrt(head_size) if config.flag("scale_attn_weights") else 1.0,
        norm="layer",
        activation=read_activation(config, "activation_function"),
        tied=config.flag("tie_word_embeddings"),
    )
    biased = (*names.QKV, "o", "up", "down", "attention_norm", "mlp_norm", "final_norm")
    return Decoder(spec, positions, positions, biased)


# By the config's `model_type`.
FAMILIES = {
    model_type: Family(read, table, DEFAULTS[model_type])
    for model_type, read, table in (
        ("llama", llama, names.LLAMA),
        ("mistral", mistral, names.LLAMA),
        ("mixtral", mixtral, names.MIXTRAL),
        ("qwen2", qwen2, names.LLAMA),
        ("qwen3", qwen3, names.QWEN3),
        ("qwen3_moe", qwen3_moe, names.QWEN3_MOE),
        ("gemma", gemma, names.LLAMA),
        ("gemma2", gemma2, names.GEMMA2),
        ("gemma3_text", gemma3, names.GEMMA3),
        ("phi3", phi3, names.PHI3),
        ("granite", granite, names.LLAMA),
        ("granitemoe", granite_moe, names.GRANITE_MOE),
        ("gpt2", gpt2, names.GPT2),
    )
}
