"""An adapter's files, and the places where one must not be overlooked."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from cpuinfer.errors import CpuinferError

ADAPTER_CONFIG = "adapter_config.json"  # transformers applies the adapter wherever it finds this.
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|ia3_l|base_layer|modules_to_save)(\.|$)")
MERGE = "merge it into its base model with PEFT's merge_and_unload(), and save that to a new folder"


def has_adapter(folder: Path) -> bool:
    return os.path.lexists(folder / ADAPTER_CONFIG)


def refuse_adapter_tensors(source: object, names: Iterable[str]) -> None:
    if name := next(filter(_ADAPTER_TENSOR.search, names), None):
        raise CpuinferError(
            f"{source} holds an adapter among its weights, such as {name}; save the adapter alone "
            f"with PEFT's save_pretrained(), or {MERGE}"
        )
