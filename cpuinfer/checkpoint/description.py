"""What `config.json` says: the family, the decoder, and whether a vision tower sits on it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cpuinfer.checkpoint.decoder import Decoder
from cpuinfer.checkpoint.defaults import DEFAULTS
from cpuinfer.checkpoint.families import FAMILIES
from cpuinfer.checkpoint.fields import Fields
from cpuinfer.checkpoint.files.text import read_json
from cpuinfer.checkpoint.names import Names
from cpuinfer.errors import CpuinferError

# Models whose text runs through a plain causal decoder: its family if the config names none, and
# whether the head is tied if the config does not say.
_TOWERS = {
    "gemma3": ("gemma3_text", True),
    "mistral3": ("mistral", True),
    "llava": ("llama", False),
    "llava_next": ("llama", False),
    "llava_onevision": ("qwen2", False),
    "idefics3": ("llama", False),
    "smolvlm": ("llama", False),
    "internvl": ("qwen2", True),
    "qwen2_vl": ("qwen2", False),
    "qwen2_5_vl": ("qwen2", False),
    "qwen3_vl": ("qwen3", False),
}
# Settings of any family that change the arithmetic when they are on.
_UNIMPLEMENTED = (
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "clip_qkv",
    "dual_chunk_attention_config",
    "is_encoder_decoder",
    "per_layer_config",
    "pruned_heads",
    "rope_interleaved",
    "use_bidirectional_attention",
)
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")


class Description(NamedTuple):
    architecture: str
    decoder: Decoder
    names: Names
    eos_ids: frozenset[int]
    vision: bool = False


def read_config(folder: Path) -> Fields:
    path = folder / "config.json"
    return Fields(read_json(path), str(path))


def describe(config: Fields, max_model_len: int | None) -> Description:
    model_type = config.get("model_type")
    architecture = (config.items("architectures", str) or [str(model_type)])[0]
    if model_type not in (*FAMILIES, *_TOWERS):
        raise CpuinferError(
            f"{config.file}: architecture {architecture!r} (model_type {model_type!r}) is not "
            f"supported; supported: {', '.join(FAMILIES)}"
        )
    if config.get("architectures") and not architecture.endswith(_GENERATORS):
        raise config.unsupported("architectures", "it does not generate text")
    vision = model_type in _TOWERS
    text = _text_config(config) if vision else config
    family = FAMILIES[text.choice("model_type", *FAMILIES)]
    text = text.over(family.defaults)
    text.refuse(*_UNIMPLEMENTED)
    if not text.flag("is_causal", True):
        raise text.unsupported("is_causal")
    decoder = family.read(text, max_model_len)
    if vision and config.flag("tie_word_embeddings", _TOWERS[model_type][1]):
        decoder = decoder.amend(tied=True)
    eos_ids = read_eos_ids(config) or read_eos_ids(text)
    return Description(architecture, decoder, family.names, eos_ids, vision)


def _text_config(config: Fields) -> Fields:
    tower = config.get("model_type")
    # Qwen2-VL releases keep the decoder's keys at the top.
    text = config.section("text_config") if config.get("text_config") is not None else config
    if text.get("model_type") in (None, tower, f"{tower}_text"):
        text = replace(text, values={**text.values, "model_type": _TOWERS[tower][0]})
        return text.over(DEFAULTS.get(f"{tower}_text", {}))
    return text


def read_eos_ids(config: Fields, key: str = "eos_token_id") -> frozenset[int]:
    if type(value := config.get(key)) is int:
        return frozenset([value])
    return frozenset(config.items(key, int))
