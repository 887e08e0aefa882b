"""Reads a config's values by type, with errors that name the file and the key."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_json
from cpuinfer.errors import CpuinferError

_LARGEST = 3e38  # Every number ends up in fp32.


@dataclass(frozen=True)
class ConfigFields:
    """A JSON object of settings. A null reads as absent: the getter's default, or else an error."""

    values: Mapping[str, Any]
    file: str
    prefix: str = ""  # The keys that lead to this object.

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ConfigFields":
        """Fills in omitted keys. An explicit null stays null, as in transformers."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "ConfigFields":
        return replace(self, values={**self.values, **values})

    def section(self, key: str) -> "ConfigFields":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return ConfigFields(value, self.file, f"{self.prefix}{key}.")

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not minimum <= value < 2**31:
            raise self.invalid(key, f"an integer from {minimum} to {2**31 - 1}")
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self.get(key, default)
        if not (_positive(value) or (zero and value == 0)):
            raise self.invalid(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        value = self.get(key)
        if not (isinstance(value, list) and len(value) == count and all(map(_positive, value))):
            raise self.invalid(key, f"a list of {count} positive numbers")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def items(self, key: str, kind: type) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list) or any(type(item) is not kind for item in value):
            raise self.invalid(key, f"a list of {kind.__name__}")
        return value

    def choice(self, key: str, *supported: Any, default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in supported:
            raise self.unsupported(key, "supported: " + ", ".join(map(str, supported)))
        return value

    def refuse(self, *keys: str) -> None:
        """Refuses each of these settings, unless it is off or empty."""
        for key in keys:
            if self.get(key):
                raise self.unsupported(key)

    def invalid(self, key: str, wanted: str) -> CpuinferError:
        found = f"not {self._show(key)}" if key in self.values else "and is missing"
        return CpuinferError(f"{self.file}: {self.prefix}{key} must be {wanted}, {found}")

    def unsupported(self, key: str, hint: str = "") -> CpuinferError:
        return CpuinferError(
            f"{self.file}: {self.prefix}{key} = {self._show(key)} is not supported"
            + (f" ({hint})" if hint else "")
        )

    def _show(self, key: str) -> str:
        text = json.dumps(self.values.get(key))
        return text if len(text) <= 80 else text[:77] + "..."


def read_fields(path: Path) -> ConfigFields:
    return ConfigFields(read_json(path), str(path))


def read_optional(path: Path) -> ConfigFields:
    return read_fields(path) if os.path.lexists(path) else ConfigFields({}, str(path))


def _positive(value: Any) -> bool:
    return type(value) in (int, float) and 1 / _LARGEST < value < _LARGEST
