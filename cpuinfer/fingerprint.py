"""`system_fingerprint`: a digest of what decides the bits, and of nothing else.

Users' records hold these digests, so what is hashed, and in which order, never changes. A new part
enters only where it is in use.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.model.stable_form import stable_form

# The version of each arithmetic. Faster arithmetic with other bits gets a new name; only a
# correction raises a version, which changes the fingerprints that use it and no others.
ARITHMETIC = {
    "shared": 1,  # Norms, attention, sampling and all else that no format decides.
    "fp16 weights": 1,
    "bf16 weights": 1,
    "int8 weights": 1,
    "int4 weights": 1,
    "w16a16 weights": 1,
    "w8a8 weights": 1,
    "quantised checkpoint": 1,
    "fp16 KV cache": 1,
    "int8 KV cache": 1,
}

# The parts that decide the logits of given token ids. The others decide ids and text.
LOGIT_PARTS = ("arithmetic", "weights", "config", "dtype", "kv_cache_dtype")


@dataclass(frozen=True)
class Numerics:
    """All that decides the logits of given token ids."""

    corrections: Mapping[str, int]  # The arithmetics in use that are past their first version.
    weights: list[str]  # The digests of the weight files.
    architecture: str
    spec: Mapping[str, Any]
    quantization: str | None
    dtype: str
    kv_cache_dtype: str

    @classmethod
    def of(cls, checkpoint: Checkpoint, weights: list[str], dtype: str, kv_dtype: str) -> Self:
        used = ["shared", f"{dtype} weights", f"{kv_dtype} KV cache"]
        used += ["quantised checkpoint"] if checkpoint.quantization else []
        return cls(
            corrections={name: ARITHMETIC[name] for name in used if ARITHMETIC[name] != 1},
            weights=weights,
            architecture=checkpoint.architecture,
            spec=stable_form(checkpoint.spec),
            quantization=checkpoint.quantization,
            dtype=dtype,
            kv_cache_dtype=kv_dtype,
        )

    def digest(self) -> str:
        config = (self.architecture, self.spec, self.quantization)
        return _digest(
            self.corrections or 1, self.weights, *config, self.dtype, self.kv_cache_dtype
        )

    def parts(self) -> dict[str, str]:
        versions = (f"{name} {version}" for name, version in self.corrections.items())
        return {
            "arithmetic": ", ".join(versions) or "1",
            "weights": _short(self.weights),
            "config": _short([self.architecture, self.spec, self.quantization]),
            "dtype": self.dtype,
            "kv_cache_dtype": self.kv_cache_dtype,
        }


@dataclass(frozen=True)
class Fingerprint:
    numerics: Numerics
    eos_ids: frozenset[int]
    tokenizer: str  # Its digest.
    chat_template: object  # Its sources.
    extras: Mapping[str, object]  # Further settings that change answers; an empty one is left out.

    def __str__(self) -> str:
        text = (sorted(self.eos_ids), self.tokenizer, self.chat_template)
        return "fp_" + _digest(self.numerics.digest(), *text, *self._extras())[:24]

    def parts(self) -> dict[str, str]:
        """A short text for each part, so that a mismatch can name what differs."""
        return {
            **self.numerics.parts(),
            "eos_ids": " ".join(map(str, sorted(self.eos_ids))),
            "tokenizer": _short(self.tokenizer),
            "chat_template": _short(self.chat_template),
            **{name: _short(value) for name, value in self._extras()},
        }

    def _extras(self) -> list[tuple[str, object]]:
        return sorted((name, value) for name, value in self.extras.items() if value)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _short(part: object) -> str:
    return _digest(part)[:12]
