"""The config keys that families share, read into a spec that each family then amends."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from cpuinfer.checkpoint.fields import Fields
from cpuinfer.checkpoint.rope import context_lengths, read_rope
from cpuinfer.model.spec import Experts, LayerSpec, ModelSpec, Rope

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}
_MOST_LAYERS = 10_000
_LARGEST_HEAD = 4096


class Decoder(NamedTuple):
    """All that a config says about a model."""

    spec: ModelSpec
    context_length: int
    longest_context: int  # The most that --max-model-len may ask for.
    biased: tuple[str, ...] = ()  # The roles that have a bias.

    def amend(self, **changes: Any) -> "Decoder":
        return self._replace(spec=replace(self.spec, **changes))

    def amend_layers(self, change: Callable[[int, LayerSpec], LayerSpec]) -> "Decoder":
        return self.amend(layers=tuple(change(*pair) for pair in enumerate(self.spec.layers)))


def read_activation(config: Fields, key: str) -> Any:
    return _ACTIVATIONS[config.choice(key, *_ACTIVATIONS)]


def read_layer_count(config: Fields, key: str) -> int:
    if (count := config.integer(key)) > _MOST_LAYERS:
        raise config.invalid(key, f"at most {_MOST_LAYERS}")
    return count


def rope_fields(config: Fields) -> Fields:
    """transformers 5's `rope_parameters`, from them or from transformers 4's keys."""
    fields = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    fields = fields.over({key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")})
    key = "original_max_position_embeddings"  # The outer one wins.
    return replace(fields, values={**fields.values, key: config.get(key, fields.get(key))})


def rotary(config: Fields, fields: Fields, head_size: int, length: int | None) -> Rope:
    positions = config.integer("max_position_embeddings", minimum=2)
    length = length or context_lengths(fields, positions)[0]
    return read_rope(fields, head_size, positions, length)


def read_decoder(
    config: Fields,
    length: int | None,
    *,
    rope: Fields | None = None,
    partial_rotary: bool = False,
    activation_key: str = "hidden_act",
) -> Decoder:
    """A Llama without biases. `length` is an explicit --max-model-len."""
    hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_size = config.integer("head_dim", hidden_size // heads)
    if head_size % 2 or not 4 <= head_size <= _LARGEST_HEAD:
        raise config.invalid("head_dim", f"even and from 4 to {_LARGEST_HEAD}")
    rope = rope or rope_fields(config)
    if not partial_rotary and rope.get("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor", "in this family, RoPE turns whole heads")
    layer = LayerSpec(config.integer("intermediate_size"), rotary(config, rope, head_size, length))
    spec = ModelSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=(layer,) * read_layer_count(config, "num_hidden_layers"),
        norm_eps=config.number("rms_norm_eps"),
        attention_scale=1 / math.sqrt(head_size),
        activation=read_activation(config, activation_key),
        tied=config.flag("tie_word_embeddings"),
    )
    return Decoder(spec, *context_lengths(rope, config.integer("max_position_embeddings")))


def with_biases(decoder: Decoder, config: Fields, *, mlp: bool = False) -> Decoder:
    biased = ("q", "k", "v", "o") * config.flag("attention_bias")
    return decoder._replace(
        biased=biased + ("gate", "up", "down") * (mlp and config.flag("mlp_bias"))
    )


def sliding_layers(config: Fields, count: int, default: Callable[[int], bool]) -> list[bool]:
    """Which layers have a window: by `layer_types`, or else by the family's rule."""
    kinds = config.items("layer_types", str)
    if not kinds:
        return [default(index) for index in range(count)]
    if set(kinds) - {"full_attention", "sliding_attention"}:
        raise config.unsupported("layer_types", "supported: full_attention, sliding_attention")
    if len(kinds) != count:
        raise config.invalid("layer_types", f"a list of {count}, one for each layer")
    return [kind == "sliding_attention" for kind in kinds]


def with_windows(
    decoder: Decoder, config: Fields, default: Callable[[int], bool] = lambda index: True
) -> Decoder:
    sliding = sliding_layers(config, len(decoder.spec.layers), default)
    window = config.integer("sliding_window", 0, minimum=0)
    return decoder.amend_layers(lambda i, layer: replace(layer, window=window * sliding[i]))


def read_experts(config: Fields, count_key: str, *, normalize: bool) -> Experts:
    count, chosen = config.integer(count_key), config.integer("num_experts_per_tok")
    if chosen > count:
        raise config.invalid("num_experts_per_tok", f"at most the {count} experts")
    return Experts(count, chosen, normalize)
