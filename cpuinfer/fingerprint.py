"""`system_fingerprint`: a digest of what decides the bits, and of nothing else."""

import hashlib
import json

from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.kernels.layout import NUMERICS_VERSION
from cpuinfer.model.stable_form import stable_form


def model_digest(checkpoint: Checkpoint, files: list[str], dtype: str, kv_cache_dtype: str) -> str:
    """Of all that decides the logits. `files` are the digests of the weight files."""
    return _digest(
        NUMERICS_VERSION,
        files,
        checkpoint.architecture,
        stable_form(checkpoint.spec),
        checkpoint.quantization,
        dtype,
        kv_cache_dtype,
    )


def fingerprint(model: str, eos_ids: frozenset[int], tokenizer: str, template: object) -> str:
    return "fp_" + _digest(model, sorted(eos_ids), tokenizer, template)[:24]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
