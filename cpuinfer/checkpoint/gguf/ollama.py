"""Translates the files in Ollama's library into llama.cpp's names, keys and defaults.

Ollama has a converter of its own. It keeps a model's towers in the same file, and leaves out
settings that Ollama's engine had built in.
"""

import re
from collections.abc import Mapping
from typing import Any

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import DiskArray

_ARCHITECTURES = {
    "gptoss": "gpt-oss",
    "qwen25vl": "qwen2vl",
    "glm4moelite": "deepseek2",
    "nemotron_h_omni": "nemotron_h_moe",
}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
# By architecture, for a file that says "default" or nothing.
_PRE_TOKENIZERS = {
    "gpt-oss": "gpt-4o",
    "mistral3": "tekken",
    "lfm2": "lfm2",
    **dict.fromkeys(("qwen2vl", "qwen3vl", "qwen3vlmoe"), "qwen2"),
}
_LLAMA3_EOT = 128009

TOWER_TENSOR = re.compile(r"(v|a|mm|model\.vision_tower)\.")
_TENSORS = {
    ".ssm_dt": ".ssm_dt.bias",
    ".attn_out.": ".attn_output.",
    ".ffn_latent_in.": ".ffn_latent_down.",
    ".ffn_latent_out.": ".ffn_latent_up.",
    ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
}


def translate_metadata(metadata: ConfigFields) -> ConfigFields:
    """Returns the metadata as llama.cpp's converter would have written it."""
    given = str(metadata.get("general.architecture"))
    name = _ARCHITECTURES.get(given, given)
    keys = {
        key.removeprefix(f"{given}."): value
        for key, value in metadata.values.items()
        if key.startswith(f"{given}.")
    }
    if given == "gemma3" and _is_ollama_gemma3(metadata, keys):
        keys |= _gemma3(keys)
    keys = {new: keys[old] for old, new in _KEYS.items() if old in keys} | keys
    if keys.get("rope.scaling.type") in ("", "default"):
        keys["rope.scaling.type"] = "none"
    if given == "gptoss":
        keys.setdefault("rope.scaling.type", "yarn")
    if given == "glm4moelite":  # Its sizes of a head and of the latent have changed places.
        for size in ("attention.key_length", "attention.value_length"):
            keys[f"{size}_mla"] = keys.get(size)
    changes = {f"{name}.{key}": value for key, value in keys.items()}
    if name != given:
        changes["general.architecture"] = name
    return metadata.with_values(changes | _tokenizer(metadata, name))


def _is_ollama_gemma3(metadata: ConfigFields, keys: Mapping[str, Any]) -> bool:
    return (
        any(key.startswith(("vision.", "mm.", "rope.local.", "rope.global.")) for key in keys)
        or "attention.layer_norm_rms_epsilon" not in keys
        or "tokenizer.ggml.add_padding_token" in metadata.values
    )


def _gemma3(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Corrects Gemma 3: the 1B has a softcap that it must not, and the larger lack their factor."""
    if keys.get("block_count") == 26:
        return {"final_logit_softcapping": None}
    if keys.get("context_length") == 131072 and "rope.scaling.type" not in keys:
        return {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return {}


def _tokenizer(metadata: ConfigFields, architecture: str) -> dict[str, str]:
    if architecture == "gemma4" and metadata.get(_PRE) == "gemma4":  # It claims SentencePiece.
        return {_MODEL: "gemma4"}
    if metadata.get(_PRE) not in (None, "", "default"):
        return {}
    if metadata.get("general.architecture") == "glm4moelite":
        return {_PRE: "glm4"}
    tokens = metadata.get("tokenizer.ggml.tokens")
    if type(tokens) is list and tokens[_LLAMA3_EOT : _LLAMA3_EOT + 1] == ["<|eot_id|>"]:
        return {_PRE: "llama-bpe"}
    return {_PRE: _PRE_TOKENIZERS[architecture]} if architecture in _PRE_TOKENIZERS else {}


def translate_tensors(tensors: Mapping[str, DiskArray]) -> dict[str, DiskArray]:
    """Returns the language model's tensors under llama.cpp's names."""
    renamed = {}
    for name, tensor in tensors.items():
        if TOWER_TENSOR.match(name) or name.startswith("mtp."):
            continue
        for old, new in _TENSORS.items():
            if name.endswith(old) or (old.endswith(".") and old in name):
                name = name.replace(old, new)
        renamed[name] = tensor
    return renamed
