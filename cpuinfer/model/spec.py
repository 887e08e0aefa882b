"""What a checkpoint says about the arithmetic, in one vocabulary for every family."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """Dimension i of a head turns with dimension i + len(frequencies); the rest do not turn."""

    frequencies: tuple[float, ...]  # Radians per position. fp32 values, equal on every machine.
    amplitude: float = 1.0  # Multiplies cos and sin.


@dataclass(frozen=True)
class Experts:
    """Softmax over the router's logits picks `chosen` of `count` MLPs."""

    count: int
    chosen: int
    normalize: bool  # Whether the chosen experts' weights are rescaled to sum to one.


@dataclass(frozen=True)
class LayerSpec:
    mlp_size: int  # Of one expert, where there are experts.
    rope: Rope | None
    window: int = 0  # A token sees this many tokens, itself included; 0 is all.
    experts: Experts | None = None


@dataclass(frozen=True)
class ModelSpec:
    """Optional parts (biases, gates, further norms, positions) follow from the tensors present."""

    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    attention_scale: float  # Multiplies q . k, before soft-capping.
    norm: Literal["rms", "layer"] = "rms"
    norm_offset: float = 0.0  # Added to every norm's weight.
    activation: Literal["silu", "gelu_tanh", "gelu"] = "silu"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # Multiplies a block's output before it joins the residual.
    logit_scale: float = 1.0  # Multiplies logits, before soft-capping.
    attention_softcap: float = 0.0  # cap * tanh(x / cap); 0 is off.
    logit_softcap: float = 0.0
    tied: bool = False  # The embedding is the output head too.
