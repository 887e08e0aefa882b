"""A `ModelSpec` as the fingerprint hashes it. A model's form never changes."""

from dataclasses import asdict, fields, is_dataclass
from typing import Any

from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import Experts
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.spec import Block, ModelSpec

# The flat form names these fields of the model, and the next ones follow from the weight files.
_FLAT_MODEL = (
    *("vocab_size", "hidden_size", "norm", "norm_eps", "norm_offset", "tied"),
    *("embedding_scale", "residual_scale", "logit_scale", "logit_softcap"),
)
_FLAT_FIELDS = {
    ModelSpec: {*_FLAT_MODEL, "layers", "positions"},
    Attention: {"heads", "kv_heads", "head_size", "scale", "rope", "window", "softcap"}
    | {"qkv_bias", "output_bias", "head_norms", "output_norm"},
    Mlp: {"size", "activation", "gated", "bias", "output_norm"},
    Experts: {"size", "activation", "count", "chosen", "normalize"},
}


def stable_form(spec: ModelSpec) -> dict[str, Any]:
    """The flat form of release 0.1 for every model that it can describe, and else the full one."""
    return _flat(spec) or _full(spec)


def _given(spec: Any) -> dict[str, Any]:
    """The fields that are not at their default."""
    values = ((field, getattr(spec, field.name)) for field in fields(spec))
    return {field.name: value for field, value in values if value != field.default}


def _full(value: Any) -> Any:
    if is_dataclass(value):
        return {type(value).__name__: {name: _full(v) for name, v in _given(value).items()}}
    return [_full(item) for item in value] if isinstance(value, tuple) else value


def _flat(spec: ModelSpec) -> dict[str, Any] | None:
    """Attention and an MLP in every layer, with the same heads and activation throughout."""
    if not _is_flat(spec):
        return None
    layers, shared = [], []
    for layer in spec.layers:
        match layer:
            case (Attention() as a, Mlp() | Experts() as mlp) if _is_flat(a) and _is_flat(mlp):
                routing = ("count", "chosen", "normalize") * isinstance(mlp, Experts)
                experts = {name: getattr(mlp, name) for name in routing} or None
                rope = a.rope and asdict(a.rope)
                layers.append(
                    {"mlp_size": mlp.size, "rope": rope, "window": a.window, "experts": experts}
                )
                shared.append(
                    {"heads": a.heads, "kv_heads": a.kv_heads, "head_size": a.head_size}
                    | {"attention_scale": a.scale, "attention_softcap": a.softcap}
                    | {"activation": mlp.activation}
                )
            case _:
                return None
    if any(own != shared[0] for own in shared):
        return None
    return {name: getattr(spec, name) for name in _FLAT_MODEL} | shared[0] | {"layers": layers}


def _is_flat(spec: ModelSpec | Block) -> bool:
    return _given(spec).keys() <= _FLAT_FIELDS.get(type(spec), set())
