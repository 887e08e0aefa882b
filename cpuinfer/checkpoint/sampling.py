"""The sampling defaults of a `generation_config.json`, under `SamplingParams`' names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_json
from cpuinfer.checkpoint.gguf.header import read_metadata
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.sampling_params import SamplingParams

_FILE = "generation_config.json"
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FIELDS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", *_PENALTIES)},
    "max_new_tokens": "max_tokens",
}
_GGUF_KEYS = {name: name for name in ("top_p", "top_k", "min_p")}
_GGUF_KEYS |= {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def sampling_defaults(folder: Path, config: EngineConfig) -> dict[str, Any]:
    """What the settings make the default, where it differs from the usual."""
    source, overrides = config.generation_config, config.override_generation_config or {}
    if unknown := sorted(overrides.keys() - {*_FIELDS, "do_sample"}):
        raise CpuinferError(
            f"--override-generation-config cannot set {unknown[0]}; it takes {', '.join(_FIELDS)}"
        )
    values: dict[str, Any] = {}
    if source == "auto":
        values = _own(folder)
    elif source not in (None, "vllm"):
        path = Path(str(source)).expanduser()
        values = _read(path / _FILE if path.is_dir() else path)
    values |= _checked(overrides, "--override-generation-config")
    return _unusual(values)


def sampling_notices(folder: Path, config: EngineConfig, defaults: Mapping[str, Any]) -> list[str]:
    notices = [f"requests default to {_listed(defaults)}"] if defaults else []
    if config.generation_config is None:
        with suppress(CpuinferError):  # A fault in values that are not used stops nothing.
            if unused := {k: v for k, v in _unusual(_own(folder)).items() if k not in defaults}:
                source = "metadata" if os.path.isfile(folder) else _FILE
                notices.append(
                    f"the checkpoint's {source} recommends {_listed(unused)}; "
                    "--generation-config auto makes that the default"
                )
    return notices


def _own(folder: Path) -> dict[str, Any]:
    if os.path.isfile(folder):
        metadata = read_metadata(folder)
        given = {key: metadata.get(f"general.sampling.{own}") for key, own in _GGUF_KEYS.items()}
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


def _unusual(values: Mapping[str, Any]) -> dict[str, Any]:
    usual = SamplingParams(max_tokens=None)
    return {name: value for name, value in values.items() if value != getattr(usual, name)}


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())
