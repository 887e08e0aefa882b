"""Encodes a text, or a pair of texts, for an embedding or reranking model."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from cpuinfer.checkpoint.files.text import read_text
from cpuinfer.errors import RequestError
from cpuinfer.text.tokenizer.tokenizer import check_unicode
from cpuinfer.text.tokenizer.tokenizer_json import open_library

# No text is read further than this many characters for each token of the limit, or the minimum.
_CHARACTERS_PER_TOKEN = 32
_MIN_CHARACTERS = 2**16
_OPENAI_TOKENS = 100_256  # Ids below this stand for text in cl100k_base, OpenAI's vocabulary.


class EncoderTokenizer:
    """A `tokenizer.json` as sentence-transformers runs it. Safe to share between threads."""

    def __init__(self, folder: Path, lowercase: bool, vocab_size: int) -> None:
        path = folder / "tokenizer.json"
        text = read_text(path)
        self._library = open_library(path, text)
        self._lowercase = lowercase
        self._vocab_size = vocab_size
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self.prefix, self.suffix = self._prefix_and_suffix()

    def most_characters(self, limit: int) -> int:
        return max(_MIN_CHARACTERS, limit * _CHARACTERS_PER_TOKEN)

    def read(self, text: str, param: str) -> Any:
        """Return the library's encoding of a text, without special tokens."""
        check_unicode(text, param)
        text = text.lower() if self._lowercase else text
        # Unlike `encode`, the batch calls release the GIL.
        return self._library.encode_batch_fast([text], add_special_tokens=False)[0]

    def frame_tokens(self, texts: int) -> int:
        """Return how many special tokens go around this many texts."""
        return int(self._library.num_special_tokens_to_add(texts == 2))

    def is_framed(self, ids: list[int]) -> bool:
        """Return whether the special tokens around these ids show that this tokenizer made them."""
        frame = self.prefix + self.suffix
        end = len(ids) - len(self.suffix)
        if not frame or end < len(self.prefix) or ids[: len(self.prefix)] + ids[end:] != frame:
            return False
        if len(frame) > 1 or frame[0] >= _OPENAI_TOKENS:
            return True
        # One token may match by chance: Gemma's <bos> is OpenAI's "#".
        inner = ids[len(self.prefix) : end]
        (text,) = self._library.decode_batch([inner], skip_special_tokens=False)
        return bool(self.read(text, "input").ids == inner)

    def join(self, parts: Sequence[Any], room: int, param: str) -> tuple[list[int], int]:
        """Return the ids of one or two encodings, and where the second type starts.

        Past `room` tokens of their own, the longer loses its end first.
        """
        lengths = [len(part) for part in parts]
        if sum(lengths) > room:
            shorter = min(min(lengths), room // 2) if len(parts) == 2 else 0
            longer = max(range(len(parts)), key=lambda index: (lengths[index], index))
            parts = [
                first_tokens(part, room - shorter if index == longer else shorter)
                for index, part in enumerate(parts)
            ]
        whole = self._library.post_process(*parts)
        ids, types = whole.ids, whole.type_ids
        largest = max(ids, default=0)
        if largest >= self._vocab_size:
            raise RequestError(f"`{param}` has token {largest}, which the model lacks.", param)
        return ids, types.index(1) if 1 in types else len(ids)

    def prompt_tokens(self, prompt: str) -> int:
        """Count a prompt's tokens, with the special tokens before it."""
        special = self._library.post_process(self.read(prompt, "prompt")).special_tokens_mask
        return len(special) - special[-1] if prompt and special else 0

    def _prefix_and_suffix(self) -> tuple[list[int], list[int]]:
        """Return the special tokens that go before a text, and those that go after it."""
        text = tokenizers.Encoding.merge([])
        text.pad(1, pad_id=self._vocab_size)  # Unlike any special token.
        ids = self._library.post_process(text).ids
        place = ids.index(self._vocab_size)
        return ids[:place], ids[place + 1 :]


def first_tokens(encoding: Any, count: int) -> Any:
    """Return a copy with the first `count` tokens.

    The library keeps what it cuts off, so the copy is cut twice: the second cut leaves one token
    over, and forgets the first's.
    """
    copy = tokenizers.Encoding.merge([encoding])
    copy.truncate(count + 1)
    copy.truncate(count)
    return copy
