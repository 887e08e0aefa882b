"""Reads an adapter from the folder that PEFT saves."""

import math
import os
import re
from pathlib import Path

import numpy as np

from cpuinfer.checkpoint.adapters.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGE
from cpuinfer.checkpoint.adapters.modules import HEAD, ModuleReader, paired
from cpuinfer.checkpoint.config.fields import ConfigFields, read_fields
from cpuinfer.checkpoint.config.names import PREFIXES
from cpuinfer.checkpoint.files.safetensors import read_headers
from cpuinfer.checkpoint.files.stored import DiskArray
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.adapter import Factors, Place
from cpuinfer.model.weights.tensors import Matrix

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.\w+){0,2}")
_SAVED_BASE = re.compile(r"\.(lm_head|embed_tokens)(\.base_layer)?\.weight$")
_UNSUPPORTED = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
    *("use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    "monteclora_config",
)
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")  # Others change the base.


def read_config(folder: Path) -> ConfigFields:
    """Read an adapter's config. Refuse unsupported options, and pickled weights."""
    config = read_fields(folder / ADAPTER_CONFIG)
    try:
        config.choice("peft_type", "LORA", default="LORA")
        config.refuse(*_UNSUPPORTED)
        config.choice("bias", "none", default="none")
        config.choice("init_lora_weights", *_PLAIN_INITIALISATIONS, default=True)
    except CpuinferError as error:
        raise CpuinferError(f"{error}; {MERGE}") from None
    if not os.path.lexists(folder / ADAPTER_WEIGHTS):
        raise CpuinferError(
            f"{folder} has no {ADAPTER_WEIGHTS}; a pickled adapter can run code when read, so "
            "save it again with safe_serialization=True"
        )
    return config


def read_peft(folder: Path, base: Checkpoint) -> dict[Place, Factors]:
    config, path = read_config(folder), folder / ADAPTER_WEIGHTS
    halves, prefixes = {}, {}
    for key, tensor in read_headers([path]).items():
        if found := _KEY.fullmatch(key):
            name = _without_prefix(found[1])
            halves[name, found[2].lower()] = tensor
            prefixes[name] = found[1].removesuffix(name)
        elif not _is_unchanged_base(tensor, base):
            raise CpuinferError(f"{path} holds {key}, which is no part of a LoRA adapter; {MERGE}")
    prefix = max(prefixes.values(), key=len, default="")
    rank_stabilised, alphas = config.flag("use_rslora"), config.section("alpha_pattern")

    def scale(name: str, rank: int) -> float:
        pattern = _first_match(alphas, name if name == HEAD else prefix + name)
        alpha = alphas.number(pattern) if pattern else config.number("lora_alpha", 8, zero=True)
        return alpha / (math.sqrt(rank) if rank_stabilised else rank)

    return ModuleReader(folder, paired(path, halves), base.names, scale).factors(base.spec)


def _without_prefix(module: str) -> str:
    return module.removeprefix(max(filter(module.startswith, PREFIXES), key=len))


def _first_match(patterns: ConfigFields, module: str) -> str | None:
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return pattern
        except re.error:
            raise patterns.invalid(pattern, "under a key that is a regular expression") from None
    return None


def _is_unchanged_base(tensor: DiskArray, base: Checkpoint) -> bool:
    """Whether it is a table that PEFT saves whole beside its adapter, and equals the base's."""
    if not (found := _SAVED_BASE.search(tensor.name)):
        return False
    matrix = base.tensors.matrix("head" if found[1] == HEAD and not base.spec.tied else "embedding")
    if tensor.shape != matrix.shape or not isinstance(matrix, Matrix):
        return tensor.shape == matrix.shape  # A quantised base differs in any case.
    return np.array_equal(tensor.whole().astype(matrix.dtype), matrix.read(0, matrix.shape[0]))
