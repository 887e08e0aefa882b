"""Opens a model's vision tower, from the model's own files or from a GGUF projector (mmproj)."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpuinfer.checkpoint.config.fields import read_optional
from cpuinfer.checkpoint.files.stored import DiskArray, TensorFiles
from cpuinfer.checkpoint.files.versions import Snapshot
from cpuinfer.checkpoint.gguf.header import read_gguf
from cpuinfer.checkpoint.gguf.tensors import GgufTensors
from cpuinfer.checkpoint.open import Checkpoint, commonest_dtype
from cpuinfer.checkpoint.roles import StoredTensors
from cpuinfer.checkpoint.towers import gemma3, gemma4, mllama, mmproj, qwen, smolvlm
from cpuinfer.checkpoint.towers.config import (
    MOST_TILE_PATCHES,
    TowerConfig,
    TowerFamily,
    TowerSettings,
)
from cpuinfer.errors import CpuinferError
from cpuinfer.images.processor import ImageProcessor
from cpuinfer.model.blocks.clipped import BOUNDS
from cpuinfer.model.spec import ImageRows

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

# By the whole model's `model_type`.
FAMILIES: dict[str, TowerFamily] = {
    **dict.fromkeys(("idefics3", "smolvlm"), smolvlm.read),
    "qwen2_5_vl": qwen.read_qwen2_5,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), qwen.read_qwen3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), qwen.read_qwen3_5),
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), qwen.read_qwen3_5),
    "mllama": mllama.read,
    "gemma3": gemma3.read,
    "gemma4": gemma4.read,
    "gemma4_unified": gemma4.read_unified,
}


class Tower(NamedTuple):
    checkpoint: Checkpoint  # Its context is the most patches of a tile.
    processor: ImageProcessor
    rows: ImageRows


def open_own_tower(text: Checkpoint, max_tokens: int | None) -> Tower:
    """Open the tower among the tensors of a folder whose `model_type` is one of `FAMILIES`."""
    paths = [text.folder / name for name in PROCESSOR_FILES]
    if not any(map(os.path.lexists, paths)):
        raise CpuinferError(f"{text.folder} has no {PROCESSOR_FILES[0]}")
    text = replace(text, side_files=Snapshot(text.folder, PROCESSOR_FILES))
    images, processor = map(read_optional, paths)
    if processor.get("image_processor"):
        images = processor.section("image_processor")
    read = FAMILIES[text.config.get("model_type")]
    config = read(TowerSettings(text.config, images, text.spec, max_tokens))
    stored = {config.renamed(name): t for name, t in text.component_tensors("vision").items()}
    prefix = "model." if any(name.startswith("model.") for name in stored) else ""
    store = TensorFiles(_as_matrices(stored), str(text.folder))
    tensors = text.tensors.beside(store, config.spec, config.names, prefix)
    return _tower(text, config, tensors, stored)


def open_projector(text: Checkpoint, path: Path, max_tokens: int | None) -> Tower:
    metadata, stored, _ = read_gguf(path)
    model_type, settings = mmproj.read_settings(metadata, stored, text, max_tokens)
    config = mmproj.as_converted(FAMILIES[model_type](settings), stored)
    store = TensorFiles(mmproj.with_joined_frames(_as_matrices(stored)), str(path))
    tensors = GgufTensors(store, metadata, config.spec, config.names)
    return _tower(replace(text, folder=path, quantization="GGUF"), config, tensors, stored)


def _tower(
    text: Checkpoint, config: TowerConfig, tensors: StoredTensors, stored: Mapping[str, DiskArray]
) -> Tower:
    spec, processor = config.spec, config.processor
    patches = spec.rows_for(processor.most_tile_tokens)
    if patches > MOST_TILE_PATCHES:
        raise CpuinferError(
            f"an image could have {patches} patches, and at most {MOST_TILE_PATCHES} are supported"
        )
    tensors.check_arrays()
    checkpoint = replace(
        text,
        spec=spec,
        tensors=tensors,
        context_length=patches,
        stored_dtype=commonest_dtype(tensors),
        notices=(),
        weight_versions=tuple(sorted({tensor.file for tensor in stored.values()})),
        stored=stored,
    )
    return Tower(checkpoint, processor, spec.rows)


@dataclass(frozen=True)
class _Bound(DiskArray):
    """A bound of a clipped product, which is infinite if it was never set."""

    def finite(self) -> np.ndarray:
        values = self.whole().astype(np.float32)
        return super().finite() if np.isnan(values).any() else np.nan_to_num(values)


def _as_matrices(stored: Mapping[str, DiskArray]) -> dict[str, DiskArray]:
    """Flatten convolutions to [outputs, inputs], and tables of two axes to rows."""

    def flat(name: str, tensor: DiskArray) -> DiskArray:
        shape = tensor.shape
        if name.endswith(BOUNDS):
            return _Bound(**vars(replace(tensor, shape=(math.prod(shape),))))
        if len(shape) == 3:
            return replace(tensor, shape=(shape[0] * shape[1], shape[2]))
        return replace(tensor, shape=(shape[0], math.prod(shape[1:]))) if len(shape) > 3 else tensor

    return {name: flat(name, tensor) for name, tensor in stored.items()}
