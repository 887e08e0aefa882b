"""A SentencePiece `tokenizer.model`, with the added tokens of the config beside it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from cpuinfer.errors import CpuinferError
from cpuinfer.text.tokenizer.vocabulary import (
    SPACE,
    AddedToken,
    any_of,
    configured_tokens,
    named_tokens,
    piece_bytes,
    special_names,
)


class SentencePieceVocabulary:
    """A vocabulary that SentencePiece runs. `listed` are the tokens of an `added_tokens.json`."""

    def __init__(
        self, path: Path, model: bytes, config: Mapping[str, Any], listed: Mapping[str, int]
    ) -> None:
        self._with_prefix_space = SentencePieceProcessor()
        self._without_prefix_space = SentencePieceProcessor()
        try:
            self._with_prefix_space.LoadFromSerializedProto(model)
            unspaced = ModelProto.FromString(model)
            unspaced.normalizer_spec.add_dummy_prefix = False
            self._without_prefix_space.LoadFromSerializedProto(unspaced.SerializeToString())
        except (DecodeError, RuntimeError, ValueError):
            raise CpuinferError(
                f"{path} is not a SentencePiece model; a tokenizer in JSON must be named *.json"
            ) from None
        # A text's first word gets a space; with `legacy`, so does the first after an added token.
        if config.get("add_prefix_space") is False:
            self._with_prefix_space = self._without_prefix_space
        self._legacy = bool(config.get("legacy"))
        self.adds_space = self._with_prefix_space.normalize("a").startswith(SPACE)
        self.digest = hashlib.sha256(model + bytes([self._legacy])).hexdigest()

        processor = self._with_prefix_space
        self._size: int = processor.get_piece_size()
        named_ids = {
            "bos": processor.bos_id(),
            "eos": processor.eos_id(),
            "unk": processor.unk_id(),
        }
        self.named = {
            f"{k}_token": processor.id_to_piece(i) for k, i in named_ids.items() if i >= 0
        }
        self.added = self._added_tokens(config, listed)
        self._ids = {token.content: token_id for token_id, token in self.added.items()}
        for name in special_names(config):
            token_id = self.find(name)
            if token_id is not None:
                self.added[token_id] = replace(
                    self.added.get(token_id, AddedToken(name)), special=True
                )
        self._plain = any_of([token.content for token in self.added.values() if not token.special])

        named = self.named | named_tokens(config)
        bos, eos = (self.find(named.get(key, "")) for key in ("bos_token", "eos_token"))
        self.prefix: tuple[int, ...] = ()
        self.suffix: tuple[int, ...] = ()
        if bos is not None and config.get("add_bos_token") is not False:
            self.prefix = (bos,)
        if eos is not None and config.get("add_eos_token"):
            self.suffix = (eos,)

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        split: list[str | int] = []
        for part in parts:
            if isinstance(part, int):
                split.append(part)
            else:
                found = self._plain.split(part)
                split += [
                    self._ids[text] if i % 2 else text for i, text in enumerate(found) if text
                ]
        ids = []
        for i, part in enumerate(split):
            if isinstance(part, int):
                ids.append(part)
                continue
            before = split[i - 1] if i else None
            after = split[i + 1] if i + 1 < len(split) else None
            if isinstance(before, int) and self.added[before].rstrip:
                part = part.lstrip()
            if isinstance(after, int) and self.added[after].lstrip:
                part = part.rstrip()
            processor = (
                self._with_prefix_space if i == 0 or self._legacy else self._without_prefix_space
            )
            for token in processor.encode(part):
                ids += self._as_text(token)
        return ids

    def find(self, name: str) -> int | None:
        if name in self._ids:
            return self._ids[name]
        token = self._with_prefix_space.piece_to_id(name)
        return token if self.name(token) == name else None

    def name(self, token: int) -> str | None:
        if token in self.added:
            return self.added[token].content
        return self._with_prefix_space.id_to_piece(token) if 0 <= token < self._size else None

    def spell(self, name: str, token: int) -> bytes:
        return piece_bytes(name)

    def _as_text(self, token: int) -> list[int]:
        """Spell out a special token, since SentencePiece finds user-defined pieces in any text."""
        added = self.added.get(token)
        if added is None or not added.special or self._with_prefix_space.is_unknown(token):
            return [token]
        return [
            piece for letter in added.content for piece in self._without_prefix_space.encode(letter)
        ]

    def _added_tokens(
        self, config: Mapping[str, Any], listed: Mapping[str, int]
    ) -> dict[int, AddedToken]:
        processor = self._with_prefix_space
        added = {
            token: AddedToken(processor.id_to_piece(token))
            for token in range(self._size)
            if processor.is_control(token) or processor.is_unknown(token)
        }
        for name, token in listed.items():
            added.setdefault(int(token), AddedToken(name, special=False))
        return added | configured_tokens(config)
