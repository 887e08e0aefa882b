"""Builds a tokenizers or SentencePiece model from the tokenizer in a GGUF file's metadata."""

from pathlib import Path
from typing import Any, NamedTuple

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.gguf.header import read_metadata
from cpuinfer.checkpoint.gguf.tokens import (
    ADDED,
    BYTE,
    CONTROL,
    NORMAL,
    PREFIX,
    UNKNOWN,
    UNUSED,
    typed_tokens,
)
from cpuinfer.errors import CpuinferError, MainModelError
from cpuinfer.text.tokenizer.sentencepiece import SentencePieceVocabulary
from cpuinfer.text.tokenizer.tokenizer_json import JsonVocabulary
from cpuinfer.text.tokenizer.vocabulary import SPACE, Vocabulary

Tokens = list[tuple[str, int]]


class _PreTokenizer(NamedTuple):
    """What a value of `tokenizer.ggml.pre` stands for in llama.cpp."""

    patterns: tuple[str, ...]  # Each cuts the pieces that the one before has left.
    ignore_merges: bool = False  # A piece that is a token is not merged from its letters.
    add_bos: bool = False  # Unless the file says.


_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"

_HAN = (
    r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}"
    r"\x{2f800}-\x{2fa1f}"
)
_KIMI_K2 = (
    rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTIONS}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_SEED_CODER = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")
_DEEPSEEK_V2 = (
    r"[\r\n]",
    r"\s?[\p{LC}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    *(r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+"),
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


def _words(digits: int, letters: str = r"\p{L}") -> tuple[str, ...]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{signs}|{_SPACES}",)


def _cased_words(digits: int, ending: str = "") -> tuple[str, ...]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


# Values of `tokenizer.ggml.pre`, and how each splits text.
_NAMED_PRE_TOKENIZERS = {
    "default": _PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 lfm2 midm-2.0": _PreTokenizer(
        _words(3), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _PreTokenizer(_words(3)),
    "glm4": _PreTokenizer(_words(3), ignore_merges=True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 solar-open": _PreTokenizer(_words(1)),
    "qwen35": _PreTokenizer(_words(1, r"\p{L}\p{M}")),
    "gpt-4o llama4 kanana2": _PreTokenizer(_cased_words(3, _CONTRACTIONS + "?")),
    "tekken pixtral": _PreTokenizer(_cased_words(1), ignore_merges=True, add_bos=True),
    "smollm refact starcoder minerva-7b": _PreTokenizer((r"\p{N}", _GPT2)),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling": _PreTokenizer((_GPT2,)),
    "deepseek-coder": _PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": _PreTokenizer(_DEEPSEEK_V2),
    "deepseek-v3 joyai-llm": _PreTokenizer(_DEEPSEEK_V3),
    "kimi-k2": _PreTokenizer((_KIMI_K2,)),
    "seed-coder": _PreTokenizer((_SEED_CODER,)),
}
PRE_TOKENIZERS = {
    name: each for names, each in _NAMED_PRE_TOKENIZERS.items() for name in names.split()
}
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_FIM = {
    "prefix": "fim_pre",
    "suffix": "fim_suf",
    "middle": "fim_mid",
    "pad": "fim_pad",
    "repository": "fim_rep",
    "file": "fim_sep",
}


def open_gguf_vocabulary(path: Path) -> tuple[Vocabulary, dict[str, Any]]:
    """Return the vocabulary, and what a `tokenizer_config.json` would say."""
    metadata = read_metadata(path)
    model = _known(metadata, "model", "gpt2", "llama", "gemma4")
    tokens = typed_tokens(metadata)
    while tokens and tokens[-1][1] == UNUSED:  # They pad the embedding, and have no text.
        tokens.pop()
    config = _config(metadata, tokens)
    vocabulary: Vocabulary
    if model == "llama":
        config = {"bos_token": "<s>", "eos_token": "</s>", "legacy": True} | config
        vocabulary = SentencePieceVocabulary(
            path, _sentencepiece_model(metadata, tokens), config, {}
        )
        add_bos = True
    else:
        pre_tokenizer = None
        if model == "gpt2":
            pre_tokenizer = PRE_TOKENIZERS[_known(metadata, "pre", *PRE_TOKENIZERS)]
        tokenizer = _bpe_tokenizer(metadata, tokens, pre_tokenizer)
        added = config["added_tokens_decoder"].values()
        tokenizer.add_tokens([AddedToken(**token, normalized=False) for token in added])
        vocabulary = JsonVocabulary(path, tokenizer.to_str(), config, "")
        add_bos = pre_tokenizer.add_bos if pre_tokenizer else True

    def added_around(role: str, default: bool) -> tuple[int, ...]:
        token = vocabulary.find(config.get(f"{role}_token", ""))
        wanted = metadata.flag(f"{PREFIX}add_{role}_token", default)
        return (token,) if wanted and token is not None else ()

    vocabulary.prefix = added_around("bos", add_bos)
    vocabulary.suffix = added_around("eos", False)
    return vocabulary, config


def _known(metadata: ConfigFields, key: str, *known: str) -> str:
    if metadata.get(PREFIX + key) not in known:
        cause = metadata.unsupported(PREFIX + key, f"supported: {', '.join(known)}")
        raise MainModelError(str(cause), "name the model's own tokenizer with --tokenizer")
    return str(metadata.get(PREFIX + key))


def _config(metadata: ConfigFields, tokens: Tokens) -> dict[str, Any]:
    title = str(metadata.get("general.name")).lower()
    strips = "phi-3" in title or "phi3" in title  # The file has no place for it.
    gemma4 = metadata.get(PREFIX + "model") == "gemma4"  # Its markers are stored as plain.
    added = {
        token: {
            "content": name,
            "special": kind != ADDED or (gemma4 and (name[:2] == "<|" or name[-2:] == "|>")),
            "rstrip": strips and name not in ("<unk>", "<s>", "<|endoftext|>"),
        }
        for token, (name, kind) in enumerate(tokens)
        if name and kind in (UNKNOWN, CONTROL, ADDED)
    }

    def named(roles: dict[str, str]) -> dict[str, str]:
        ids = {key: metadata.get(f"{PREFIX}{role}_token_id") for key, role in roles.items()}
        return {
            key: tokens[i][0] for key, i in ids.items() if type(i) is int and 0 <= i < len(tokens)
        }

    templates = {name: metadata.get(key) for name, key in _TEMPLATES.items() if metadata.get(key)}
    return {
        "added_tokens_decoder": added,
        "chat_template": templates,
        "gguf_fim_tokens": named(_FIM),
        **named(_NAMED),
    }


def _bpe_tokenizer(
    metadata: ConfigFields, tokens: Tokens, pre_tokenizer: _PreTokenizer | None
) -> Tokenizer:
    """Build a BPE of bytes or, without a pre-tokenizer, of characters, as Gemma 4 has it."""
    vocab = {name: token for token, (name, _) in enumerate(tokens)}
    if len(vocab) < len(tokens) or not tokens:
        raise metadata.invalid(PREFIX + "tokens", "a list of different tokens")
    lines = metadata.items(PREFIX + "merges", str)
    spaces = ((line, line.find(" ", 1)) for line in lines)  # The first token may be a space.
    pairs = ((line[:space], line[space + 1 :]) for line, space in spaces if space > 0)
    merges = [(a, b) for a, b in pairs if a in vocab and b in vocab and a + b in vocab]
    if pre_tokenizer:
        tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=pre_tokenizer.ignore_merges))
        splits = [
            pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns
        ]
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
        tokenizer.decoder = decoders.ByteFallback()
    return tokenizer


def _sentencepiece_model(metadata: ConfigFields, tokens: Tokens) -> bytes:
    """Build a SentencePiece BPE model, which leaves text as it is and falls back on bytes."""
    scores = metadata.items(PREFIX + "scores", float)
    if len(scores) < len(tokens) or not all(abs(score) < 3e38 for score in scores):
        raise metadata.invalid(PREFIX + "scores", "a list with a number for each token")
    kinds = [kind if kind in (NORMAL, UNUSED, BYTE) else CONTROL for _, kind in tokens]
    unknown = metadata.integer(PREFIX + "unknown_token_id", 0, minimum=0)
    if unknown >= len(tokens):
        raise CpuinferError(f"{metadata.file} has no token {unknown}, for unknown text")
    kinds[unknown] = UNKNOWN
    model = ModelProto()
    for (name, _), score, kind in zip(tokens, scores, kinds, strict=False):
        model.pieces.add(piece=name, score=score, type=kind)
    model.trainer_spec.model_type = TrainerSpec.BPE
    model.trainer_spec.byte_fallback = BYTE in kinds
    model.normalizer_spec.add_dummy_prefix = metadata.flag(PREFIX + "add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = False
    return model.SerializeToString()
