"""Opens a checkpoint's folder. Weights stay on disk until they are asked for."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from cpuinfer.checkpoint import shards
from cpuinfer.checkpoint.description import Description, describe, read_config, read_eos_ids
from cpuinfer.checkpoint.fields import Fields
from cpuinfer.checkpoint.files import read_json
from cpuinfer.checkpoint.spec import ModelSpec
from cpuinfer.checkpoint.stored import FLOATS
from cpuinfer.checkpoint.tensors import Matrix, Tensors
from cpuinfer.checkpoint.weights import Store, Weights
from cpuinfer.errors import CpuinferError

# Tables that older releases of transformers saved, and that follow from the config.
_BUFFERS = re.compile(r"\.(rotary_emb\.\w+|attn\.bias|attn\.masked_bias)$")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: str
    spec: ModelSpec
    tensors: Tensors
    context_length: int  # The model's own limit.
    eos_ids: frozenset[int]
    stored_dtype: str  # Of most unquantised weights: fp32, fp16 or bf16.
    quantization: str | None  # All that the config adds to reading quantised tensors.
    notices: tuple[str, ...]
    weight_files: tuple[Path, ...]


def open_checkpoint(
    folder: Path, *, max_model_len: int | None = None, quantization: str | None = None
) -> Checkpoint:
    """`max_model_len` fixes length-dependent RoPE; `quantization` is only checked."""
    if os.path.lexists(folder / "config.json"):
        config = read_config(folder)
        description = describe(config, max_model_len)
        config.refuse("quantization_config")
        files = shards.weight_files(folder)
        stored = shards.read_headers(files)
    else:
        raise CpuinferError(f"{folder} is not a model's folder: it has no config.json")
    decoder = description.decoder
    if max_model_len and max_model_len > decoder.longest_context:
        raise CpuinferError(
            f"--max-model-len {max_model_len} is more than the model's limit of "
            f"{decoder.longest_context} tokens"
        )
    store = Store(stored, str(folder))
    weights = Weights(store, decoder, description.names, None)
    eos_ids = _generation_eos_ids(folder) or description.eos_ids
    return Checkpoint(
        folder=folder,
        architecture=description.architecture,
        spec=weights.spec,
        tensors=weights,
        context_length=max(decoder.context_length, max_model_len or 0),
        eos_ids=frozenset(token for token in eos_ids if 0 <= token < weights.spec.vocab_size),
        stored_dtype=_commonest_dtype(weights),
        quantization=None,
        notices=_notices(description, store, weights),
        weight_files=files,
    )


def _generation_eos_ids(folder: Path) -> frozenset[int]:
    path = folder / "generation_config.json"
    return read_eos_ids(Fields(read_json(path) if os.path.lexists(path) else {}, str(path)))


def _commonest_dtype(weights: Weights) -> str:
    counts: Counter[object] = Counter()
    for matrix in weights.matrices():
        if isinstance(matrix, Matrix):
            counts[matrix.dtype] += matrix.shape[0] * matrix.shape[1]
    return max(FLOATS, key=lambda name: counts[FLOATS[name]])


def _notices(description: Description, store: Store, weights: Weights) -> tuple[str, ...]:
    notices = []
    unused = sorted(name for name in store.unused if not _BUFFERS.search(name))
    if description.vision:
        notices.append(f"{description.architecture} has a vision tower; only its text is served")
        unused = [name for name in unused if name.startswith(weights.prefix + "layers.")]
    if unused:
        notices.append(
            f"the model's config has no use for {len(unused)} of its tensors, such as {unused[0]}"
        )
    if description.decoder.spec.tied and not weights.spec.tied:
        notices.append("the output head differs from the embedding, so they are not tied")
    return tuple(notices)
