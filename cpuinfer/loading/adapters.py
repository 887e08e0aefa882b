"""Finds and reads the adapters that flags and requests name."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cpuinfer.checkpoint import hub
from cpuinfer.checkpoint.adapters import peft
from cpuinfer.checkpoint.adapters.files import ADAPTER_WEIGHTS
from cpuinfer.checkpoint.adapters.open import open_adapter
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.checkpoint.side_files import VOCABULARIES
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.adapter import Adapter


class NamedAdapter(NamedTuple):
    source: str  # As the user named it.
    weights: Adapter


def load_adapter(source: str, base: Checkpoint, config: EngineConfig, quiet: bool) -> NamedAdapter:
    """Read an adapter from a folder, a GGUF file or Hugging Face."""
    found = hub.find(source, download_dir=config.download_dir, quiet=quiet)
    if isinstance(found, hub.MissingWeights):
        if found.folder:
            raise CpuinferError(f"{source} is a whole model, and not an adapter")
        found = found.download()
    return NamedAdapter(source, open_adapter(found, base))


def named_modules(config: EngineConfig) -> dict[str, str]:
    """Return the source of each of `--lora-modules`, by its name."""
    modules: dict[str, str] = {}
    for word in config.lora_modules:
        name, _, source = word.partition("=")
        if word.lstrip().startswith("{"):  # vLLM's newer form.
            try:
                name, source = (str(json.loads(word)[key]) for key in ("name", "path"))
            except (ValueError, KeyError):
                source = ""
        if not (name and source):
            raise CpuinferError(f"--lora-modules takes NAME=PATH, not {word!r}")
        if name in modules:
            raise CpuinferError(f"--lora-modules has the name {name!r} twice")
        modules[name] = source
    return modules


def with_base_model(config: EngineConfig, folder: Path) -> EngineConfig:
    """Turn settings whose model is the adapter in `folder` into its base's, with `--lora`.

    As in transformers, a local folder that has a model too is its own base.
    """
    if config.lora:
        raise CpuinferError(f"{config.model} is an adapter already; leave --lora out")
    settings = peft.read_config(folder)
    config = replace(config, lora=str(folder))
    weights = {path.name for path in folder.glob("*.safetensors")} - {ADAPTER_WEIGHTS}
    if weights and os.path.isdir(os.path.expanduser(config.model)):
        return config
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (base and isinstance(base, str)):
        raise CpuinferError(
            f"{config.model} is an adapter that names no base model; serve the base, with "
            f"--lora {config.model}"
        )
    # Fine-tuning often adds a chat template, which is saved with the tokenizer.
    has_tokenizer = any((folder / name).exists() for name in VOCABULARIES)
    tokenizer = config.tokenizer or (str(folder) if has_tokenizer else None)
    return replace(config, model=base, revision=revision, tokenizer=tokenizer)
