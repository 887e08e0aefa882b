"""Opens a model's draft head: its prediction layer (MTP), or Gemma 4's assistant."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

from cpuinfer.checkpoint.config.checkpoint_config import parse_config, read_config
from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.names import named
from cpuinfer.checkpoint.families.gemma4 import ASSISTANTS
from cpuinfer.checkpoint.files.safetensors import read_headers
from cpuinfer.checkpoint.files.shards import weight_files
from cpuinfer.checkpoint.files.stored import DiskArray, TensorFiles
from cpuinfer.checkpoint.files.versions import FileVersion
from cpuinfer.checkpoint.gguf import decoders, names
from cpuinfer.checkpoint.gguf.config import ConfigReader, shared_config
from cpuinfer.checkpoint.gguf.header import read_gguf
from cpuinfer.checkpoint.gguf.tensors import GgufTensors, gguf_store
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.checkpoint.quantized.schemes import read_scheme
from cpuinfer.checkpoint.roles import StoredTensors
from cpuinfer.errors import CpuinferError
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.delta_net import DeltaNet
from cpuinfer.model.blocks.draft import JoinState, TargetKVAttention
from cpuinfer.model.draft_head import STATE_PROJECTION, DraftHeadSpec
from cpuinfer.model.spec import Block, Layer, ModelSpec

_FAMILIES = ("qwen3_next", "qwen3_5", "qwen4", "deepseek_v3", "glm4_moe")  # By their start.
_GGUF_ASSISTANT = "gemma4-assistant"
# A prediction layer's own tensors: after "mtp.", or in the layer after the last, or in GGUF's.
_QWEN = {
    "join": "fc",
    "join_embedding": "fc_embedding",
    "join_state": "fc_hidden",
    "join_embedding_norm": "pre_fc_norm_embedding",
    "join_state_norm": "pre_fc_norm_hidden",
}
_JOIN = {"join": "eh_proj", "join_embedding_norm": "enorm", "join_state_norm": "hnorm"}
_DEEPSEEK = _JOIN | {"final_norm": "shared_head.norm"}
_GGUF = _JOIN | {"final_norm": "shared_head_norm"}
_GGUF_STREAMS = _JOIN | {
    "final_norm": "hc_head_norm",
    "final_norm_down": "hc_head_down",
    "final_norm_up": "hc_head_up",
}
_ASSISTANT = {"join": "pre_projection", STATE_PROJECTION: "post_projection"}


def may_have_own_head(target: Checkpoint) -> bool:
    return target.family.startswith(_FAMILIES)


def open_own_head(target: Checkpoint) -> StoredTensors | None:
    """Open the prediction layer among a checkpoint's own tensors, if it has one."""
    return _prediction_layer(target, target.component_tensors("draft"), target.folder)


def is_head(path: Path) -> bool:
    """Say whether a folder or a GGUF file holds a draft head, and not a whole model."""
    if not os.path.isfile(path):
        has_config = os.path.lexists(path / "config.json")
        return has_config and read_config(path).get("model_type") in ASSISTANTS
    stored = read_gguf(path).tensors
    return "nextn.pre_projection.weight" in stored or not any(
        name.startswith("blk.0.") for name in stored
    )


def open_head(target: Checkpoint, path: Path) -> StoredTensors:
    """Open a head that has a folder or a GGUF file of its own."""
    if not os.path.isfile(path):
        return _assistant_folder(target.spec, path)
    metadata, stored, _ = read_gguf(path)
    if metadata.get("general.architecture") == _GGUF_ASSISTANT:
        return _assistant_file(target.spec, metadata, gguf_store(stored, path))
    is_alike = metadata.get("general.architecture") == target.architecture
    if head := _prediction_layer(target, stored, path) if is_alike else None:
        return head
    raise CpuinferError(f"{path} is no draft head for this {target.architecture} model")


def _prediction_layer(
    target: Checkpoint, stored: Mapping[str, DiskArray], source: Path
) -> StoredTensors | None:
    if not may_have_own_head(target):
        return None
    tensors, spec = target.tensors, target.spec
    number = len(spec.layers)
    numbered = {
        role: tuple(n._replace(module=n.module.replace("{layer}", str(number))) for n in choices)
        for role, choices in tensors.names.items()
    }
    if isinstance(tensors, GgufTensors):
        store, prefix = gguf_store(stored, source), ""
        own = named(f"blk.{number}.nextn.", _GGUF_STREAMS if spec.streams else _GGUF)
    else:
        store, prefix = TensorFiles(stored, str(source)), tensors.prefix
        own = named(f"layers.{number}.", _DEEPSEEK)
        if any(name.startswith("mtp.") for name in stored):
            numbered, prefix, own = dict(tensors.names), "mtp.", named("", _QWEN)
    if not store.has_module(prefix + own["join_state_norm"][0].module):
        return None
    join = JoinState(spec.hidden_size, fused=store.has_module(prefix + own["join"][0].module))
    attending = [layer for layer in spec.layers if not any(isinstance(b, DeltaNet) for b in layer)]
    head = _head_spec(spec, ((join, *attending[-1]),))
    return tensors.beside(store, head, {**numbered, **own}, prefix)


def _assistant_folder(target: ModelSpec, folder: Path) -> StoredTensors:
    config = read_config(folder)
    family = ASSISTANTS[config.get("model_type")]
    text = config.section("text_config").with_values(
        {
            "model_type": family,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
            "tie_word_embeddings": True,  # Unless it has a head that differs.
        }
    )
    parsed = parse_config(text, None)
    spec = _assistant_spec(target, parsed.model.spec, folder)
    files = tuple(map(FileVersion.of, weight_files(folder, config)))
    store = TensorFiles(read_headers(files), str(folder))
    all_names = {**parsed.names, **named("", _ASSISTANT, outside=True)}
    return StoredTensors(store, spec, all_names, read_scheme(folder, config))


def _assistant_file(target: ModelSpec, metadata: ConfigFields, store: TensorFiles) -> StoredTensors:
    # llama.cpp counts all its layers as prediction layers, and as sharing their keys.
    keys = ("nextn_predict_layers", "attention.shared_kv_layers")
    metadata = metadata.with_values({f"{_GGUF_ASSISTANT}.{key}": 0 for key in keys})
    gguf = ConfigReader(metadata, _GGUF_ASSISTANT, store)
    config = shared_config(gguf, {"model_type": "gemma4_text"} | decoders.gemma4(gguf))
    parsed = parse_config(ConfigFields(config, metadata.file), None)
    spec = _assistant_spec(target, parsed.model.spec, Path(metadata.file))
    return GgufTensors(store, gguf.keys, spec, {**names.GEMMA4, **named("nextn.", _ASSISTANT)})


def _assistant_spec(target: ModelSpec, own: ModelSpec, source: Path) -> DraftHeadSpec:
    """Make each attention read the target's last layer of its kind that has keys."""
    kv_sources = {
        bool(block.window): (index, block)
        for index, layer in enumerate(target.layers)
        for block in layer
        if isinstance(block, Attention)
    }
    misfit = CpuinferError(f"{source} is an assistant for another model")

    def sharing_keys(block: Block) -> Block:
        if not isinstance(block, Attention):
            return block
        if bool(block.window) not in kv_sources:
            raise misfit
        index, shared = kv_sources[bool(block.window)]
        # With these heads, each rank has the keys that its share of the assistant reads.
        heads_fit = shared.heads % block.heads == 0 and block.heads % shared.kv_heads == 0
        if not heads_fit or block.head_size != shared.head_size:
            raise misfit
        attention = replace(block, kv_heads=shared.kv_heads, window=shared.window)
        return TargetKVAttention(attention, index)

    if own.vocab_size != target.vocab_size:
        raise misfit
    first, *others = (tuple(map(sharing_keys, layer)) for layer in own.layers)
    layers = ((JoinState(target.hidden_size, normed=False), *first), *others)
    return replace(_head_spec(own, layers), assistant_of=target.hidden_size, logit_softcap=0.0)


def _head_spec(like: ModelSpec, layers: tuple[Layer, ...]) -> DraftHeadSpec:
    values = {field.name: getattr(like, field.name) for field in fields(ModelSpec)}
    return replace(DraftHeadSpec(**values), layers=layers)
