"""What a folder says about an embedder or a reranker."""

import re
from dataclasses import replace
from pathlib import Path

from cpuinfer.checkpoint.config.blueprint import Blueprint
from cpuinfer.checkpoint.config.description import Description, describe
from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.names import Names, Place
from cpuinfer.checkpoint.encoders import bert, modernbert
from cpuinfer.checkpoint.encoders.bert import scores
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


def only_encodes(config: ConfigFields) -> bool:
    """Whether it can embed or rerank, and not generate."""
    known = config.get("model_type") in list(FAMILIES)
    return known or scores(config) or config.get(_BIDIRECTIONAL) is True


def describe_encoder(folder: Path, config: ConfigFields, max_model_len: int | None) -> Description:
    architecture = (config.items("architectures", str) or [str(config.get("model_type"))])[0]
    if scores(config) and len(config.section("id2label").values or "01") != 1:
        raise config.unsupported("architectures", "it classifies; a reranker has one label")
    if causal := config.get("model_type") not in list(FAMILIES):
        blueprint, names = _from_decoder(config, max_model_len)
    else:
        family = FAMILIES[config.get("model_type")]
        blueprint, names = family.read(config.over(family.defaults), max_model_len), family.names

    pipeline, spec = read_pipeline(folder), blueprint.spec
    assert isinstance(spec, EncoderSpec)
    if not scores(config):
        causal &= not config.flag(_BIDIRECTIONAL)
        spec = spec.pooled(pipeline.pooling or ("lasttoken" if causal else "mean"))
        width = spec.hidden_size
        for dense in pipeline.dense:
            if dense.inputs != width:
                raise CpuinferError(
                    f"{folder / dense.role} takes {dense.inputs} inputs, not {width}"
                )
            spec, width = spec.closed_by(dense), dense.outputs
            names = {**names, dense.role: (Place(f"{dense.role}/linear", outside=True),)}
    elif pipeline.pooling:
        raise CpuinferError(f"{folder / MODULES} pools a model that has a head for scores")
    length = read_length(folder, blueprint.context_length)
    return Description(
        architecture,
        str(config.get("model_type")),
        blueprint._replace(spec=replace(spec, tied=True), context_length=max_model_len or length),
        names,
        frozenset(),
        pooling_config=read_pooling_config(folder, config, pipeline, scores(config)),
    )


def encoder_tensors(
    folder: Path, stored: dict[str, DiskArray], pooling_config: PoolingConfig
) -> dict[str, DiskArray]:
    """With those of its modules, without the heads that it was trained with, by today's names."""
    unused = _TRAINING_HEADS + "|pooler" * (not pooling_config.scores)
    tensors = {
        name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): tensor
        for name, tensor in stored.items()
        if not re.search(rf"(^|\.)({unused})(\.|$)", name)
    }
    for own in pooling_config.folders:
        found = read_headers([folder / own / MODULE_WEIGHTS])
        tensors |= {f"{own}/{name}": tensor for name, tensor in found.items()}
    return tensors


def _from_decoder(config: ConfigFields, max_model_len: int | None) -> tuple[Blueprint, Names]:
    plain = config.changed({"architectures": None, _BIDIRECTIONAL: None})
    description = describe(plain, max_model_len)
    blueprint = description.blueprint
    mixers = {type(b) for layer in blueprint.spec.layers for b in layer if b.mixes_tokens}
    if mixers != {Attention}:
        raise config.unsupported("model_type", "an embedder's layers must have plain attention")
    if config.flag(_BIDIRECTIONAL):
        config.choice("model_type", "gemma3_text")
        blueprint = blueprint.swap_blocks(
            Attention,
            lambda a: replace(a, bidirectional=True, window=a.window and a.window // 2 + 1),
        )
    spec = EncoderSpec(**vars(blueprint.spec), norm_bias=blueprint.spec.norm == "layer")
    spec = spec.closed_by(Normalize("final_norm"))
    if scores(config):
        spec = spec.closed_by(Dense("score", spec.hidden_size, 1, bias=False))
    names = {**description.names, "score": (Place("score", outside=True),)}
    return blueprint._replace(spec=spec), names
