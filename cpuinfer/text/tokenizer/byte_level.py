"""Converts byte-level BPE tokenizers that come without a `tokenizer.json` into one."""

import base64
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from cpuinfer.checkpoint.files.text import read_json, read_text
from cpuinfer.errors import CpuinferError

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The first ids of a `tekken.json` from before it listed them.
_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def byte_alphabet() -> dict[str, int]:
    """Map byte-level BPE's letters to bytes.

    A visible Latin-1 byte is spelled as itself, and the others from U+0100 on.
    """
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    alphabet = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return alphabet | {chr(0x100 + i): byte for i, byte in enumerate(hidden)}


def from_merges(path: Path, tokenizer_class: str, add_prefix_space: bool) -> str:
    """Convert a `vocab.json` and its `merges.txt`. Only transformers' class says how to split."""
    if tokenizer_class not in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        raise CpuinferError(
            f"{path} needs a tokenizer.json beside it, or GPT2Tokenizer or Qwen2Tokenizer as the "
            "`tokenizer_class` in tokenizer_config.json"
        )
    vocab = read_json(path)
    lines = read_text(path.with_name("merges.txt")).split("\n")
    merges = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    try:
        tokenizer = Tokenizer(models.BPE(vocab, merges))
    except Exception as error:  # The library raises nothing narrower.
        raise CpuinferError(f"{path} and merges.txt are no BPE vocabulary: {error}") from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    if tokenizer_class == "Qwen2Tokenizer":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = _pre_tokenizer(_QWEN_WORDS, add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str()


def from_tekken(path: Path) -> str:
    """Convert Mistral's `tekken.json`: special tokens, then byte strings in order of merging."""
    file = read_json(path)
    letters = {byte: letter for letter, byte in byte_alphabet().items()}
    try:
        config = file["config"]
        listed = {each["rank"]: each["token_str"] for each in file.get("special_tokens") or ()}
        listed = listed or dict(enumerate(_TEKKEN_SPECIALS))
        count = config["default_num_special_tokens"]
        specials = [listed.get(token, f"<SPECIAL_{token}>") for token in range(count)]
        names = [
            base64.b64decode(each["token_bytes"]).decode("latin-1").translate(letters)
            for each in file["vocab"][: config["default_vocab_size"] - count]
        ]
        ranks = {name: token for token, name in enumerate(names, count)}
        merges = [
            (name[:cut], name[cut:])
            for name in names
            for cut in range(1, len(name))
            if name[:cut] in ranks and name[cut:] in ranks
        ]
        merges.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]]))
        vocab = ranks | {name: token for token, name in enumerate(specials)}
        tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
        tokenizer.pre_tokenizer = _pre_tokenizer(config["pattern"], add_prefix_space=False)
        start = [("<s>", vocab["<s>"])]
    except Exception as error:
        raise CpuinferError(f"{path} is not a Tekken tokenizer: {error!r}") from None
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str()


def _pre_tokenizer(pattern: str, add_prefix_space: bool) -> pre_tokenizers.Sequence:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False),
        ]
    )
