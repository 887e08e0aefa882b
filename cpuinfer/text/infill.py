"""Builds fill-in-the-middle (FIM) prompts from a model's own FIM tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from cpuinfer.text.chat.escaping import Escaper
from cpuinfer.text.tokenizer.tokenizer import BREAK, Tokenizer

_CHARACTERS_PER_TOKEN = 16  # Text that is longer than this for its room is cut before it is read.
_REPOSITORY_NAME = "project"  # Editors name neither their repository
_FILE_NAME = "current_file"  # nor the file that is being edited.


@dataclass(frozen=True)
class FimFormat:
    """The tokens that a family puts before the prefix, the suffix and the middle."""

    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False
    spaced: bool = False  # The prefix was trained with SentencePiece's leading space.

    @property
    def names(self) -> list[str]:
        return [name for name in (self.prefix, self.suffix, self.middle) if name]


_DEEPSEEK = "<\uff5cfim\u2581%s\uff5c>"
FORMATS: Sequence[FimFormat] = (
    FimFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    FimFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    FimFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    FimFormat(_DEEPSEEK % "begin", _DEEPSEEK % "hole", _DEEPSEEK % "end"),
    FimFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    FimFormat("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", spaced=True),  # Code Llama
    FimFormat("[PREFIX]", "[SUFFIX]", None, suffix_first=True, spaced=True),  # Codestral
)
_REPOSITORY_TOKENS = ("<|repo_name|>", "<repo_name>", "<|reponame|>", "<reponame>")
_FILE_TOKENS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|filename|>", "<filename>")
# A middle also ends at these, which a chat model's config seldom lists.
_END_TOKENS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "[MIDDLE]")


class SourceFile(NamedTuple):
    """Text from elsewhere in the project, which is shown before the prefix."""

    name: str
    text: str


class InfillTemplate:
    """Encodes the code around a cursor. The text of a control token in it stays text."""

    def __init__(self, tokenizer: Tokenizer, fim: FimFormat) -> None:
        declared = tokenizer.config.get("gguf_fim_tokens", {})
        repositories = [declared.get("repository", ""), *_REPOSITORY_TOKENS]
        files = [declared.get("file", ""), *_FILE_TOKENS]
        names = [*fim.names, *repositories, *files, declared.get("pad", ""), *_END_TOKENS]
        self._tokenizer = tokenizer
        self._format = fim
        self._ids = {name: i for name in names if (i := tokenizer.token_id(name)) is not None}
        self._repository = next((self._ids[n] for n in repositories if n in self._ids), None)
        self._file = next((self._ids[n] for n in files if n in self._ids), None)
        self._escaper = Escaper(tokenizer, " ".join(self._ids))
        self.stop_ids = sorted(set(self._ids.values()))

    def encode(self, prefix: str, suffix: str, limit: int, add_special_tokens: bool) -> list[int]:
        """Return the prompt's ids. A text that is well over `limit` tokens is refused."""
        self._tokenizer.check_length(prefix, limit, "prompt")
        self._tokenizer.check_length(suffix, limit, "suffix")
        start = self._tokenizer.prefix_ids if add_special_tokens else ()
        return [*start, *self._frame(self._text(prefix, self._format.spaced), self._text(suffix))]

    def fit(
        self, prefix: str, suffix: str, files: Sequence[SourceFile], limit: int
    ) -> tuple[list[int], bool]:
        """Return a prompt of at most `limit` tokens, and whether anything had to be left out.

        The earliest files go first. Then the text that is furthest from the cursor goes, until
        the prefix has three quarters of the room.
        """
        start = self._tokenizer.prefix_ids
        room = max(0, limit - len(start) - len(self._format.names))
        characters = room * _CHARACTERS_PER_TOKEN
        before = self._text(_last(prefix, characters), self._format.spaced)
        after = self._text(suffix[:characters])
        if len(before) + len(after) > room or max(len(prefix), len(suffix)) > characters:
            after = after[: max(room // 4, room - len(before))]
            before = before[max(0, len(before) + len(after) - room) :]
            return [*start, *self._frame(before, after)], True
        context, truncated = self._context(files, room - len(before) - len(after))
        if self._file is None:  # Such a model has only seen one file at a time.
            return [*start, *self._frame([*context, *before], after)], truncated
        return [*start, *context, *self._frame(before, after)], truncated

    def _context(self, files: Sequence[SourceFile], room: int) -> tuple[list[int], bool]:
        """Encode the latest files that fit, and say whether any did not."""
        opening: list[int] = []
        closing: list[int] = []
        if self._file is not None:
            closing = self._file_ids(SourceFile(_FILE_NAME, ""))
            if self._repository is not None:
                opening = [self._repository, *self._text(f"{_REPOSITORY_NAME}\n")]
        room -= len(opening) + len(closing)
        kept: list[list[int]] = []
        for file in reversed(files):
            if len(file.name) + len(file.text) > room * _CHARACTERS_PER_TOKEN:
                break
            ids = self._file_ids(file)
            room -= len(ids)
            if room < 0:
                break
            kept.append(ids)
        shown = [token for ids in reversed(kept) for token in ids]
        return [*opening, *shown, *closing] if kept else [], len(kept) < len(files)

    def _file_ids(self, file: SourceFile) -> list[int]:
        if self._file is None:
            return self._text(f"--- {file.name}\n{file.text}\n\n")
        return [self._file, *self._text(f"{file.name}\n{file.text}")]

    def _frame(self, before: list[int], after: list[int]) -> list[int]:
        fim = self._format
        prefix = [self._ids[fim.prefix], *before]
        suffix = [self._ids[fim.suffix], *after]
        ids = suffix + prefix if fim.suffix_first else prefix + suffix
        return [*ids, self._ids[fim.middle]] if fim.middle else ids

    def _text(self, text: str, spaced: bool = False) -> list[int]:
        if not text:
            return []
        parts = self._escaper.parts(self._escaper.escape(text))
        return self._tokenizer.encode_parts(parts if spaced else [BREAK, *parts], "prompt")


@lru_cache(maxsize=1)
def find_infill_template(tokenizer: Tokenizer) -> InfillTemplate | None:
    """Return the template of a model that has FIM tokens. A GGUF file may declare its own."""
    declared = tokenizer.config.get("gguf_fim_tokens", {})
    formats = FORMATS
    if {"prefix", "suffix", "middle"} <= declared.keys():
        known = [fim for fim in FORMATS if fim.prefix == declared["prefix"]]
        formats = (*known, FimFormat(declared["prefix"], declared["suffix"], declared["middle"]))
    for fim in formats:
        if all(tokenizer.token_id(name) is not None for name in fim.names):
            return InfillTemplate(tokenizer, fim)
    return None


def _last(text: str, characters: int) -> str:
    return text[max(0, len(text) - characters) :]
