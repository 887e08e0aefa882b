"""The logprobs of a response's texts, without those of its reasoning and calls."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate

from cpuinfer.generation.deltas import Delta
from cpuinfer.model.run.batch import Token
from cpuinfer.server.apis.openai import logprob_entry
from cpuinfer.server.wire import Json
from cpuinfer.text.output.events import Event, Text, continues
from cpuinfer.text.tokenizer.tokenizer import Tokenizer


class TextLogprobs:
    """Assigns tokens to text parts. Text lags behind its tokens, so they go with the next piece."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens: dict[int, list[Token]] = defaultdict(list)  # By the index of their part.
        self._sent: dict[int, int] = defaultdict(int)
        self._waiting: list[Token] = []
        self._index = -1
        self._last: Event | None = None

    def add(self, delta: Delta) -> None:
        hidden = self._tokenizer.special_ids
        self._waiting += [t for t in delta.tokens if t.logprob is not None and t.id not in hidden]
        for piece in delta.events:
            opens = not (self._last and continues(piece, self._last))
            if opens:
                self._index += 1
            self._last = piece
            if isinstance(piece, Text):
                start = self._before(piece) if opens else 0
                self._tokens[self._index] += self._waiting[start:]
                self._waiting = []
        if delta.events:
            self._waiting = []

    def of(self, index: int, start: int = 0) -> list[Json]:
        return [logprob_entry(self._tokenizer, token) for token in self._tokens[index][start:]]

    def unsent(self, index: int) -> list[Json]:
        start = self._sent[index]
        self._sent[index] = len(self._tokens[index])
        return self.of(index, start)

    def _before(self, piece: Text) -> int:
        """Count the waiting tokens that come before a text, such as the end of reasoning."""
        spelled = [self._tokenizer.token_bytes(token.id) for token in self._waiting]
        start = b"".join(spelled).rfind(piece.text.encode())
        return bisect_right([*accumulate(map(len, spelled))], start)
