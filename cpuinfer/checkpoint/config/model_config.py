"""Defines a model family, and reads the config keys that most families share.

A family starts from the `ModelConfig` of `read_decoder`, and amends it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.names import TensorNames
from cpuinfer.checkpoint.config.rope import context_lengths, length_notices, read_rope, rope_type
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.spec import B, Block, ModelSpec, Rope

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "relu": "relu",
    "relu2": "relu2",
}
_MOST_LAYERS = 10_000
_LARGEST_HEAD = 4096

LayerFilter = Callable[[int], object]  # Picks layers by their index.


def all_layers(layer: int) -> bool:
    return True


class ModelConfig(NamedTuple):
    """A model's spec and context lengths, as its family reads them from a config."""

    spec: ModelSpec
    context_length: int
    longest_context: int  # The most that --max-model-len may ask for.
    notices: tuple[str, ...] = ()

    def amend(self, **changes: Any) -> Self:
        return self._replace(spec=replace(self.spec, **changes))

    def amend_blocks(
        self, kind: type[Block], where: LayerFilter = all_layers, **changes: Any
    ) -> Self:
        def amended(block: Any) -> Block:
            return replace(block, **changes)

        return self.swap_blocks(kind, amended, where)

    def swap_blocks(
        self, kind: type[B], swap: Callable[[B], Block], where: LayerFilter = all_layers
    ) -> Self:
        return self.amend(
            layers=tuple(
                tuple(swap(b) if isinstance(b, kind) and where(index) else b for b in layer)
                for index, layer in enumerate(self.spec.layers)
            )
        )


class Multimodal(NamedTuple):
    """A vision or audio model whose text runs through a family's decoder."""

    tied: bool = False  # Whether the head is tied, if the config does not say.
    defaults: Mapping[str, Any] = {}  # For its `text_config`; they override the family's.
    fixed: Mapping[str, Any] = {}  # What transformers does, whatever the `text_config` says.


class Family(NamedTuple):
    """One `model_type`: how its config is read, and what its tensors are called."""

    read: Callable[[ConfigFields, int | None], ModelConfig]  # From a config and --max-model-len.
    names: TensorNames
    defaults: Mapping[str, Any]  # What transformers assumes for a key that a config omits.
    # By `model_type`. A `text_config` may name another family.
    multimodal: Mapping[str, Multimodal] = {}
    extra_keys: tuple[str, ...] = ()  # Settings that other families refuse, and this one reads.


def read_activation(config: ConfigFields, key: str) -> str:
    return _ACTIVATIONS[config.choice(key, *_ACTIVATIONS)]


def read_layer_count(config: ConfigFields, key: str) -> int:
    if (count := config.integer(key)) > _MOST_LAYERS:
        raise config.invalid(key, f"at most {_MOST_LAYERS}")
    return count


def rope_fields(config: ConfigFields) -> ConfigFields:
    """Returns RoPE's settings as transformers 5's `rope_parameters`, from either version's keys."""
    fields = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    fields = fields.with_defaults(
        {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    )
    key = "original_max_position_embeddings"  # The outer one wins.
    return fields.with_values({key: config.get(key, fields.get(key))})


def read_head_rope(
    config: ConfigFields, fields: ConfigFields, head_size: int, max_len: int | None
) -> Rope:
    positions = config.integer("max_position_embeddings", minimum=2)
    max_len = max_len or context_lengths(fields, positions)[0]
    return read_rope(fields, head_size, positions, max_len)


def read_attention(
    config: ConfigFields, max_len: int | None, rope: ConfigFields, *, partial_rotary: bool = False
) -> Attention:
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    size = config.integer("head_dim", config.integer("hidden_size") // heads)
    if size % 2 or not 4 <= size <= _LARGEST_HEAD:
        raise config.invalid("head_dim", f"even and from 4 to {_LARGEST_HEAD}")
    is_full_rotary = not partial_rotary and rope_type(rope) != "proportional"
    if is_full_rotary and rope.get("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor", "in this family, RoPE turns whole heads")
    return Attention(
        heads, kv_heads, size, 1 / math.sqrt(size), read_head_rope(config, rope, size, max_len)
    )


def read_plain_attention(
    config: ConfigFields, hidden_key: str, heads_key: str, bias: bool
) -> Attention:
    """Reads multi-head attention without RoPE, whose heads divide the hidden size."""
    hidden, heads = config.integer(hidden_key), config.integer(heads_key)
    if hidden % heads:
        raise config.invalid(heads_key, f"a divisor of {hidden_key}, {hidden}")
    size = hidden // heads
    return Attention(heads, heads, size, 1 / math.sqrt(size), None, qkv_bias=bias, output_bias=bias)


def read_decoder(
    config: ConfigFields,
    max_len: int | None,
    *,
    rope: ConfigFields | None = None,
    partial_rotary: bool = False,
    activation_key: str = "hidden_act",
) -> ModelConfig:
    """Reads a Llama without biases. `max_len` is an explicit --max-model-len."""
    rope = rope or rope_fields(config)
    attention = read_attention(config, max_len, rope, partial_rotary=partial_rotary)
    mlp = Mlp(config.integer("intermediate_size"), read_activation(config, activation_key))
    spec = ModelSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        layers=((attention, mlp),) * read_layer_count(config, "num_hidden_layers"),
        norm_eps=config.number("rms_norm_eps"),
        tied=config.flag("tie_word_embeddings"),
    )
    positions = config.integer("max_position_embeddings")
    default_len, longest = context_lengths(rope, positions)
    return ModelConfig(
        spec, default_len, longest, length_notices(rope, positions, max_len or default_len)
    )


def with_attention_bias(model: ModelConfig, config: ConfigFields) -> ModelConfig:
    bias = config.flag("attention_bias")
    return model.amend_blocks(Attention, qkv_bias=bias, output_bias=bias)


def layer_types(config: ConfigFields, count: int, *supported: str) -> list[str]:
    """Reads the type of each layer. The list is empty if the config does not say."""
    kinds = config.items("layer_types", str)
    if set(kinds) - set(supported):
        raise config.unsupported("layer_types", "supported: " + ", ".join(supported))
    if kinds and len(kinds) != count:
        raise config.invalid("layer_types", f"a list of {count}, one for each layer")
    return kinds


def sliding_layers(model: ModelConfig, config: ConfigFields, default: LayerFilter) -> LayerFilter:
    """Picks the layers with a window, by `layer_types` or else by the family's `default`."""
    kinds = layer_types(config, len(model.spec.layers), "full_attention", "sliding_attention")
    return (lambda layer: kinds[layer] == "sliding_attention") if kinds else default


def with_windows(
    model: ModelConfig, config: ConfigFields, default: LayerFilter = all_layers
) -> ModelConfig:
    window = config.integer("sliding_window", 0, minimum=0)
    return model.amend_blocks(Attention, sliding_layers(model, config, default), window=window)


def with_optional_windows(
    model: ModelConfig, config: ConfigFields, default: LayerFilter
) -> ModelConfig:
    """Adds sliding windows if `use_sliding_window` is set."""
    if config.flag("use_sliding_window"):
        return with_windows(model, config, default)
    if any(map(sliding_layers(model, config, lambda _: False), range(len(model.spec.layers)))):
        raise config.invalid("use_sliding_window", "true where layer_types has sliding layers")
    return model
