"""Responses gives logprobs with each text, so its tokens must be told from all the others."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate

from cpuinfer.generation.deltas import Delta
from cpuinfer.model.run.batch import Token
from cpuinfer.server.apis.openai import scored
from cpuinfer.server.wire import Json
from cpuinfer.text.output.events import Event, Text, continues
from cpuinfer.text.tokenizer.tokenizer import Tokenizer


class TextLogprobs:
    """Text lags behind its tokens, so they wait for the next piece, and go with that."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens: dict[int, list[Token]] = defaultdict(list)  # By the index of their part.
        self._told: dict[int, int] = defaultdict(int)
        self._waiting: list[Token] = []
        self._index = -1
        self._last: Event | None = None

    def add(self, delta: Delta) -> None:
        hidden = self._tokenizer.special_ids
        self._waiting += [t for t in delta.tokens if t.logprob is not None and t.id not in hidden]
        for piece in delta.events:
            opens = not (self._last and continues(piece, self._last))
            self._index, self._last = self._index + opens, piece
            if isinstance(piece, Text):
                self._tokens[self._index] += self._waiting[self._before(piece) if opens else 0 :]
                self._waiting = []
        if delta.events:
            self._waiting = []

    def of(self, index: int, start: int = 0) -> list[Json]:
        return [scored(self._tokenizer, token) for token in self._tokens[index][start:]]

    def untold(self, index: int) -> list[Json]:
        start, self._told[index] = self._told[index], len(self._tokens[index])
        return self.of(index, start)

    def _before(self, piece: Text) -> int:
        """How many waiting tokens spell what came before a text, such as the end of a thought."""
        spelled = [self._tokenizer.token_bytes(token.id) for token in self._waiting]
        start = b"".join(spelled).rfind(piece.text.encode())
        return bisect_right([*accumulate(map(len, spelled))], start)
