"""Types with which a family names the tensor of each role."""

from collections.abc import Mapping
from typing import NamedTuple


class TensorName(NamedTuple):
    """A module's name and layout. The name has `{layer}` and `{expert}` to fill in."""

    module: str
    fused: tuple[str, ...] = ()  # The roles whose outputs lie side by side in it.
    followed_by: tuple[str, ...] = ()  # Further roles, whose outputs come after those.
    transposed: bool = False  # [inputs, outputs]
    either_order: bool = False  # It is transposed, scales and all, if only that fits its shape.
    stacked: bool = False  # A first axis runs over the experts.
    by_head: bool = False  # The fused roles interleave, once for each head of the one with fewest.
    by_row: bool = False  # They interleave row by row.
    rope_interleaved: bool = False  # RoPE pairs each even dimension of a head with the next.
    rope_by_halves: bool = False  # RoPE pairs dimensions within each half of a head.
    outside: bool = False  # The name does not start with the decoder's prefix.


TensorNames = Mapping[str, tuple[TensorName, ...]]  # A role's names are tried in order.

QKV = ("q", "k", "v")
GATE_UP = ("gate", "up")

# What comes before those names: in a language model, in a bare decoder, and in a multimodal model.
PREFIXES = (
    *("model.", "transformer.", "backbone.", ""),
    *("language_model.model.", "model.language_model.", "model.text_model.", "language_model."),
    *("bert.", "roberta.", "mpnet."),
)
HEADS = ("lm_head", "language_model.lm_head")


def in_layer(module: str, fused: tuple[str, ...] = (), **layout: bool) -> tuple[TensorName, ...]:
    return (TensorName("layers.{layer}." + module, fused, (), **layout),)


def named(start: str, modules: Mapping[str, str], outside: bool = False) -> TensorNames:
    """Name each role's module, with `start` before it."""
    return {role: (TensorName(start + name, outside=outside),) for role, name in modules.items()}
