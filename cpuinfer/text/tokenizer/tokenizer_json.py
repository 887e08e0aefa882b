"""A `tokenizer.json`, run by the tokenizers library."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from cpuinfer.errors import CpuinferError
from cpuinfer.text.tokenizer.byte_level import byte_alphabet
from cpuinfer.text.tokenizer.vocabulary import (
    SPACE,
    AddedToken,
    configured_tokens,
    piece_bytes,
    special_names,
)

_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


class JsonVocabulary:
    """A vocabulary that the tokenizers library runs.

    The library never sees a special token's own text as special. Each has an alias that no text
    can hold, with the same handling of whitespace. So one call encodes real special tokens beside
    text that only looks like them, each in its context.
    `tokenizer_class` is the class that transformers would load `text` with.
    """

    def __init__(
        self, path: Path, text: str, config: Mapping[str, Any], tokenizer_class: str
    ) -> None:
        self._library = library = open_library(path, text)
        splitting = self._split_as_transformers(config, tokenizer_class)

        decoders = _steps(library.decoder)
        kinds = set(decoders)
        if not kinds or kinds - _DECODERS:
            unknown = ", ".join(sorted(kinds - _DECODERS)) or "none"
            raise CpuinferError(f"{path} has an unsupported decoder ({unknown})")
        self._alphabet = byte_alphabet() if "ByteLevel" in kinds else None
        self.adds_space = any(
            step.get("start", 0) > 0 or step.get("prepend_scheme", "never") != "never"
            for step in decoders.values()
        )
        self.named: dict[str, str] = {}
        self.added = self._added_tokens(config)
        self.prefix, self.suffix = self._prefix_and_suffix()
        self.digest = hashlib.sha256(f"{splitting}\n{text}".encode()).hexdigest()

        secret = secrets.token_hex(12)
        special = {token: added for token, added in self.added.items() if added.special}
        self._aliases = {token: f"\0{secret}{token}\0" for token in special}
        library.add_tokens(
            [
                _for_library(replace(special[token], content=alias, special=False))
                for token, alias in self._aliases.items()
            ]
        )
        self._real = {library.token_to_id(alias): token for token, alias in self._aliases.items()}
        library.encode_special_tokens = True

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        text = "".join(part if isinstance(part, str) else self._aliases[part] for part in parts)
        # Unlike `encode`, the batch calls release the GIL.
        found = self._library.encode_batch_fast([text], add_special_tokens=False)[0].ids
        ids = []
        for token in found:
            letters = self._letters(token) if token in self._aliases else []
            ids += letters or [self._real.get(token, token)]
        return ids

    def find(self, name: str) -> int | None:
        return self._library.token_to_id(name)

    def name(self, token: int) -> str | None:
        return None if token in self._real else self._library.id_to_token(token)

    def spell(self, name: str, token: int) -> bytes:
        if self._alphabet is None:
            return piece_bytes(name)
        if token in self.added or not all(letter in self._alphabet for letter in name):
            return name.encode()
        return bytes(self._alphabet[letter] for letter in name)

    def _letters(self, token: int) -> list[int]:
        """Spell out a special token that the model's own pieces made from plain text."""
        model = self._library.model
        content = self.added[token].content
        if content == getattr(model, "unk_token", "<unk>"):
            return []  # It stands for other text.
        return [piece.id for letter in content for piece in model.tokenize(letter)]

    def _split_as_transformers(self, config: Mapping[str, Any], tokenizer_class: str) -> str | None:
        """Overrule how the file splits text, as two of transformers 5's classes do.

        Returns a name for the change, for the digest.
        """
        library = self._library
        if tokenizer_class == "LlamaTokenizer" and "ByteFallback" in _steps(library.decoder):
            # Older files put a space after every special token.
            scheme = "always" if config.get("legacy") else "first"
            if config.get("add_prefix_space") is False:
                scheme = "never"
            library.normalizer = None
            library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, scheme, split=False)
            return scheme
        steps = _steps(library.pre_tokenizer)
        if tokenizer_class == "GPT2Tokenizer" and steps.keys() == {"Digits", "ByteLevel"}:
            # SmolLM2's file cuts at digits first, which groups the spaces before one differently.
            add_prefix_space = bool(config.get("add_prefix_space"))
            library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
                add_prefix_space=add_prefix_space
            )
            return f"bytes {add_prefix_space}"
        return None

    def _added_tokens(self, config: Mapping[str, Any]) -> dict[int, AddedToken]:
        library = self._library
        for _, token in sorted(configured_tokens(config).items()):
            if library.token_to_id(token.content) is None:
                library.add_tokens([_for_library(token)])
        known = {token.content: token for token in library.get_added_tokens_decoder().values()}
        for name in special_names(config):
            if library.token_to_id(name) is not None:
                library.add_special_tokens([known.get(name, name)])
        return {
            token_id: AddedToken(token.content, token.special, token.lstrip, token.rstrip)
            for token_id, token in library.get_added_tokens_decoder().items()
        }

    def _prefix_and_suffix(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        sample = self._library.encode("a")
        text_positions = [
            i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None
        ]
        if not text_positions:
            return tuple(sample.ids), ()
        return tuple(sample.ids[: text_positions[0]]), tuple(sample.ids[text_positions[-1] + 1 :])


def open_library(path: Path, text: str) -> Any:
    """Load the tokenizer in a file's `text`, with no truncation, padding or dropout."""
    try:
        library = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise CpuinferError(f"{path} is not a tokenizer file: {error}") from None
    library.no_truncation()
    library.no_padding()
    if getattr(library.model, "dropout", None):
        library.model.dropout = None
    return library


def _for_library(token: AddedToken) -> Any:
    return tokenizers.AddedToken(
        token.content,
        special=token.special,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=False,
    )


def _steps(stage: Any) -> dict[str, dict[str, Any]]:
    """Return the steps of a decoder or pre-tokenizer, by type."""
    steps = {}
    waiting = [] if stage is None else [json.loads(stage.__getstate__())]
    while waiting:
        step = waiting.pop()
        if step["type"] == "Sequence":
            waiting += step.get("decoders") or step.get("pretokenizers") or []
        else:
            steps[step["type"]] = step
    return steps
