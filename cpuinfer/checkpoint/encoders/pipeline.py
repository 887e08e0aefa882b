"""Reads what sentence-transformers' files add: pooling, dense layers, prompts and a limit."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cpuinfer.checkpoint.config.fields import ConfigFields, read_fields, read_optional
from cpuinfer.checkpoint.files.text import read_json
from cpuinfer.model.blocks.pooling import Dense

MODULES, MODULE_WEIGHTS = "modules.json", "model.safetensors"
# As patterns, for a download.
FILES = (
    *(MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("*_Pooling/config.json", "*_Dense/config.json", f"*_Dense/{MODULE_WEIGHTS}"),
)
_POOLINGS = {  # By the switch that older files have for each.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "GELU": "gelu", "SiLU": "silu"}


@dataclass(frozen=True)
class PoolingConfig:
    """The steps around an encoder: on a text before the model, and on its row after it."""

    scores: bool  # Whether it takes pairs and gives scores.
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    normalize: bool = False
    sigmoid: bool = False
    folders: tuple[str, ...] = ()  # Of modules with weights of their own.


@dataclass
class Pipeline:
    """The modules that follow the transformer."""

    pooling: str | None = None
    pools_prompt: bool = True
    dense: list[Dense] = field(default_factory=list)  # Each one's role is its folder.
    normalize: bool = False


def read_pipeline(folder: Path) -> Pipeline:
    pipeline = Pipeline()
    path = folder / MODULES
    listed = read_json(path, list) if os.path.lexists(path) else []
    modules = ConfigFields({"modules": listed}, str(path)).items("modules", dict)
    for index, values in enumerate(modules):
        module = ConfigFields(values, str(path), f"[{index}].")
        kind, name = _class_name(module, "type"), str(module.get("path", ""))
        if name != Path(name).name or name == "..":
            raise module.invalid("path", "a folder beside it")
        if kind == "Transformer" and index == 0 and not name:
            continue
        if kind == "Pooling" and index == 1:
            config = read_fields(folder / name / "config.json")
            pipeline.pooling = _pooling(config)
            pipeline.pools_prompt = config.flag("include_prompt", True)
        elif kind == "Dense" and pipeline.pooling and not pipeline.normalize:
            config = read_fields(folder / name / "config.json")
            pipeline.dense.append(_dense(config, name))
        elif kind == "Normalize" and pipeline.pooling:
            pipeline.normalize = True
        else:
            raise module.unsupported("type", "supported: Transformer, Pooling, Dense, Normalize")
    return pipeline


def read_pooling_config(
    folder: Path, config: ConfigFields, pipeline: Pipeline, scores: bool
) -> PoolingConfig:
    general = read_optional(folder / "config_sentence_transformers.json")
    prompts = general.section("prompts")
    texts = {name: str(prompts.get(name, "")) for name in prompts.values}
    return PoolingConfig(
        scores=scores,
        lowercase=read_optional(folder / "sentence_bert_config.json").flag("do_lower_case"),
        prompts=texts,
        default_prompt=texts.get(general.choice("default_prompt_name", None, *texts), ""),
        pools_prompt=pipeline.pools_prompt,
        normalize=pipeline.normalize,
        sigmoid=scores and _has_sigmoid(general, config),
        folders=tuple(dense.role for dense in pipeline.dense),
    )


def read_length(folder: Path, positions: int) -> int:
    """Reads the length of the longest input that the model was made for."""
    sbert = read_optional(folder / "sentence_bert_config.json")
    if sbert.get("max_seq_length") is not None:
        return min(sbert.integer("max_seq_length", minimum=2), positions)
    tokenizer = read_optional(folder / "tokenizer_config.json")  # Where no limit is 1e30.
    return max(2, int(min(tokenizer.number("model_max_length", positions), positions)))


def _pooling(config: ConfigFields) -> str:
    if config.get("pooling_mode") is not None:
        return str(config.choice("pooling_mode", *_POOLINGS.values()))
    chosen = [key for key in config.values if key.startswith("pooling_mode") and config.flag(key)]
    if len(chosen) > 1 or not set(chosen) <= _POOLINGS.keys():
        raise config.unsupported(chosen[-1], "supported: one of " + ", ".join(_POOLINGS))
    return _POOLINGS[chosen[0]] if chosen else "mean"


def _dense(config: ConfigFields, role: str) -> Dense:
    config.refuse("use_residual")
    config.choice("module_input_name", "sentence_embedding", default="sentence_embedding")
    activation = _class_name(config, "activation_function", "Tanh")
    if activation not in _ACTIVATIONS:
        raise config.unsupported("activation_function", "supported: " + ", ".join(_ACTIVATIONS))
    sizes = config.integer("in_features"), config.integer("out_features")
    return Dense(role, *sizes, config.flag("bias", True), _ACTIVATIONS[activation])


def _has_sigmoid(general: ConfigFields, config: ConfigFields) -> bool:
    """Reads a cross-encoder's activation, which three generations of files keep in three places."""
    for fields, key in (
        (general, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if fields.get(key) is not None:
            if (name := _class_name(fields, key)) not in ("Identity", "Sigmoid"):
                raise fields.unsupported(key, "supported: Identity, Sigmoid")
            return name == "Sigmoid"
    return True


def _class_name(fields: ConfigFields, key: str, default: str = "") -> str:
    return str(fields.get(key, default)).rpartition(".")[2]
