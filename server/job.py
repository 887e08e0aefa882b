"""One HTTP request's generation, between the engine's updates and the reply."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cpuinfer.engine.request import Request
from cpuinfer.generation.reader import ChoiceReader, Piece
from cpuinfer.model.batch import Token


@dataclass(eq=False, slots=True)
class Prompt:
    request: Request
    echo: str = ""  # The text that the reply puts before each answer.
    echo_offsets: Sequence[int] = ()
    # What the engine has reported:
    scores: tuple[Token, ...] = ()
    cached_tokens: int = 0
    counted: bool = False
    finished_choices: int = 0
    longest_answer: int = 0


@dataclass(eq=False, slots=True)
class Choice:
    index: int  # In the reply: prompt * n + sample.
    prompt: Prompt
    sample: int
    reader: ChoiceReader
    tokens: int = 0
    first_token_at: float | None = None
    last_token_at: float = 0.0


class News(NamedTuple):
    choice: Choice
    piece: Piece
    first: bool  # The first of its choice.


class Job:
    """Once submitted, it belongs to the event loop's thread."""

    def __init__(
        self, prompts: Sequence[Prompt], choices: Sequence[Choice], streamed: bool
    ) -> None:
        self.prompts = prompts
        self.choices = choices
        self.streamed = streamed
        self.open_choices = len(choices)
        self.arrived_at = self.queued_at = time.monotonic()
        self.error: Exception | None = None
        self.unread: list[News] = []
        self._changed = asyncio.Event()

    def add(self, news: News) -> None:
        self.unread.append(news)
        if self.streamed or not self.open_choices:
            self._changed.set()

    def end(self, error: Exception | None) -> None:
        self.open_choices, self.error = 0, error
        self._changed.set()

    async def take(self) -> tuple[list[News], bool]:
        """Wait for news (for all of it, unless streamed). Also gives whether it is the last."""
        await self._changed.wait()
        self._changed.clear()
        news, self.unread = self.unread, []
        return news, not self.open_choices
