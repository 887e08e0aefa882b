"""`system_fingerprint`: the hash of named parts, which cover all that decides an answer.

No name of a Python class or field is hashed, so renaming one changes no fingerprint.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Self

from cpuinfer.checkpoint.encoders.pipeline import PoolingConfig
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import LoadConfig
from cpuinfer.images.processor import ImageProcessor
from cpuinfer.loading.stable_form import numbered_fields, stable_form
from cpuinfer.text.chat.template import ChatTemplate
from cpuinfer.text.tokenizer.encoder_tokenizer import EncoderTokenizer
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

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
    "int8-dot KV cache": 1,
}
# Raise one of these when a release gives another answer to a request that was served before.
PROMPT_VERSION = 1  # From a text, or from messages and tools, to a generator's token ids.
GRAMMAR_VERSION = 1  # From a format or tools to the tokens that are allowed.
PARSER_VERSION = 1  # From generated tokens to content, reasoning and tool calls.
ENCODER_VERSION = 1  # From a text to an encoder's token ids, and from its row to the result.
IMAGE_VERSION = 1  # From an image's file to its tiles.

# The parts that decide the logits of given token ids. The others decide ids and text.
LOGIT_PARTS = ("arithmetic", "weights", "config", "dtype", "kv_cache_dtype")
OPTIONAL_LOGIT_PARTS = ("vision", "adapter")
# A part is hashed with its position here, unless it is absent. A new one goes last.
PARTS = (
    *LOGIT_PARTS,
    "tokenizer",
    "eos_ids",
    "chat_template",
    "chat_template_kwargs",
    "parsers",
    "sampling_defaults",
    "prompt_version",
    "grammar_version",
    "parser_version",
    "pooling",
    "length",
    "encoder_version",
    "auto_truncate",
    "vision",
    "image_processor",
    "adapter",
)


def fingerprint_of(parts: Mapping[str, str]) -> str:
    return "fp_" + _digest(sorted((PARTS.index(name), value) for name, value in parts.items()))


@dataclass(frozen=True)
class Numerics:
    """The parts of a fingerprint that decide the logits of given token ids."""

    arithmetic: str  # The arithmetics in use that are past their first version, or else "1".
    weights: str
    config: str
    dtype: str
    kv_cache_dtype: str

    @classmethod
    def of(cls, checkpoint: Checkpoint, weights: list[str], dtype: str, kv_dtype: str) -> Self:
        """Describe a checkpoint in these types. `weights` are the digests of its weight files."""
        used = ["shared", f"{dtype} weights", f"{kv_dtype} KV cache"]
        used += ["quantised checkpoint"] if checkpoint.quantization else []
        corrected = [f"{name} {ARITHMETIC[name]}" for name in used if ARITHMETIC[name] != 1]
        config = _digest(
            stable_form(checkpoint.spec),
            checkpoint.family,  # It says which tensor has which role, and in what layout.
            checkpoint.stored_dtype,  # xFasterTransformer's files do not say their own.
            checkpoint.quantization,
        )
        return cls(", ".join(corrected) or "1", _digest(weights), config, dtype, kv_dtype)

    def parts(self) -> dict[str, str]:
        values = (self.arithmetic, self.weights, self.config, self.dtype, self.kv_cache_dtype)
        return dict(zip(LOGIT_PARTS, values, strict=True))

    def digest(self) -> str:
        return _digest(*self.parts().values())


def generator_parts(
    config: LoadConfig,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    eos_ids: frozenset[int],
    sampling_defaults: Mapping[str, Any],
) -> dict[str, str]:
    """The parts of a model that generates, besides its `Numerics`."""
    declared_format = tokenizer.config.get("response_template")
    return {
        "tokenizer": _digest(tokenizer.digest),
        "eos_ids": " ".join(map(str, sorted(eos_ids))),
        "chat_template": _digest(template.source, template.tool_source),
        "chat_template_kwargs": _digest(
            sorted((config.default_chat_template_kwargs or {}).items())
        ),
        "parsers": _digest(config.reasoning_parser, config.tool_call_parser, declared_format),
        "sampling_defaults": _digest(sorted(sampling_defaults.items())),
        "prompt_version": str(PROMPT_VERSION),
        "grammar_version": str(GRAMMAR_VERSION),
        "parser_version": str(PARSER_VERSION),
    }


def vision_parts(tower: Numerics, processor: ImageProcessor) -> dict[str, str]:
    settings = _digest(IMAGE_VERSION, processor.marker, astuple(processor))
    return {"vision": tower.digest(), "image_processor": settings}


def encoder_parts(
    tokenizer: EncoderTokenizer, pooling_config: PoolingConfig, length: int, auto_truncate: bool
) -> dict[str, str]:
    """The parts of an embedder or a reranker, besides its `Numerics`."""
    parts = {
        "tokenizer": _digest(tokenizer.digest),
        "pooling": _digest(numbered_fields(pooling_config)),
        "length": str(length),
        "encoder_version": str(ENCODER_VERSION),
    }
    if auto_truncate:
        parts["auto_truncate"] = "on"
    return parts


def _digest(*values: object) -> str:
    """Hash JSON values. The order of an object's keys counts, since a template may print them."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]
