"""The interface of a vocabulary, and helpers that its formats share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

SPACE = "▁"  # SentencePiece's spelling of a space.
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class AddedToken:
    """A token that is found in text before the text is split into pieces."""

    content: str
    special: bool = True
    lstrip: bool = False  # It swallows the whitespace before it.
    rstrip: bool = False

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "AddedToken":
        flags = (bool(entry.get(name)) for name in ("special", "lstrip", "rstrip"))
        return cls(str(entry["content"]), *flags)


class Vocabulary(Protocol):
    added: dict[int, AddedToken]
    prefix: tuple[int, ...]  # What `add_special_tokens` puts before a text,
    suffix: tuple[int, ...]  # and after it.
    adds_space: bool  # Encoding puts a space before a text, which decoding takes off.
    named: dict[str, str]  # Such as `bos_token`, where the file itself says.
    digest: str

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """Encode one text. Its special tokens come as ids; no string gives one."""

    def find(self, name: str) -> int | None: ...

    def name(self, token: int) -> str | None:
        """Return a token's spelling, or None for an id that the tokenizer lacks."""

    def spell(self, name: str, token: int) -> bytes: ...


def piece_bytes(name: str) -> bytes:
    """Return the bytes of a SentencePiece piece."""
    if byte := _BYTE.fullmatch(name):
        return bytes.fromhex(byte[1])
    return name.replace(SPACE, " ").encode()


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the `bos_token`, `eos_token` and so on of a tokenizer's config."""
    extra = config.get("extra_special_tokens")
    named = {}
    for key, value in {**config, **(extra if isinstance(extra, dict) else {})}.items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str) and content:
            named[key] = content
    return named


def special_names(config: Mapping[str, Any]) -> list[str]:
    """Return every token that a config calls special outside its table of added tokens."""
    names = list(named_tokens(config).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            names += [name["content"] if isinstance(name, dict) else name for name in config[key]]
    return names


def configured_tokens(config: Mapping[str, Any]) -> dict[int, AddedToken]:
    table = config.get("added_tokens_decoder") or {}
    return {int(token): AddedToken.from_json(entry) for token, entry in table.items()}


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """Compile a pattern whose group 1 is the longest of `texts`. It tests shared prefixes once."""

    def branches(tails: Sequence[str]) -> str:
        if len(tails) == 1:
            return re.escape(tails[0])
        by_first: dict[str, list[str]] = {}
        for tail in filter(None, tails):
            by_first.setdefault(tail[0], []).append(tail[1:])
        either = "|".join(re.escape(first) + branches(rest) for first, rest in by_first.items())
        return f"(?:{either})" + ("?" if "" in tails else "")

    distinct = sorted(set(texts) - {""})
    return re.compile(f"({branches(distinct) if distinct else '(?!)'})")
