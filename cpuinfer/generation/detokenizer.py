"""Incremental detokenization of one choice, with its stop strings."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

from cpuinfer.engine.request import EngineRequest, Update
from cpuinfer.model.run.batch import Token
from cpuinfer.text.output.stops import StopStrings
from cpuinfer.text.tokenizer.tokenizer import Tokenizer, utf8_decoder


@dataclass(frozen=True, slots=True)
class DecodedText:
    text: str = ""
    tokens: tuple[Token, ...] = ()  # Up to the one that ended the choice. Their text may lag.
    offsets: tuple[int, ...] = ()  # The character at which each of them starts.
    finish_reason: Literal["stop", "length", "error"] | None = None
    stop_reason: str | int | None = None


class Detokenizer:
    """Turns updates into text, token by token, so that their grouping never changes the result.

    When a piece has a `finish_reason` and its update has none, a stop string matched, and the
    caller cancels the choice. `markers` are special tokens whose text is wanted; `offset` is the
    length of the text that comes before this choice's.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: EngineRequest,
        stops: StopStrings,
        *,
        markers: frozenset[int] = frozenset(),
        offset: int = 0,
    ) -> None:
        self._tokenizer = tokenizer
        self._params = request.params
        self._stops = stops
        self._markers = markers
        self._decoder = utf8_decoder()
        self._state = 0
        self._held: deque[str] = deque()  # Characters decoded and not yet given out.
        self._length = offset
        self._count = 0
        self.finished = False

    def read(self, update: Update) -> DecodedText:
        if self.finished:
            return DecodedText()
        offsets = []
        stop = None
        for number, token in enumerate(update.tokens, 1):
            offsets.append(self._length)
            self._count += 1
            ends = update.finish_reason == "stop" and number == len(update.tokens)
            hidden = token.id in self._tokenizer.special_ids and token.id not in self._markers
            if not (ends or (hidden and self._params.skip_special_tokens)):
                stop = self._add(self._decoder.decode(self._tokenizer.token_bytes(token.id)))
                if stop is not None:
                    break
        if stop is None and update.finish_reason:
            stop = self._add(self._decoder.decode(b"", final=True))

        self.finished = stop is not None or update.finish_reason is not None
        ready = len(self._held) - (0 if self.finished else self._stops.undecided(self._state))
        text = "".join(self._held.popleft() for _ in range(ready))
        tokens = update.tokens[: len(offsets)]
        if stop is not None:
            return DecodedText(text, tokens, tuple(offsets), "stop", stop)
        return DecodedText(text, tokens, tuple(offsets), update.finish_reason, update.stop_token)

    def _add(self, text: str) -> str | None:
        """Hold `text`. If it completes a stop string, cut the held text there and return that."""
        self._held.extend(text)
        self._length += len(text)
        self._state, match = self._stops.scan(self._state, text)
        if match is None or self._count <= self._params.min_tokens:
            return None
        kept = len(match.text) if self._params.include_stop_str_in_output else 0
        for _ in range(len(text) - match.start - kept):
            self._held.pop()
        return match.text
