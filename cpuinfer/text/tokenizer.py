"""Text to token ids and back."""

import codecs
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_json, refuse_pointer, unreadable
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.text.vocabulary.base import Vocabulary, any_of, named_tokens


class Tokenizer:
    """Safe to share between threads.

    A sequence's text is its tokens' bytes, joined and read as UTF-8, so a token never depends on
    its neighbours. An id that the model has and the tokenizer lacks has no bytes.
    """

    def __init__(
        self, vocabulary: Vocabulary, config: Mapping[str, Any], folder: Path, vocab_size: int
    ) -> None:
        self._vocabulary = vocabulary
        self._bytes: dict[int, bytes] = {}
        self.config = config
        self.folder = folder
        self.vocab_size = vocab_size
        self.class_name = str(config.get("tokenizer_class") or "PreTrainedTokenizerFast")
        self.named = vocabulary.named | named_tokens(config)
        self.bos_id = vocabulary.find(self.named.get("bos_token", ""))
        self.eos_id = vocabulary.find(self.named.get("eos_token", ""))
        self.added = {added.content: token for token, added in vocabulary.added.items()}
        self.special_ids = frozenset(t for t, added in vocabulary.added.items() if added.special)
        self.special_text = any_of([vocabulary.added[token].content for token in self.special_ids])
        decisive = (
            vocabulary.digest,
            sorted(vocabulary.added.items()),
            sorted(self.named.items()),
            (vocabulary.prefix, vocabulary.suffix, vocabulary.adds_space),
        )
        self.digest = hashlib.sha256(ascii(decisive).encode()).hexdigest()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Special-token text becomes its id. A text that begins with BOS does not get a second."""
        ids = self.encode_parts(self.split(text), "prompt")
        if not add_special_tokens:
            return ids
        prefix = list(self._vocabulary.prefix)
        if ids[: len(prefix)] == prefix:
            prefix = []
        return [*prefix, *ids, *self._vocabulary.suffix]

    def split(self, text: str) -> list[str | int]:
        """The text's special tokens as ids, and the strings between them."""
        found = self.special_text.split(text)
        return [self.added[part] if i % 2 else part for i, part in enumerate(found) if part]

    def encode_parts(self, parts: Sequence[str | int], param: str) -> list[int]:
        """Encode what `split` gives. Whatever the strings hold stays text."""
        for part in parts:
            if isinstance(part, str):
                check_unicode(part, param)
        return self._vocabulary.encode(parts)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        data = b"".join(self.token_bytes(token) for token in ids if token not in skipped)
        if self._vocabulary.adds_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def echo(self, ids: Sequence[int], text: str | None = None) -> tuple[str, list[int]]:
        """A prompt's text (decoded, unless given) and the character at which each token starts."""
        unseen = 0  # Leading tokens that `encode` added.
        if text is None:
            text = self.decode(ids)
        elif not text.startswith(self.decode(self._vocabulary.prefix)):
            unseen = len(self._vocabulary.prefix)
        decoder = utf8_decoder()
        offsets, length = [0] * unseen, 0
        for token in ids[unseen:]:
            offsets.append(min(length, len(text)))
            spelled = decoder.decode(self.token_bytes(token))
            if self._vocabulary.adds_space and not text.startswith(spelled, length):
                spelled = spelled.removeprefix(" ")
            length += len(spelled)
        return text, offsets

    def token_bytes(self, token: int) -> bytes:
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._vocabulary.spell(self.token_name(token), token)
        return data

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def token_name(self, token: int) -> str:
        """The vocabulary's own spelling, such as `Ġthe`."""
        if not 0 <= token < self.vocab_size:
            raise RequestError(
                f"Token id {token} is outside the vocabulary of {self.vocab_size} tokens.", "tokens"
            )
        return self._vocabulary.name(token) or ""


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise RequestError(f"`{param}` holds a lone surrogate (U+{code:X}).", param) from None


def load_tokenizer(path: str | Path, vocab_size: int) -> Tokenizer:
    """Load a file, or a folder's `tokenizer.json` or else `tokenizer.model`."""
    path = Path(path)
    if path.is_dir():
        files = [path / name for name in ("tokenizer.json", "tokenizer.model")]
        found = next((file for file in files if file.is_file()), None)
        if found is None:
            raise CpuinferError(
                f"{path} has no tokenizer.json or tokenizer.model; name one with --tokenizer"
            )
        path = found
    config = _read_config(path.parent)
    try:
        vocabulary = _open_vocabulary(path, config)
    except OSError as error:
        raise unreadable(path, error) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CpuinferError(
            f"The tokenizer's config in {path.parent} has a malformed token: {error!r}"
        ) from None
    return Tokenizer(vocabulary, config, path.parent, vocab_size)


def _open_vocabulary(path: Path, config: Mapping[str, Any]) -> Vocabulary:
    with path.open("rb") as file:
        head = file.read(64)
    refuse_pointer(path, head)
    if path.suffix == ".json" or head.removeprefix(codecs.BOM_UTF8).startswith(b"{"):
        from cpuinfer.text.vocabulary.tokenizer_json import JsonVocabulary

        return JsonVocabulary(path, config)
    from cpuinfer.text.vocabulary.sentencepiece import SentencePieceVocabulary

    return SentencePieceVocabulary(path, config)


def _read_config(folder: Path) -> dict[str, Any]:
    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    config = read("tokenizer_config.json")
    # The older file counts only beside a config from before `added_tokens_decoder`.
    return config if "added_tokens_decoder" in config else config | read("special_tokens_map.json")
