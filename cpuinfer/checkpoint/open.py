"""Opens a checkpoint's folder, or a GGUF file. Weights stay on disk until they are asked for."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.adapters.files import MERGE, has_adapter, refuse_adapter_tensors
from cpuinfer.checkpoint.config.checkpoint_config import (
    CheckpointConfig,
    parse_config,
    read_config,
    read_eos_ids,
)
from cpuinfer.checkpoint.config.fields import ConfigFields, read_optional
from cpuinfer.checkpoint.config.names import TensorNames
from cpuinfer.checkpoint.encoders.config import (
    encoder_tensors,
    is_encoder_only,
    parse_encoder_config,
)
from cpuinfer.checkpoint.encoders.pipeline import MODULE_WEIGHTS, PoolingConfig
from cpuinfer.checkpoint.files.safetensors import read_headers
from cpuinfer.checkpoint.files.shards import Component, component_files, component_of, weight_files
from cpuinfer.checkpoint.files.stored import FLOATS, DiskArray, TensorFiles
from cpuinfer.checkpoint.files.versions import FileVersion, Snapshot
from cpuinfer.checkpoint.files.xft import read_xft
from cpuinfer.checkpoint.gguf.choice import gguf_hint
from cpuinfer.checkpoint.gguf.model import open_gguf
from cpuinfer.checkpoint.quantized.schemes import check_scheme, read_scheme
from cpuinfer.checkpoint.roles import StoredTensors
from cpuinfer.checkpoint.side_files import MODEL_FILES
from cpuinfer.errors import CpuinferError, MainModelError
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import Matrix

# Tensors that follow from the config, and the scales of quantised activations and KV caches.
_IMPLIED = re.compile(
    r"\.(rotary_emb\.\w+|attn\.(masked_)?bias|weight_shape|(input|output|[qkv])_(scale|zero_point))$"
    r"|(activation|\.input_global)_scale$"
)


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint: its model's spec, and tensors that are checked but not yet read."""

    folder: Path  # Or the GGUF file, in which case no config file beside it is read.
    architecture: str
    family: str
    spec: ModelSpec
    tensors: StoredTensors
    names: TensorNames  # As transformers has them, even for a GGUF file.
    context_length: int  # The model's own limit.
    eos_ids: frozenset[int]
    stored_dtype: str  # Of most unquantised weights: fp32, fp16 or bf16.
    quantization: str | None  # All that the config adds to reading quantised tensors.
    notices: tuple[str, ...]
    weight_versions: tuple[FileVersion, ...]  # Of the files from which `tensors` read.
    side_files: Snapshot  # Taken before any of them was read.
    pooling_config: PoolingConfig | None  # None unless it is an encoder.
    config: ConfigFields  # Its config.json, or its GGUF metadata.
    stored: Mapping[str, DiskArray]  # All that is in those files, other components included.
    has_tower: bool = False

    @property
    def weight_files(self) -> tuple[Path, ...]:
        return tuple(version.path for version in self.weight_versions)

    def component_tensors(self, component: Component) -> dict[str, DiskArray]:
        """Return a component's tensors, also from shards of its own. Of a GGUF file, all."""
        if os.path.isfile(self.folder):
            return dict(self.stored)
        shards = [self.folder / f for f in component_files(self.folder, self.config, component)]
        more = [FileVersion.of(path) for path in shards if path not in self.weight_files]
        stored = {**self.stored, **read_headers(more)}
        return {n: t for n, t in stored.items() if component_of(n, self.config) == component}

    def check_unchanged(self) -> None:
        """Raises if any of its files has changed since it was opened."""
        self.side_files.check()
        for version in self.weight_versions:
            version.check()


def open_checkpoint(
    folder: Path,
    *,
    max_model_len: int | None = None,
    quantization: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    encoder: bool = False,
    adapter_applied: bool = False,
) -> Checkpoint:
    """Opens a folder or a GGUF file, and checks its tensors against its config.

    `max_model_len` fixes length-dependent RoPE. `quantization` is only compared with the files.
    A folder that also holds an adapter is refused, unless the caller applies that.
    """
    side_files = Snapshot(folder, MODEL_FILES)
    if os.path.isfile(folder):
        if encoder:
            raise CpuinferError(f"{folder} is a file; an embedder or a reranker must be a folder")
        gguf = open_gguf(folder, max_model_len, overrides or {})
        if quantization and quantization.lower() != "gguf":
            raise CpuinferError(f"--quantization {quantization} does not match a GGUF file")
        _check_length(gguf.parsed, max_model_len)
        return _checkpoint(
            folder,
            gguf.parsed,
            gguf.tensors,
            gguf.files,
            side_files,
            max_model_len,
            quantization=gguf.quantization,
            notices=_notices(gguf.parsed, [], gguf.tensors),
            config=gguf.metadata,
            stored=gguf.stored,
        )
    if has_adapter(folder) and not adapter_applied:
        raise CpuinferError(
            f"{folder} holds a PEFT adapter, which only a main model that generates can have; "
            + MERGE
        )
    scheme = None
    has_remote_code = False
    has_json = os.path.lexists(folder / "config.json")
    if (
        not encoder
        and os.path.lexists(folder / "config.ini")
        and (not has_json or os.path.lexists(folder / "model.wte.bin"))
    ):
        if overrides:
            raise CpuinferError(f"--hf-overrides changes config.json, and {folder} has config.ini")
        parsed, stored = read_xft(folder, max_model_len)
        config, all_stored = ConfigFields({}, str(folder)), stored
        files = tuple(sorted(tensor.file for tensor in stored.values()))
    elif has_json:
        config = read_config(folder, overrides)
        if encoder:
            parsed = parse_encoder_config(folder, config, max_model_len)
        elif is_encoder_only(config):
            raise CpuinferError(f"{folder} is an embedder or a reranker: it does not generate text")
        else:
            parsed = parse_config(config, max_model_len)
        scheme = read_scheme(folder, config)
        has_remote_code = bool(config.get("auto_map"))
        files = tuple(map(FileVersion.of, weight_files(folder, config)))
        all_stored = read_headers(files)
        stored = {n: t for n, t in all_stored.items() if component_of(n, config) == "text"}
        refuse_adapter_tensors(folder, stored)
        if pooling_config := parsed.pooling_config:
            files += tuple(
                FileVersion.of(folder / module / MODULE_WEIGHTS)
                for module in pooling_config.folders
            )
            stored = encoder_tensors(folder, stored, pooling_config)
    else:
        hint = gguf_hint([path.name for path in folder.glob("*.gguf")])
        raise CpuinferError(f"{folder} is not a model's folder: it has no config.json{hint}")
    check_scheme(scheme, quantization)
    _check_length(parsed, max_model_len)
    store = TensorFiles(stored, str(folder))
    tensors = StoredTensors(store, parsed.model.spec, parsed.names, scheme)
    unused = _unused_tensors(parsed, store, tensors)
    if unused and has_remote_code:
        raise MainModelError(
            f"{folder} has model code of its own (auto_map), which is never run, and tensors that "
            f"{parsed.family} has no use for, such as {unused[0]}",
            """to serve it without them, pass --hf-overrides '{"auto_map": null}'""",
        )
    notices = _notices(parsed, unused, tensors) + (scheme.notices if scheme else ())
    return _checkpoint(
        folder,
        parsed,
        tensors,
        files,
        side_files,
        max_model_len,
        quantization=str(scheme) if scheme else None,
        notices=notices,
        config=config,
        stored=all_stored,
    )


def _check_length(parsed: CheckpointConfig, max_model_len: int | None) -> None:
    model = parsed.model
    if max_model_len and max_model_len > model.longest_context:
        raise CpuinferError(
            f"--max-model-len {max_model_len} is more than the model's limit of "
            f"{model.longest_context} tokens"
        )


def _checkpoint(
    folder: Path,
    parsed: CheckpointConfig,
    tensors: StoredTensors,
    files: tuple[FileVersion, ...],
    side_files: Snapshot,
    max_model_len: int | None,
    *,
    quantization: str | None,
    notices: tuple[str, ...],
    config: ConfigFields,
    stored: Mapping[str, DiskArray],
) -> Checkpoint:
    eos_ids = read_eos_ids(read_optional(folder / "generation_config.json")) or parsed.eos_ids
    return Checkpoint(
        folder=folder,
        architecture=parsed.architecture,
        family=parsed.family,
        spec=tensors.spec,
        tensors=tensors,
        names=parsed.names,
        context_length=max(parsed.model.context_length, max_model_len or 0),
        eos_ids=frozenset(token for token in eos_ids if 0 <= token < tensors.spec.vocab_size),
        stored_dtype=commonest_dtype(tensors),
        quantization=quantization,
        notices=parsed.model.notices + notices,
        weight_versions=files,
        side_files=side_files,
        pooling_config=parsed.pooling_config,
        config=config,
        stored=stored,
        has_tower=parsed.vision,
    )


def commonest_dtype(tensors: StoredTensors) -> str:
    counts: Counter[object] = Counter()
    for matrix in tensors.matrices():
        if isinstance(matrix, Matrix):
            counts[matrix.dtype] += matrix.shape[0] * matrix.shape[1]
    return max(FLOATS, key=lambda name: counts[FLOATS[name]])


def _is_implied(store: TensorFiles, name: str) -> bool:
    if _IMPLIED.search(name):
        return True
    # Quantisers save zeros for the biases and zero points that a model does not have.
    return name.endswith((".bias", "_zero_point")) and not store[name].whole().any()


def _unused_tensors(
    parsed: CheckpointConfig, store: TensorFiles, tensors: StoredTensors
) -> list[str]:
    unused = sorted(name for name in tuple(store.unused) if not _is_implied(store, name))
    if parsed.vision:
        return [name for name in unused if name.startswith(tensors.prefix + "layers.")]
    return unused


def _notices(
    parsed: CheckpointConfig, unused: list[str], tensors: StoredTensors
) -> tuple[str, ...]:
    notices = []
    if unused:
        notices.append(
            f"the model's config has no use for {len(unused)} of its tensors, such as {unused[0]}"
        )
    if parsed.model.spec.tied and not tensors.spec.tied:
        notices.append("the output head differs from the embedding, so they are not tied")
    return tuple(notices)
