"""The base of every writer, which turns a generation's deltas into one API's reply."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from cpuinfer.errors import RequestError
from cpuinfer.generation.deltas import Answer, Delta, Usage
from cpuinfer.generation.generation import Generation
from cpuinfer.server import limits
from cpuinfer.server.apis.sampling import SamplingBody
from cpuinfer.server.wire import Json

EVENT_STREAM = "text/event-stream"
_TOKEN_BYTES = 40  # Roughly what one token or alternative takes in a reply.


class Writer(ABC):
    """Writes one reply. A stream is `opening`, a `write` for each delta, and `ending`.

    Any other reply is `whole`, from the collected `answers`. `usage` is kept either way. One
    thread at a time calls a writer, not always the event loop's.
    """

    stream_type: ClassVar[str] = EVENT_STREAM

    def __init__(self, body: SamplingBody, generation: Generation) -> None:
        self.generation = generation
        self.streamed = bool(body.stream)
        self.with_ids = bool(body.return_token_ids)
        self.usage = Usage(generation.prompt_tokens)
        self.answers = [Answer() for _ in generation.prompt_of]
        params = generation.prompts[0].request.params
        self._echoed = params.n * sum(len(prompt.echo_offsets) for prompt in generation.prompts)
        self._echoed_logprobs = generation.repeated_tokens * _logprob_count(params.prompt_logprobs)
        self._logprobs_per_token = _logprob_count(params.logprobs)
        repeats_prompts = self._echoed or self.with_ids
        if repeats_prompts and generation.repeated_tokens > limits.REPLY_TOKENS:
            raise RequestError(
                f"The reply would repeat over {limits.REPLY_TOKENS} prompt tokens; "
                "send fewer prompts at a time, or lower n.",
                "prompt",
            )
        # A lone choice often has a generous max_tokens, so it is only checked as it grows.
        held = 0 if self.streamed or len(self.answers) == 1 else len(self.answers)
        self.check_logprobs(held * (params.max_tokens or 0))

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> bytes:
        return b""

    @property
    def keep_alive_seconds(self) -> float:
        """The seconds of silence after which `keep_alive` is due, if sooner than usual."""
        return math.inf

    def keep_alive(self) -> bytes:
        """Return bytes that add nothing to a stream, but show its client that it is alive."""
        return b": keep-alive\n\n"

    @abstractmethod
    def write(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def ending(self, error: Exception | None) -> bytes: ...

    def write_all(self, deltas: Sequence[Delta]) -> bytes:
        """Return the next bytes of a stream."""
        written = []
        for delta in deltas:
            self.usage.add(delta)
            written.append(self.write(delta))
        return b"".join(written)

    def collect(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self.usage.add(delta)
            self.answers[delta.choice].add(delta)
        self.check_logprobs(self.usage.completion_tokens)
        if self.usage.completion_tokens > limits.REPLY_TOKENS:
            raise RequestError(
                f"The reply has passed {limits.REPLY_TOKENS} tokens; stream it, or lower n.",
                "max_tokens",
            )

    def size(self, deltas: Sequence[Delta] | None = None) -> int:
        """Estimate the bytes that `deltas` will take, or else the whole reply."""
        tokens = self.usage.completion_tokens if deltas is None else len(deltas)
        echoes = deltas is None or any(delta.first for delta in deltas)
        echoed = self._echoed + self._echoed_logprobs if echoes else 0
        return (tokens * max(self._logprobs_per_token, 1) + echoed) * _TOKEN_BYTES

    def check_logprobs(self, tokens: int) -> None:
        if self._echoed_logprobs + tokens * self._logprobs_per_token > limits.REPLY_LOGPROBS:
            raise RequestError(
                f"The reply could hold over {limits.REPLY_LOGPROBS} logprobs, alternatives "
                "included; ask for fewer prompts, choices, tokens or alternatives at a time.",
                "logprobs",
            )


def _logprob_count(alternatives: int | None) -> int:
    return 0 if alternatives is None else 1 + alternatives
