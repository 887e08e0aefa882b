"""How each family marks a thought, and following one token by token."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import numpy as np

from cpuinfer.engine.request import Constraint
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

# Where a prompt leaves its answer: inside a thought, after one, or free to begin one.
Start = Literal["inside", "after", "free"]


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    resume: str = ""  # It follows the closer.
    headers: tuple[str, ...] = ()  # Patterns, as in `CallFormat`, that may come before content.
    footer: str = ""
    anywhere: bool = False  # Otherwise a thought can only come before all content and calls.

    @property
    def frame(self) -> tuple[str, ...]:
        """The patterns around content, which are no part of it."""
        return tuple(filter(None, (*self.headers, self.resume, self.footer)))

    @property
    def markers(self) -> str:
        """All the format's own text, in which to look for special tokens."""
        return " ".join((self.opener, self.closer, *self.frame))

    def start(self, prompt: str, before_answer: str) -> Start:
        """`before_answer` is what the template writes after a question."""
        if prompt.rstrip().endswith(self.opener):
            return "inside"
        if prompt.rstrip().endswith(self.closer):
            return "after"
        anchor = before_answer.partition(self.opener)[0].partition(self.closer)[0].strip()
        begun = prompt.rpartition(anchor)[2].lstrip() if anchor and anchor in prompt else ""
        if not begun.startswith(self.opener):
            return "free"
        return "after" if self.closer in begun else "inside"


THINK = ReasoningFormat("<think>", "</think>")
THINK_RESPONSE = replace(THINK, headers=("<response>",), footer="</response>")
GRANITE_THOUGHTS = ReasoningFormat("Here is my thought process:", "Here is my response:")
MISTRAL_THOUGHTS = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHTS = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY_THOUGHTS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    resume="<|start|>assistant",
    headers=("<|channel|>final <|constrain|>ID? <|message|>", "<|channel|>commentary<|message|>"),
    footer="<|end|>",
    anywhere=True,
)


@dataclass(frozen=True, slots=True)
class Watch:
    """Where an answer is, after some tokens. The markers' own tokens are not counted."""

    form: ReasoningFormat
    tokenizer: Tokenizer
    inside: bool
    count: int = 0
    pending: tuple[bytes, ...] = ()  # The last tokens, while a marker may begin in the first.
    over: bool = False

    def after(self, token: int) -> Self:
        if self.over:
            return self
        marker = (self.form.closer if self.inside else self.form.opener).encode()
        pending = (*self.pending, self.tokenizer.token_bytes(token))
        text = b"".join(pending)
        if not (self.inside or self.form.anywhere):
            text = text.lstrip()
            if not marker.startswith(text[: len(marker)]):
                return replace(self, over=True)
        found = marker in text
        if found:
            begins = b"".join(pending).index(marker)
        else:
            held = next(n for n in range(len(marker), -1, -1) if text.endswith(marker[:n]))
            begins = sum(map(len, pending)) - held
        count = self.count
        while pending and len(pending[0]) <= begins:
            begins, pending, count = begins - len(pending[0]), pending[1:], count + self.inside
        if found:
            count += self.inside and begins > 0
            return replace(self, inside=not self.inside, count=count, pending=())
        return replace(self, count=count, pending=pending)


@dataclass
class ReasoningBudget:
    """A constraint that writes `closing` once a thought has `tokens` tokens, within `inner`."""

    watch: Watch
    tokens: int
    closing: tuple[int, ...]
    inner: Constraint | None
    written: int = 0  # Of `closing`.

    def fork(self) -> Self:
        return replace(self, inner=self.inner and self.inner.fork())

    def allowed(self) -> np.ndarray | None:
        mask = self.inner.allowed() if self.inner else _everything(self.watch.tokenizer.vocab_size)
        if mask is None or (due := self._due()) is None:
            return mask
        only = np.zeros_like(mask)
        only[due >> 5] = mask[due >> 5] & np.uint32(1 << (due & 31))
        return only if only[due >> 5] else mask  # A grammar first finishes its character.

    def advance(self, token: int) -> None:
        self.written = (self.written + 1) % len(self.closing) if token == self._due() else 0
        self.watch = self.watch.after(token)
        if self.inner is not None:
            self.inner.advance(token)

    def _due(self) -> int | None:
        spent = self.watch.inside and self.watch.count >= self.tokens
        return self.closing[self.written] if spent or self.written else None


@cache
def _everything(vocab_size: int) -> np.ndarray:
    bits = np.arange(-(-vocab_size // 32) * 32) < vocab_size
    return np.packbits(bits, bitorder="little").view(np.uint32)
