"""Gemma 4: heads that differ by layer, shared KV layers, per-layer embeddings, and experts."""

import math
from dataclasses import replace

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    Multimodal,
    read_attention,
    read_decoder,
    sliding_layers,
)
from cpuinfer.checkpoint.config.moe import EXPERT_GATE_UP, read_experts
from cpuinfer.checkpoint.config.names import TensorName, TensorNames, in_layer
from cpuinfer.checkpoint.families import gemma, llama
from cpuinfer.model.blocks.attention import Attention, ValueSpec
from cpuinfer.model.blocks.experts import Router
from cpuinfer.model.blocks.layer_inputs import AddInput, LayerInputs, Rescale
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.mlp_with_experts import MlpWithExperts
from cpuinfer.model.blocks.shared_kv import SharedKVAttention
from cpuinfer.model.spec import Block

# Experts are released as stacks. Quantisers give each a module.
_GATE_UP = in_layer("experts.gate_up_proj", EXPERT_GATE_UP, stacked=True)
_NAMES: TensorNames = {
    **gemma.NAMES,
    "layer_scalar": in_layer("layer_scalar"),
    "inputs_table": (TensorName("embed_tokens_per_layer"),),
    "inputs_projection": (TensorName("per_layer_model_projection"),),
    "inputs_norm": (TensorName("per_layer_projection_norm"),),
    "input_gate": in_layer("per_layer_input_gate"),
    "input_up": in_layer("per_layer_projection"),
    "input_output_norm": in_layer("post_per_layer_input_norm"),
    "dense_output_norm": in_layer("post_feedforward_layernorm_1"),
    "router_norm": in_layer("router.scale"),
    "router": in_layer("router.proj"),
    "expert_scales": in_layer("router.per_expert_scale"),
    "experts_norm": in_layer("pre_feedforward_layernorm_2"),
    "expert_gate": _GATE_UP + in_layer("experts.{expert}.gate_proj"),
    "expert_up": _GATE_UP + in_layer("experts.{expert}.up_proj"),
    "expert_down": in_layer("experts.down_proj", stacked=True)
    + in_layer("experts.{expert}.down_proj"),
    "experts_output_norm": in_layer("post_feedforward_layernorm_2"),
}
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_SHARED = llama.DEFAULTS | {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rope_parameters": _ROPES,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_GEMMA4 = _SHARED | {
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
_UNIFIED = _SHARED | {"max_position_embeddings": 262144, "sliding_window": 1024}
_HEAD_KEYS = ("head_dim", "num_key_value_heads")


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.choice("use_bidirectional_attention", "vision", default="vision")  # Text is causal.
    rope = config.section("rope_parameters").section("full_attention")
    model = read_decoder(config, max_len, rope=rope, activation_key="hidden_activation")
    count = len(model.spec.layers)
    mlp = model.spec.blocks(Mlp)[0]
    sliding = sliding_layers(model, config, lambda layer: (layer + 1) % 6)
    is_sliding = [bool(sliding(layer)) and layer < count - 1 for layer in range(count)]
    owners = count - config.integer("num_kv_shared_layers", 0, minimum=0)
    kv_sources = {is_sliding[layer]: layer for layer in range(owners)}
    if kv_sources.keys() != set(is_sliding):
        raise config.invalid("num_kv_shared_layers", "such that each type of layer has keys")
    attentions = _attentions(config, max_len, is_sliding)
    inputs = _input_size(config)

    def blocks(layer: int) -> tuple[Block, ...]:
        attention: Block = attentions[layer]
        shares_kv = layer >= owners
        if shares_kv:
            if attention != attentions[kv_sources[is_sliding[layer]]]:
                raise config.unsupported("per_layer_config", "shared keys need equal heads")
            attention = SharedKVAttention(attentions[layer], kv_sources[is_sliding[layer]])
        wide = shares_kv and config.flag("use_double_wide_mlp")
        return (
            *([LayerInputs(inputs)] if inputs and layer == 0 else []),
            attention,
            _feed_forward(config, replace(mlp, size=mlp.size * (2 if wide else 1))),
            *([AddInput(inputs, mlp.activation)] if inputs else []),
            Rescale(),
        )

    return model._replace(longest_context=model.context_length).amend(
        layers=tuple(map(blocks, range(count))),
        embedding_scale=math.sqrt(model.spec.hidden_size),
        logit_softcap=config.number("final_logit_softcapping", 0, zero=True),
    )


def _attentions(config: ConfigFields, max_len: int | None, sliding: list[bool]) -> list[Attention]:
    bias, one_matrix = config.flag("attention_bias"), config.flag("attention_k_eq_v")
    by_shape: dict[object, Attention] = {}
    layers = []
    for slides, layer_config in zip(sliding, _layer_configs(config, sliding), strict=True):
        key = (slides, *map(layer_config.integer, _HEAD_KEYS))
        if key not in by_shape:
            kind = "sliding_attention" if slides else "full_attention"
            by_shape[key] = replace(
                read_attention(
                    layer_config, max_len, config.section("rope_parameters").section(kind)
                ),
                scale=1.0,
                window=config.integer("sliding_window") if slides else 0,
                qkv_bias=bias,
                output_bias=bias,
                head_norms=True,
                output_norm=True,
                values=ValueSpec(normed=True, from_keys=one_matrix and not slides),
            )
        layers.append(by_shape[key])
    return layers


def _layer_configs(config: ConfigFields, sliding: list[bool]) -> list[ConfigFields]:
    """Returns each layer's config.

    Releases give the full layers' heads in two keys; transformers saves `per_layer_config`.
    """
    if "per_layer_config" not in config.values:
        full = {"head_dim": config.integer("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = config.integer("num_global_key_value_heads")
        wide = config.with_values(full)
        return [config if slides else wide for slides in sliding]
    layers = [config] * len(sliding)
    changes = config.section("per_layer_config")
    for layer in changes.values:
        if not (layer.isdecimal() and int(layer) < len(layers)):
            raise config.invalid("per_layer_config", "an object with layers' numbers as keys")
        layer_config = changes.section(layer)
        for key in sorted(layer_config.values.keys() - _HEAD_KEYS):
            raise layer_config.unsupported(key, "a layer may differ in " + " and ".join(_HEAD_KEYS))
        layers[int(layer)] = layer_config.with_defaults(config.values)
    return layers


def _input_size(config: ConfigFields) -> int:
    size = config.integer("hidden_size_per_layer_input", 0, minimum=0)
    if size and config.integer("vocab_size_per_layer_input", 0) != config.integer("vocab_size"):
        raise config.invalid("vocab_size_per_layer_input", "equal to vocab_size")
    return size


def _feed_forward(config: ConfigFields, mlp: Mlp) -> Block:
    if not config.flag("enable_moe_block"):
        return replace(mlp, output_norm=True)
    size = config.integer("moe_intermediate_size")
    router = Router(expert_scales=True)
    return MlpWithExperts(
        mlp, read_experts(config, "num_experts", mlp, "top_k_experts", size=size, router=router)
    )


# The `model_type` of each assistant, and of its layers.
ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_EXTRA_KEYS = ("per_layer_config", "use_bidirectional_attention")
FAMILIES = {
    "gemma4_text": Family(_read, _NAMES, _GEMMA4, {"gemma4": Multimodal(tied=True)}, _EXTRA_KEYS),
    "gemma4_unified_text": Family(
        _read, _NAMES, _UNIFIED, {"gemma4_unified": Multimodal(tied=True)}, _EXTRA_KEYS
    ),
}
