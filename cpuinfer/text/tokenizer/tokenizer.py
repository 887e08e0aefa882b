"""The tokenizer of a model that generates, over any format of vocabulary."""

import codecs
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import unreadable
from cpuinfer.errors import CpuinferError, MainModelError, RequestError
from cpuinfer.text.tokenizer.files import FILES, open_vocabulary
from cpuinfer.text.tokenizer.vocabulary import Vocabulary, any_of, named_tokens

# A prompt may have this many characters, or so many for each token of the context if that is more.
_MAX_CHARACTERS = 2**21
_MAX_CHARACTERS_PER_TOKEN = 16
_SHORT_TEXT_BYTES = 2**18  # A shorter text is tokenised without being counted first.
_CHUNK_CHARACTERS = 2**15  # Characters that are counted at a time.
_CUT_TOKENS = 64  # Far more tokens than a cut through a word can add.

BREAK = None  # Between two strings, it keeps any one token from spanning both.
PromptPart = str | int | None  # Text, a special token, or a break.


class Tokenizer:
    """Converts text to token ids and back. It is safe to share between threads.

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
        self.prefix_ids = vocabulary.prefix  # What `add_special_tokens` puts before a text.
        self.added = {added.content: token for token, added in vocabulary.added.items()}
        self.special_ids = frozenset(t for t, added in vocabulary.added.items() if added.special)
        self.special_text = any_of([vocabulary.added[token].content for token in self.special_ids])
        identity = (
            vocabulary.digest,
            sorted((token, *vars(added).values()) for token, added in vocabulary.added.items()),
            sorted(self.named.items()),
            (vocabulary.prefix, vocabulary.suffix, vocabulary.adds_space),
        )
        self.digest = hashlib.sha256(ascii(identity).encode()).hexdigest()

    def encode(
        self, text: str, add_special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """Encode a prompt. Special-token text becomes its id, and BOS is never doubled."""
        self.check_length(text, limit, "prompt")
        ids = self.encode_parts(self.split(text), "prompt")
        if not add_special_tokens:
            return ids
        prefix = list(self._vocabulary.prefix)
        if ids[: len(prefix)] == prefix:
            prefix = []
        return [*prefix, *ids, *self._vocabulary.suffix]

    def check_length(self, text: str, limit: int | None, param: str) -> None:
        """Refuse a long text that is well over `limit` tokens, having read only that many.

        A text that passes may still be over, which its ids then show.
        """
        check_characters(len(text), limit, param)
        if limit is None or len(text.encode(errors="replace")) <= max(_SHORT_TEXT_BYTES, limit):
            return
        tokens = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = self.split(text[start : start + _CHUNK_CHARACTERS])
            tokens += len(self.encode_parts(chunk, param)) - _CUT_TOKENS
            if tokens > limit:
                raise _too_long(limit, f"over {tokens} tokens", param)

    def split(self, text: str) -> list[str | int]:
        """Split a text into its special tokens, as ids, and the strings between them."""
        found = self.special_text.split(text)
        return [self.added[part] if i % 2 else part for i, part in enumerate(found) if part]

    def encode_parts(self, parts: Sequence[PromptPart], param: str) -> list[int]:
        """Encode what `split` gives, perhaps with breaks. No string gives a special token."""
        runs: list[list[str | int]] = [[]]
        for part in parts:
            if isinstance(part, str):
                check_unicode(part, param)
            if part is BREAK:
                runs.append([])
            else:
                runs[-1].append(part)
        ids = self._vocabulary.encode(runs[0])
        for run in runs[1:]:
            ids += self._encode_after_break(run)
        return ids

    def _encode_after_break(self, run: list[str | int]) -> list[int]:
        if not self._vocabulary.adds_space:
            return self._vocabulary.encode(run)
        # A line break takes the space that SentencePiece puts before a text, and is dropped.
        lead = self._vocabulary.encode(["\n"])
        return self._vocabulary.encode([f"\n{run[0]}", *run[1:]])[len(lead) :]

    def encode_midway(self, text: str) -> list[int]:
        """Return ids that spell plain `text` in the middle of an answer, or none if none do."""
        data = text.encode()
        # The second try keeps SentencePiece's leading space away from the text.
        for lead in ("", "\n"):
            ids = self._vocabulary.encode([lead + text])
            spelled = b""
            start = len(ids)
            while start and len(spelled) < len(data) and ids[start - 1] < self.vocab_size:
                start -= 1
                spelled = self.token_bytes(ids[start]) + spelled
            if spelled == data:
                return ids[start:]
        return []

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        data = b"".join(self.token_bytes(token) for token in ids if token not in skipped)
        if self._vocabulary.adds_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def echo(self, ids: Sequence[int], text: str | None = None) -> tuple[str, list[int]]:
        """Return a prompt's text (decoded, unless given) and each token's offset in it."""
        unseen = 0  # Leading tokens that `encode` added.
        if text is None:
            text = self.decode(ids)
        elif not text.startswith(self.decode(self._vocabulary.prefix)):
            unseen = len(self._vocabulary.prefix)
        decoder = utf8_decoder()
        offsets = [0] * unseen
        length = 0
        for token in ids[unseen:]:
            offsets.append(min(length, len(text)))
            spelled = decoder.decode(self.token_bytes(token))
            if self._vocabulary.adds_space and not text.startswith(spelled, length):
                spelled = spelled.removeprefix(" ")
            length += len(spelled)
        return text, offsets

    def token_id(self, name: str) -> int | None:
        """Return the id of the token that the vocabulary spells so, if the model has one."""
        token = self._vocabulary.find(name)
        return token if token is not None and token < self.vocab_size else None

    def token_bytes(self, token: int) -> bytes:
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._vocabulary.spell(self.token_name(token), token)
        return data

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def token_name(self, token: int) -> str:
        """Return the vocabulary's own spelling, such as `Ġthe`."""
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


def check_characters(count: int, limit: int | None, param: str) -> None:
    """Refuse a text that is too long to be worth tokenising for a context of `limit` tokens."""
    if limit is not None and count > max(_MAX_CHARACTERS, limit * _MAX_CHARACTERS_PER_TOKEN):
        raise _too_long(limit, f"{count} characters", param)


def _too_long(limit: int, size: str, param: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {limit} tokens. "
        f"The prompt is too long: it has {size}.",
        param,
    )


def load_tokenizer(path: str | Path, vocab_size: int) -> Tokenizer:
    """Load a file, or the first of `FILES` in a folder."""
    path = Path(path)
    if path.is_dir():
        found = next((path / name for name in FILES if (path / name).is_file()), None)
        if found is None:
            raise MainModelError(
                f"{path} has no {', '.join(FILES[:-1])} or {FILES[-1]}", "name one with --tokenizer"
            )
        path = found
    try:
        vocabulary, config, folder = open_vocabulary(path)
    except OSError as error:
        raise unreadable(path, error) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CpuinferError(
            f"The tokenizer's config in {path.parent} has a malformed token: {error!r}"
        ) from None
    return Tokenizer(vocabulary, config, folder, vocab_size)
