"""Opens an adapter for a base model. Either may come from transformers or from llama.cpp."""

import re
from pathlib import Path

import numpy as np

from cpuinfer.checkpoint.adapters.files import ADAPTER_CONFIG, has_adapter
from cpuinfer.checkpoint.adapters.modules import HEAD, ModuleReader, paired
from cpuinfer.checkpoint.adapters.peft import read_peft
from cpuinfer.checkpoint.gguf.architectures import ARCHITECTURES
from cpuinfer.checkpoint.gguf.header import read_gguf
from cpuinfer.checkpoint.gguf.tensors import BY_VALUE_HEAD, delta_net_of, tiled_rows
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.errors import CpuinferError
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.adapter import Adapter, Factors, Place

_GGUF_KEY = re.compile(r"(.+)\.weight\.lora_([ab])")


def open_adapter(path: Path, base: Checkpoint) -> Adapter:
    """Read PEFT's folder or a GGUF file, whole: later changes to the files do not reach it."""
    if path.is_file():
        factors, tiled = _read_gguf(path, base.spec)
    elif has_adapter(path):
        factors, tiled = read_peft(path, base), False
    else:
        raise CpuinferError(f"{path} is not an adapter: it has no {ADAPTER_CONFIG}")
    return Adapter(
        {place: _in_order(place, each, tiled, base.spec) for place, each in factors.items()}
    )


def _read_gguf(path: Path, spec: ModelSpec) -> tuple[dict[Place, Factors], bool]:
    metadata, stored, _ = read_gguf(path)
    if metadata.get("general.type") != "adapter":
        raise CpuinferError(f"{path} is not an adapter")
    metadata.choice("adapter.type", "lora")
    metadata.refuse("adapter.alora.invocation_tokens")
    architecture = ARCHITECTURES[metadata.choice("general.architecture", *ARCHITECTURES)]
    halves = {}
    for key, tensor in stored.items():
        if not (found := _GGUF_KEY.fullmatch(key)):
            raise CpuinferError(f"{path} holds {key}, which is no part of a LoRA adapter")
        halves[HEAD if found[1] == "output" else found[1], found[2]] = tensor
    alpha = metadata.number("adapter.lora.alpha", 0, zero=True)
    reader = ModuleReader(
        path, paired(path, halves), architecture.names, lambda _, rank: alpha / rank or 1.0
    )
    return reader.factors(spec), architecture.tiled


def _in_order(place: Place, factors: Factors, tiled: bool, spec: ModelSpec) -> Factors:
    """Put a delta net's value heads as the base has them. `tiled` is how the adapter has them."""
    layer, role = place
    net = delta_net_of(spec, layer)
    a, b = factors
    if net and tiled and role in BY_VALUE_HEAD:
        b = b[:, tiled_rows(net, b.shape[1])]
    if net and tiled != net.tiled and role == "mixer_out":
        order = tiled_rows(net, a.shape[2])
        a = a[:, :, order if tiled else np.argsort(order)]
    return Factors(a, b)
