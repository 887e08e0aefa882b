"""Opens a tokenizer's file in the format that its name tells, with the files beside it."""

from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_json, read_text, refuse_pointer
from cpuinfer.checkpoint.gguf.header import is_gguf
from cpuinfer.text.tokenizer.vocabulary import Vocabulary

FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")

# For a `model_type` that begins so, transformers 5 ignores `tokenizer_class`.
_AS_WRITTEN = (
    *("mistral", "ministral", "mixtral", "pixtral", "phi3", "phimoe", "granite", "glm"),
    *("olmo2", "olmo3", "olmo_hybrid", "smolvlm", "modernbert", "qwen3_5", "qwen4_exp"),
)
_AS_WRITTEN_EXACTLY = ("llava", "llava_next", "nemotron", "qwen2")
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def open_vocabulary(path: Path) -> tuple[Vocabulary, dict[str, Any], Path]:
    """Return the vocabulary, the tokenizer's config, and where to look for chat templates."""
    if path.suffix not in (".json", ".model") and is_gguf(path):  # Ollama's blobs have no suffix.
        from cpuinfer.text.tokenizer.gguf import open_gguf_vocabulary

        vocabulary, config = open_gguf_vocabulary(path)
        return vocabulary, config, path  # The files beside it may be other models'.
    config = _json_beside(path, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Only then does the older file count.
        config |= _json_beside(path, "special_tokens_map.json")
    if path.suffix != ".json":
        from cpuinfer.text.tokenizer.sentencepiece import SentencePieceVocabulary

        model = path.read_bytes()
        refuse_pointer(path, model)
        listed = _json_beside(path, "added_tokens.json")
        return SentencePieceVocabulary(path, model, config, listed), config, path.parent

    from cpuinfer.text.tokenizer.byte_level import from_merges, from_tekken
    from cpuinfer.text.tokenizer.tokenizer_json import JsonVocabulary

    model_type = str(_json_beside(path, "config.json").get("model_type"))
    tokenizer_class = str(config.get("tokenizer_class") or "").removesuffix("Fast")
    if path.name == "tekken.json":
        text = from_tekken(path)
        config = _TEKKEN_TOKENS | config
    elif path.name == "vocab.json":
        tokenizer_class = tokenizer_class or {
            "gpt2": "GPT2Tokenizer",
            "qwen2": "Qwen2Tokenizer",
        }.get(model_type, "")
        text = from_merges(path, tokenizer_class, bool(config.get("add_prefix_space")))
        listed = _json_beside(path, "added_tokens.json")
        added = {
            "added_tokens_decoder": {token: {"content": name} for name, token in listed.items()}
        }
        config = (
            (_GPT2_TOKENS if tokenizer_class == "GPT2Tokenizer" else _QWEN_TOKENS) | added | config
        )
    else:
        text = read_text(path).strip()
    if model_type.startswith(_AS_WRITTEN) or model_type in _AS_WRITTEN_EXACTLY:
        tokenizer_class = ""
    return JsonVocabulary(path, text, config, tokenizer_class), config, path.parent


def _json_beside(path: Path, name: str) -> dict[str, Any]:
    file = path.with_name(name)
    return read_json(file) if file.is_file() else {}
