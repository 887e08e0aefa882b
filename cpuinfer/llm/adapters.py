"""The adapters of an `LLM`, which calls name as they do in vLLM."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.versions import Snapshot
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.loading.adapters import load_adapter
from cpuinfer.loading.registry import ChatModel
from cpuinfer.model.weights.adapter import Adapter


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter: a folder, a GGUF file or a Hugging Face name."""

    lora_name: str
    lora_int_id: int = 0  # Not used: the name tells adapters apart.
    lora_path: str | os.PathLike[str] = ""
    load_inplace: bool = False  # Not used: files that have changed are always read again.


class AdapterCache:
    """Keeps the latest adapter of each name, for as long as its path and its files are the same."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._loaded: dict[str, tuple[str, Snapshot, Adapter]] = {}

    def get(self, model: ChatModel, request: Any) -> Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise RequestError("`lora_request` must be a LoRARequest.", "lora_request")
        source = os.fspath(request.lora_path)
        if not model.runner.adapters:
            message = "`lora_request` needs an LLM that was made with enable_lora=True."
            raise RequestError(message, "lora_request")
        known = self._loaded.get(request.lora_name)
        if not (known and known[0] == source and _unchanged(known[1])):
            files = _snapshot(Path(source).expanduser())
            adapter = load_adapter(source, model.checkpoint, model.config, self._quiet)
            known = self._loaded[request.lora_name] = source, files, adapter.weights
        return known[2]


def _snapshot(path: Path) -> Snapshot:
    if path.is_file():
        return Snapshot(path.parent, ["*.gguf"])
    return Snapshot(path, ["adapter_*"])


def _unchanged(files: Snapshot) -> bool:
    try:
        files.check()
    except CpuinferError:
        return False
    return True
