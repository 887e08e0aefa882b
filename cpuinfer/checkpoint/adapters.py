"""Refuses adapters, which cannot be applied: serving the base model would give other answers."""

import re
from collections.abc import Iterable

from cpuinfer.errors import CpuinferError

ADAPTER_CONFIG = "adapter_config.json"  # transformers applies the adapter wherever it finds this.
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|ia3_l|base_layer|modules_to_save)(\.|$)")


def adapter_error(source: object) -> CpuinferError:
    return CpuinferError(
        f"{source} holds a PEFT adapter ({ADAPTER_CONFIG}), and adapters are not supported; merge "
        "it into its base model with PEFT's merge_and_unload(), and save that to a new folder"
    )


def refuse_adapter_tensors(source: object, names: Iterable[str]) -> None:
    if name := next(filter(_ADAPTER_TENSOR.search, names), None):
        raise CpuinferError(
            f"{source} holds an adapter's tensors, such as {name}, and adapters are not supported; "
            "merge them into the base model with PEFT's merge_and_unload()"
        )
