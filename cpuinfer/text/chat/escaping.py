"""Keeps a request's text from becoming control tokens on its way through a chat template.

A marker is a control token's text, such as `<|im_end|>` or `<think>`. Before rendering, the
brackets of a request's strings are replaced with digits, which no template filter alters. However
the template joins or trims those strings, the markers in its output are then its own.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from cpuinfer.text.tokenizer.tokenizer import BREAK, PromptPart, Tokenizer
from cpuinfer.text.tokenizer.vocabulary import any_of

# An escape is this and a code point in octal. With its only 9 first, it cannot overlap another.
ESCAPE = "930571842663"
_ESCAPED = re.compile(ESCAPE + "([0-7]{7})")
_BRACKET_CATEGORIES = ("Ps", "Pe", "Sm", "So")
_TAG = re.compile(r"[<\[]\S+[>\]]")
_BARRED_TAG = re.compile(r"<[|\uff5c]\S+>|<\S+[|\uff5c]>")


class Escaper:
    """Escapes text for one tokenizer and template.

    Markers are the special tokens, and the other added tokens that look like `<|this|>` or are
    tags in `template_text`. The rest, such as Gemma's `<table>`, are ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        self._tokenizer = tokenizer
        special = [name for name, i in tokenizer.added.items() if i in tokenizer.special_ids]
        tags = [
            name
            for name, token in tokenizer.added.items()
            if token not in tokenizer.special_ids
            and (_BARRED_TAG.fullmatch(name) or (_TAG.fullmatch(name) and name in template_text))
        ]
        self.markers = any_of([*special, *tags])
        self._tags = any_of(tags)
        self._within_tag = re.compile(f"(?={self._tags.pattern}).")
        edges = {edge for name in (*special, *tags) for edge in name[:1] + name[-1:]}
        self._brackets = {c for c in edges if unicodedata.category(c) in _BRACKET_CATEGORIES}
        unbracketed = [name for name in special if name[:1] not in self._brackets]
        self._unbracketed = any_of([ESCAPE, *unbracketed])
        self._characters = {_escape(c): c for c in (*edges, ESCAPE[0])}

    def escape(self, value: Any) -> Any:
        """Return a copy of JSON-like data, with every string and key escaped."""
        if isinstance(value, str):
            value = self._unbracketed.sub(lambda m: _escape(m[0][0]) + m[0][1:], value)
            for bracket in self._brackets:
                value = value.replace(bracket, _escape(bracket))
            return value
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def escape_only(self, text: str, forbidden: Collection[str]) -> str:
        """Escape `text`, but for its whole markers that are not `forbidden`."""
        pieces = []
        for i, piece in enumerate(self.markers.split(text)):
            is_marker = i % 2 == 1
            pieces.append(piece if is_marker and piece not in forbidden else self.escape(piece))
        return "".join(pieces)

    def unescape(self, text: str) -> str:
        for bracket in self._brackets:
            text = text.replace(_escape(bracket), bracket)
        return _ESCAPED.sub(lambda m: self._characters.get(m[0], m[0]), text)

    def parts(self, rendered: str) -> list[PromptPart]:
        """Split a template's output for `Tokenizer.encode_parts`. Escapes become plain text."""
        parts: list[PromptPart] = []
        for part in self._tokenizer.split(rendered):
            parts += self._text_parts(part) if isinstance(part, str) else [part]
        return parts

    def _text_parts(self, rendered: str) -> list[PromptPart]:
        """Unescape text, and put a break inside each escaped tag, or the tokenizer finds it."""
        parts: list[PromptPart] = []
        run: list[str] = []
        for i, piece in enumerate(self._tags.split(rendered)):
            if i % 2:
                run.append(piece)
                continue
            text, start = self.unescape(piece), 0
            for found in self._within_tag.finditer(text):
                parts += ["".join([*run, text[start : found.end()]]), BREAK]
                run, start = [], found.end()
            run.append(text[start:])
        return [*parts, "".join(run)]


def count_characters(value: Any) -> int:
    """Return the length of all the strings and keys in JSON-like data."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return sum(map(count_characters, value))
    return len(value) if isinstance(value, str) else 0


def _escape(character: str) -> str:
    return f"{ESCAPE}{ord(character):07o}"
