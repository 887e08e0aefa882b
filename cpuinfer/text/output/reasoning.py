"""Each family's reasoning markers, and the counting and limiting of reasoning tokens."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import numpy as np

from cpuinfer.engine.request import Constraint
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

# Where a prompt leaves its answer: inside reasoning, after it, or free to begin it.
PromptEnd = Literal["inside", "after", "free"]


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning, and around the content after it."""

    opener: str
    closer: str
    resume: str = ""  # It follows the closer.
    headers: tuple[str, ...] = ()  # Patterns, as in `CallFormat`, that may come before content.
    footer: str = ""
    short_opener: str = ""  # Models sometimes write only this much of the opener.
    recurs: bool = False  # Otherwise reasoning can only come before all content and calls.
    is_message: bool = False  # Reasoning is a message of its own, under a Harmony header.
    call_marker: str = ""  # After this, the opener begins a call's arguments instead.

    @property
    def frame(self) -> tuple[str, ...]:
        """The patterns around content, which are no part of it."""
        return tuple(filter(None, (*self.headers, self.resume, self.footer)))

    @property
    def markers(self) -> str:
        """All of the format's fixed text, in which to look for special tokens."""
        return " ".join((self.opener, self.closer, *self.frame))

    def start(self, prompt: str, before_answer: str) -> PromptEnd:
        """Return where `prompt` leaves the answer.

        `before_answer` is what the template writes after a question.
        """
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
GRANITE_REASONING = ReasoningFormat("Here is my thought process:", "Here is my response:")
MISTRAL_REASONING = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA_REASONING = ReasoningFormat(
    "<|channel>thought", "<channel|>", short_opener="<|channel>", recurs=True
)
HARMONY_REASONING = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    resume="<|start|>assistant",
    headers=("<|channel|>final <|constrain|>ID? <|message|>", "<|channel|>commentary<|message|>"),
    footer="<|end|>",
    recurs=True,
    is_message=True,
    call_marker="to=functions.",
)


@dataclass(frozen=True, slots=True)
class ReasoningTracker:
    """Tracks whether an answer is inside reasoning, and counts its tokens but for the markers'."""

    format: ReasoningFormat
    tokenizer: Tokenizer
    inside: bool
    count: int = 0
    pending: tuple[bytes, ...] = ()  # The last tokens, while a marker may begin in the first.
    over: bool = False  # No more reasoning can begin.
    recent: bytes = b""  # The last bytes outside reasoning, in which to look for the call marker.

    def after(self, token: int) -> Self:
        if self.over:
            return self
        marker = (self.format.closer if self.inside else self.format.opener).encode()
        pending = (*self.pending, self.tokenizer.token_bytes(token))
        text = b"".join(pending)
        recent = b""
        if self.format.call_marker and not self.inside:
            recent = self.recent[-len(self.format.call_marker) :] + pending[-1]
            if self.format.call_marker.encode() in recent:
                return replace(self, over=True)
        if not (self.inside or self.format.recurs):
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
            begins -= len(pending[0])
            pending = pending[1:]
            if self.inside:
                count += 1
        if found:
            if self.inside and begins > 0:  # The marker's first token has reasoning too.
                count += 1
            return replace(self, inside=not self.inside, count=count, pending=(), recent=b"")
        return replace(self, count=count, pending=pending, recent=recent)


@dataclass
class ReasoningBudget:
    """A constraint that forces `closing` once reasoning has `tokens` tokens, within `inner`."""

    tracker: ReasoningTracker
    tokens: int
    closing: tuple[int, ...]
    inner: Constraint | None
    written: int = 0  # Of `closing`.

    def fork(self) -> Self:
        return replace(self, inner=self.inner and self.inner.fork())

    def allowed(self) -> np.ndarray | None:
        mask = self.inner.allowed() if self.inner else _full_mask(self.tracker.tokenizer.vocab_size)
        forced = self._forced_token()
        if mask is None or forced is None:
            return mask
        word, bit = divmod(forced, 32)
        only = np.zeros_like(mask)
        only[word] = mask[word] & np.uint32(1 << bit)
        return only if only[word] else mask  # A grammar first finishes its character.

    def advance(self, token: int) -> None:
        self.written = (
            (self.written + 1) % len(self.closing) if token == self._forced_token() else 0
        )
        self.tracker = self.tracker.after(token)
        if self.inner is not None:
            self.inner.advance(token)

    def _forced_token(self) -> int | None:
        spent = self.tracker.inside and self.tracker.count >= self.tokens
        return self.closing[self.written] if spent or self.written else None


@cache
def _full_mask(vocab_size: int) -> np.ndarray:
    bits = np.arange(-(-vocab_size // 32) * 32) < vocab_size
    return np.packbits(bits, bitorder="little").view(np.uint32)
