"""A `ModelSpec` as the fingerprint hashes it."""

from dataclasses import asdict
from typing import Any

from cpuinfer.model.spec import ModelSpec


def stable_form(spec: ModelSpec) -> dict[str, Any]:
    return asdict(spec)
