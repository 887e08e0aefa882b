"""A CPU-first LLM inference server. The names in `__all__` are the whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cpuinfer.errors import CpuinferError
    from cpuinfer.llm import LLM
    from cpuinfer.llm.adapters import LoRARequest
    from cpuinfer.llm.outputs import RequestOutput
    from cpuinfer.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CpuinferError",
    "LoRARequest",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

_HOMES = {
    "LLM": "llm",
    "CpuinferError": "errors",
    "LoRARequest": "llm.adapters",
    "RequestOutput": "llm.outputs",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `cpuinfer --help` does not wait for Numba.
    if name not in _HOMES:
        raise AttributeError(f"module 'cpuinfer' has no attribute {name!r}")
    return getattr(import_module(f"cpuinfer.{_HOMES[name]}"), name)
