"""Parses the config of an embedder or a reranker."""

import re
from dataclasses import replace
from pathlib import Path

from cpuinfer.checkpoint.config.checkpoint_config import CheckpointConfig, parse_config
from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import ModelConfig
from cpuinfer.checkpoint.config.names import TensorName, TensorNames
from cpuinfer.checkpoint.encoders import bert, modernbert
from cpuinfer.checkpoint.encoders.bert import is_reranker
from cpuinfer.checkpoint.encoders.pipeline import (
    MODULE_WEIGHTS,
    MODULES,
    PoolingConfig,
    read_length,
    read_pipeline,
    read_pooling_config,
)
from cpuinfer.checkpoint.files.safetensors import read_headers
from cpuinfer.checkpoint.files.stored import DiskArray
from cpuinfer.errors import CpuinferError
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.norms import Normalize
from cpuinfer.model.blocks.pooling import Dense
from cpuinfer.model.encoder import EncoderSpec

FAMILIES = {**bert.FAMILIES, **modernbert.FAMILIES}
_TRAINING_HEADS = "cls|lm_head|position_ids"
_BIDIRECTIONAL = "use_bidirectional_attention"


def is_encoder_only(config: ConfigFields) -> bool:
    """Tells whether the model can embed or rerank, and not generate."""
    known = config.get("model_type") in list(FAMILIES)
    return known or is_reranker(config) or config.get(_BIDIRECTIONAL) is True


def parse_encoder_config(
    folder: Path, config: ConfigFields, max_model_len: int | None
) -> CheckpointConfig:
    architecture = (config.items("architectures", str) or [str(config.get("model_type"))])[0]
    if is_reranker(config) and len(config.section("id2label").values) != 1:
        raise config.unsupported("architectures", "it classifies; a reranker has one label")
    causal = config.get("model_type") not in list(FAMILIES)
    if causal:
        model, names = _from_decoder(config, max_model_len)
    else:
        family = FAMILIES[config.get("model_type")]
        model = family.read(config.with_defaults(family.defaults), max_model_len)
        names = family.names

    pipeline = read_pipeline(folder)
    spec = model.spec
    assert isinstance(spec, EncoderSpec)
    if not is_reranker(config):
        causal &= not config.flag(_BIDIRECTIONAL)
        spec = spec.pooled(pipeline.pooling or ("lasttoken" if causal else "mean"))
        width = spec.hidden_size
        for dense in pipeline.dense:
            if dense.inputs != width:
                raise CpuinferError(
                    f"{folder / dense.role} takes {dense.inputs} inputs, not {width}"
                )
            spec = spec.closed_by(dense)
            width = dense.outputs
            names = {**names, dense.role: (TensorName(f"{dense.role}/linear", outside=True),)}
    elif pipeline.pooling:
        raise CpuinferError(f"{folder / MODULES} pools a model that has a head for scores")
    length = read_length(folder, model.context_length)
    return CheckpointConfig(
        architecture,
        str(config.get("model_type")),
        model._replace(spec=replace(spec, tied=True), context_length=max_model_len or length),
        names,
        frozenset(),
        pooling_config=read_pooling_config(folder, config, pipeline, is_reranker(config)),
    )


def encoder_tensors(
    folder: Path, stored: dict[str, DiskArray], pooling_config: PoolingConfig
) -> dict[str, DiskArray]:
    """Adds the dense modules' tensors, drops the training heads, and updates old names."""
    unused = _TRAINING_HEADS if pooling_config.scores else _TRAINING_HEADS + "|pooler"
    tensors = {
        name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): tensor
        for name, tensor in stored.items()
        if not re.search(rf"(^|\.)({unused})(\.|$)", name)
    }
    for module in pooling_config.folders:
        found = read_headers([folder / module / MODULE_WEIGHTS])
        tensors |= {f"{module}/{name}": tensor for name, tensor in found.items()}
    return tensors


def _from_decoder(
    config: ConfigFields, max_model_len: int | None
) -> tuple[ModelConfig, TensorNames]:
    plain = config.with_values({"architectures": None, _BIDIRECTIONAL: None})
    parsed = parse_config(plain, max_model_len)
    model = parsed.model
    mixers = {type(b) for layer in model.spec.layers for b in layer if b.mixes_tokens}
    if mixers != {Attention}:
        raise config.unsupported("model_type", "an embedder's layers must have plain attention")
    if config.flag(_BIDIRECTIONAL):
        config.choice("model_type", "gemma3_text")
        model = model.swap_blocks(
            Attention,
            lambda a: replace(a, bidirectional=True, window=a.window and a.window // 2 + 1),
        )
    spec = EncoderSpec(**vars(model.spec), norm_bias=model.spec.norm == "layer")
    spec = spec.closed_by(Normalize("final_norm"))
    if is_reranker(config):
        spec = spec.closed_by(Dense("score", spec.hidden_size, 1, bias=False))
    names = {**parsed.names, "score": (TensorName("score", outside=True),)}
    return model._replace(spec=spec), names
