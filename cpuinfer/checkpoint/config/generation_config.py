"""Reads the sampling defaults of a `generation_config.json`, under `SamplingParams`' names."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_json
from cpuinfer.checkpoint.gguf.header import read_metadata
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.sampling_params import SamplingParams

_FILE = "generation_config.json"
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n")
_MASKS = ("suppress_tokens", "begin_suppress_tokens")
_FIELDS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", *_PENALTIES, *_MASKS)},
    "max_new_tokens": "max_tokens",
}
_GGUF_KEYS = {
    **{name: f"general.sampling.{name}" for name in ("top_p", "top_k", "min_p")},
    "temperature": "general.sampling.temp",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}


def sampling_defaults(folder: Path, config: EngineConfig) -> dict[str, Any]:
    """Returns the values for the sampling fields that a request leaves out."""
    source = config.generation_config
    overrides = config.override_generation_config or {}
    if unknown := sorted(overrides.keys() - {*_FIELDS, "do_sample"}):
        raise CpuinferError(
            f"--override-generation-config cannot set {unknown[0]}; it takes {', '.join(_FIELDS)}"
        )
    values: dict[str, Any] = {}
    if source == "auto":
        try:
            values = _of_checkpoint(folder)
        except CpuinferError as error:
            raise CpuinferError(f"{error}; --generation-config vllm ignores these values") from None
    elif source != "vllm":
        path = Path(source).expanduser()
        values = _read(path / _FILE if path.is_dir() else path)
    values |= _checked(overrides, "--override-generation-config")
    # An empty mask is no default, and so leaves the fingerprint alone.
    return {name: value for name, value in values.items() if value != ()}


def sampling_notices(defaults: Mapping[str, Any]) -> list[str]:
    """Returns a start-up line with the defaults that differ from OpenAI's, if any do."""
    usual = SamplingParams(max_tokens=None)
    unusual = [
        f"{name} {reprlib.repr(value)}"
        for name, value in defaults.items()
        if value != getattr(usual, name)
    ]
    return [f"requests default to {', '.join(unusual)}"] if unusual else []


def _of_checkpoint(folder: Path) -> dict[str, Any]:
    if os.path.isfile(folder):
        metadata = read_metadata(folder)
        given = {key: metadata.get(name) for key, name in _GGUF_KEYS.items()}
        return _checked(given, str(folder))
    return _read(folder / _FILE) if os.path.lexists(folder / _FILE) else {}


def _read(path: Path) -> dict[str, Any]:
    return _checked(read_json(path), str(path))


def _checked(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    values = {name: given[key] for key, name in _FIELDS.items() if given.get(key) is not None}
    if given.get("do_sample") is False:
        values["temperature"] = 0
    try:
        params = SamplingParams(**values)
    except RequestError as error:
        raise CpuinferError(f"{where}: {error}") from None
    return {name: getattr(params, name) for name in values}
