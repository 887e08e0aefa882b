"""A generation's output: each choice's deltas, and the answer that they add up to.

A failure is a `RequestError`, whose `kind` says whose fault it is. It ends all the choices.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from io import StringIO

from cpuinfer.model.run.batch import Token
from cpuinfer.text.output.events import Call, Event, Reasoning, Text, continues, joined


@dataclass(frozen=True, slots=True)
class Finish:
    reason: str | None  # stop, length or tool_calls.
    stop: str | int | None = None  # The stop string or stop token that ended the choice.


@dataclass(frozen=True, slots=True)
class Delta:
    """What one choice gained from one token. Text may lag behind its tokens."""

    choice: int  # Choices are numbered through all the prompts.
    first: bool  # Of its choice.
    events: Sequence[Event] = ()
    tokens: Sequence[Token] = ()
    offsets: Sequence[int] = ()  # The character at which each token starts.
    reasoning_tokens: int = 0  # How many of the tokens are reasoning.
    finish: Finish | None = None
    last: bool = False  # Of the whole generation.


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # Among the completion tokens.

    def add(self, delta: Delta) -> None:
        self.completion_tokens += len(delta.tokens)
        self.reasoning_tokens += delta.reasoning_tokens


@dataclass(slots=True)
class Answer:
    """The sum of one choice's deltas."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    scores: list[Token] = field(default_factory=list)  # The tokens, if they have logprobs.
    offsets: list[int] = field(default_factory=list)  # Of `scores`.
    finish: Finish | None = None
    _runs: list[tuple[Event, StringIO]] = field(default_factory=list)

    def add(self, delta: Delta) -> None:
        for token, offset in zip(delta.tokens, delta.offsets, strict=True):
            self.token_ids.append(token.id)
            if token.logprob is not None:
                self.scores.append(token)
                self.offsets.append(offset)
        for event in delta.events:
            if not self._runs or not continues(event, self._runs[-1][0]):
                self._runs.append((event, StringIO()))
            self._runs[-1][1].write(event.text)
        self.finish = delta.finish

    @property
    def parts(self) -> list[Event]:
        """The whole reasoning, text and call parts, in order."""
        return [replace(first, text=text.getvalue()) for first, text in self._runs]

    @property
    def text(self) -> str:
        return joined(self.parts, Text)

    @property
    def reasoning(self) -> str:
        return joined(self.parts, Reasoning)

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, Call)]


def logprob_of(token: Token) -> float:
    assert token.logprob is not None
    return token.logprob


def ranked(token: Token) -> list[tuple[int, float, int]]:
    """Return the id, the logprob and the rank of a scored token, and then of the best."""
    assert token.rank
    best = [(*alternative, rank) for rank, alternative in enumerate(token.top, 1)]
    return [(token.id, logprob_of(token), token.rank), *best]
