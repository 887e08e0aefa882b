"""Parses `config.json`: finds the family, also inside a multimodal model, and reads the decoder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import ModelConfig, Multimodal
from cpuinfer.checkpoint.config.names import TensorNames
from cpuinfer.checkpoint.encoders.pipeline import PoolingConfig
from cpuinfer.checkpoint.families import families
from cpuinfer.checkpoint.files.text import read_json
from cpuinfer.errors import CpuinferError

# Settings of any family that change the arithmetic when they are on.
_UNIMPLEMENTED = (
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "clip_qkv",
    "dual_chunk_attention_config",
    "is_encoder_decoder",
    "per_layer_config",
    "pruned_heads",
    "rope_interleaved",
    "use_bidirectional_attention",
)
_VERSIONS = {"deepseek": "DeepSeek V2 to V3.1 and R1", "glm": "the text models of GLM-4 to 4.7"}
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")


class CheckpointConfig(NamedTuple):
    """A parsed config: the model, its family, its tensors' names and its end tokens."""

    architecture: str
    family: str  # The `model_type` of its text.
    model: ModelConfig
    names: TensorNames
    eos_ids: frozenset[int]
    vision: bool = False
    pooling_config: PoolingConfig | None = None  # None unless it is an encoder.


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ConfigFields:
    path = folder / "config.json"
    return ConfigFields(_overridden(read_json(path), overrides or {}), str(path))


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies overrides: key by key in a nested config such as `text_config`, else by replacing."""
    nested = {
        key: _overridden(config[key], value)
        for key, value in overrides.items()
        if key.endswith("_config") and isinstance(config.get(key), dict) and isinstance(value, dict)
    }
    return {**config, **overrides, **nested}


def parse_config(config: ConfigFields, max_model_len: int | None) -> CheckpointConfig:
    model_type = config.get("model_type")
    architecture = (config.items("architectures", str) or [str(model_type)])[0]
    known = families()
    multimodal = {
        wrapper_type: (name, wrapper)
        for name, family in known.items()
        for wrapper_type, wrapper in family.multimodal.items()
    }
    if model_type not in (*known, *multimodal):
        raise CpuinferError(
            f"{config.file}: architecture {architecture!r} (model_type {model_type!r}) is not "
            f"supported; {_supported(str(model_type), known)}"
        )
    if config.get("architectures") and not architecture.endswith(_GENERATORS):
        raise config.unsupported("architectures", "it does not generate text")
    vision = model_type in multimodal
    text = _text_config(config, *multimodal[model_type]) if vision else config
    name = text.choice("model_type", *known)
    family = known[name]
    text = text.with_defaults(family.defaults)
    text.refuse(*(key for key in _UNIMPLEMENTED if key not in family.extra_keys))
    if not text.flag("is_causal", True):
        raise text.unsupported("is_causal")
    model = family.read(text, max_model_len)
    if vision and config.flag("tie_word_embeddings", multimodal[model_type][1].tied):
        model = model.amend(tied=True)
    eos_ids = read_eos_ids(config) or read_eos_ids(text)
    return CheckpointConfig(architecture, name, model, family.names, eos_ids, vision)


def _supported(model_type: str, known: Iterable[str]) -> str:
    """Says which versions of this line of models run, or else which families do."""
    for line, versions in _VERSIONS.items():
        if model_type.startswith(line):
            return f"of this line, {versions} are"
    return "supported: " + ", ".join(known)


def _text_config(config: ConfigFields, family: str, wrapper: Multimodal) -> ConfigFields:
    name = config.get("model_type")
    # Qwen2-VL releases keep the decoder's keys at the top.
    text = config.section("text_config") if config.get("text_config") is not None else config
    if text.get("model_type") in (None, name, f"{name}_text"):
        return text.with_values({"model_type": family, **wrapper.fixed}).with_defaults(
            wrapper.defaults
        )
    return text


def read_eos_ids(config: ConfigFields, key: str = "eos_token_id") -> frozenset[int]:
    if type(value := config.get(key)) is int:
        return frozenset([value])
    return frozenset(config.items(key, int))
