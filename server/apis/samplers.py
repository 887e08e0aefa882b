"""llama.cpp's `samplers`, the list of the sampling steps that are on."""

from collections.abc import Mapping, Sequence
from typing import Any

# The fields of each step, with the values that turn it off.
_OFF: Mapping[str, Mapping[str, Any]] = {
    "top_k": {"top_k": -1},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "temperature": {"temperature": 1.0},
    "penalties": {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
}
_ALIASES = {"temp": "temperature", "nucleus": "top_p"}
# llama.cpp's `infill` step drops all but a few likely tokens. This `min_p` stands in for it.
_INFILL_MIN_P = 0.5


def sampler_settings(samplers: Sequence[str]) -> dict[str, Any]:
    """Return the values of the fields whose steps are not listed. The order has no effect."""
    listed = {_ALIASES.get(name, name).replace("-", "_") for name in samplers}
    settings: dict[str, Any] = {}
    for name in _OFF.keys() - listed:
        settings |= _OFF[name]
    if "infill" in listed and "min_p" not in listed:
        settings["min_p"] = _INFILL_MIN_P
    return settings
