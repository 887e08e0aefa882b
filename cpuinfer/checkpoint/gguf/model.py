"""Opens a GGUF model: parses its metadata as a config, and finds the tensors that it calls for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cpuinfer.checkpoint.config.checkpoint_config import CheckpointConfig, parse_config
from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import DiskArray
from cpuinfer.checkpoint.files.versions import FileVersion
from cpuinfer.checkpoint.gguf.architectures import ARCHITECTURES
from cpuinfer.checkpoint.gguf.config import ConfigReader, shared_config
from cpuinfer.checkpoint.gguf.header import read_gguf
from cpuinfer.checkpoint.gguf.ollama import TOWER_TENSOR, translate_tensors
from cpuinfer.checkpoint.gguf.tensors import GgufTensors, gguf_store
from cpuinfer.checkpoint.gguf.tokens import end_ids
from cpuinfer.errors import CpuinferError
from cpuinfer.model.blocks.delta_net import DeltaNet
from cpuinfer.model.blocks.latent import LatentAttention

_LAYER = re.compile(r"blk\.(\d{1,9})\.(attn_[kv][._])?")


class GgufModel(NamedTuple):
    parsed: CheckpointConfig
    tensors: GgufTensors
    files: tuple[FileVersion, ...]
    quantization: str | None
    metadata: ConfigFields
    stored: Mapping[str, DiskArray]


def open_gguf(path: Path, max_model_len: int | None, overrides: Mapping[str, Any]) -> GgufModel:
    """Opens a model by any of its files. `overrides` take the keys of a `config.json`."""
    metadata, stored, files = read_gguf(path)
    if metadata.get("general.type") == "adapter":
        raise CpuinferError(f"{path} is a LoRA adapter; give its base model, and this with --lora")
    if metadata.get("general.architecture") == "clip":
        raise CpuinferError(
            f"{path} is a vision projector (mmproj); give the model, and this with --mmproj"
        )
    name = metadata.choice("general.architecture", *ARCHITECTURES)
    metadata.refuse(*(key for key in metadata.values if "hadamard" in key))  # Rotated weights.
    architecture = ARCHITECTURES[name]
    text_tensors = translate_tensors(stored)
    store = gguf_store(stored, path)
    gguf = ConfigReader(metadata, name, store)
    config = shared_config(gguf, {"model_type": architecture.model_type} | architecture.read(gguf))
    parsed = parse_config(ConfigFields({**config, **overrides}, str(path)), max_model_len)

    model = parsed.model.amend(norm_offset=0.0)  # The converter has added it.
    if architecture.tiled and config["linear_num_value_heads"] != config["linear_num_key_heads"]:
        model = model.amend_blocks(DeltaNet, tiled=True)
    model = model.amend_blocks(LatentAttention, absorbed=gguf.has("attn_k_b.weight"))
    tensors = GgufTensors(store, gguf.keys, model.spec, architecture.names)
    _refuse_unused(gguf)
    model = model.amend(tied=tensors.spec.tied)  # A file has no setting for it.
    vision = any(map(TOWER_TENSOR.match, stored))
    parsed = parsed._replace(
        architecture=name, model=model, eos_ids=end_ids(metadata), vision=vision
    )
    kinds = sorted({kind for tensor in text_tensors.values() for kind in tensor.dtype.names or ()})
    quantization = "GGUF " + ", ".join(kinds) if kinds else None
    return GgufModel(parsed, tensors, files, quantization, metadata, stored)


def _refuse_unused(gguf: ConfigReader) -> None:
    """Refuses a tensor that nothing reads: a file shows some features only by their tensors."""
    kv_shared = gguf.size("attention.shared_kv_layers", 0)
    for name in sorted(gguf.store.unused):
        layer = _LAYER.match(name)
        if not (layer and int(layer[1]) >= gguf.layers - (kv_shared if layer[2] else 0)):
            raise CpuinferError(f"{gguf.keys.file}: its tensor {name} is not supported")
