"""What the replies of all generation routes share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from cpuinfer.generation.reader import Piece
from cpuinfer.model.batch import Token
from cpuinfer.server.errors import error_body
from cpuinfer.server.job import Choice, Job, News
from cpuinfer.server.protocol import GenerationBody
from cpuinfer.server.wire import event, to_json

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0
TOKEN_BYTES = 40  # Roughly what one token or alternative takes in a reply.


def floored(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LOWEST_LOGPROB)


def joined(job: Job, news: Sequence[News]) -> list[Piece]:
    """Each choice's pieces as one."""
    pieces: list[list[Piece]] = [[] for _ in job.choices]
    for choice, piece, _ in news:
        pieces[choice.index].append(piece)
    return [
        Piece(
            "".join(piece.text for piece in own),
            tuple(token for piece in own for token in piece.tokens),
            tuple(offset for piece in own for offset in piece.offsets),
            own[-1].finish_reason,
            own[-1].stop_reason,
        )
        for own in pieces
    ]


def token_ids(tokens: Sequence[Token]) -> list[int]:
    return [token.id for token in tokens]


class Reply(ABC):
    """Writes a job's news as bytes. One thread at a time calls it, not always the event loop's."""

    stream_type: ClassVar[bytes]

    def __init__(self, job: Job) -> None:
        self.job = job

    def size(self, news: Sequence[News]) -> int:
        """Roughly the bytes that `news` will take."""
        alternatives = self.job.prompts[0].request.params.logprobs or 0
        tokens = len(news)
        for choice, _, first in news:
            tokens += len(choice.prompt.echo_offsets) if first else 0
        return tokens * (1 + alternatives) * TOKEN_BYTES

    @abstractmethod
    def whole(self, news: Sequence[News]) -> bytes:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def part(self, news: Sequence[News]) -> bytes:
        """The next bytes of a stream."""

    @abstractmethod
    def ending(self, error: Exception | None) -> bytes:
        """The last bytes of a stream."""


class OpenAIReply(Reply):
    """OpenAI's envelope, streamed as server-sent events. Subclasses write the choices."""

    stream_type = b"text/event-stream; charset=utf-8"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, body: GenerationBody, model: str, fingerprint: str) -> None:
        super().__init__(job)
        options = body.stream_options
        self.with_ids = bool(body.return_token_ids)
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = self._final_usage and bool(options and options.continuous_usage_stats)
        self._prompt_tokens = sum(len(prompt.request.prompt) for prompt in job.prompts)
        self._completion_tokens = self._cached_tokens = 0
        self.envelope: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if job.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
            "seed": job.prompts[0].request.seed,
        }
        # Every chunk starts with these bytes, so they are encoded once.
        self._chunk_start = b"data: " + to_json(self.envelope)[:-1] + b","

    @abstractmethod
    def whole_choice(self, choice: Choice, piece: Piece) -> Json: ...

    @abstractmethod
    def chunks(self, news: News) -> Iterator[Json]:
        """The fields beside the envelope, for each chunk that `news` makes."""

    def whole_fields(self) -> Json:
        return {}

    def whole(self, news: Sequence[News]) -> bytes:
        for item in news:
            self._count(item)
        choices = list(map(self.whole_choice, self.job.choices, joined(self.job, news)))
        fields = {"choices": choices, "usage": self._usage(), **self.whole_fields()}
        return to_json(self.envelope | fields)

    def part(self, news: Sequence[News]) -> bytes:
        events: list[bytes] = []
        for item in news:
            self._count(item)
            for fields in self.chunks(item):
                if self._running_usage:
                    fields["usage"] = self._usage()
                events += (self._chunk_start, to_json(fields)[1:], b"\n\n")
        return b"".join(events)

    def ending(self, error: Exception | None) -> bytes:
        last = b""
        if error is not None:
            last = event(error_body(error))
        elif self._final_usage:
            last = event({**self.envelope, "choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    def _count(self, news: News) -> None:
        self._completion_tokens += len(news.piece.tokens)
        if news.first and news.choice.sample == 0:
            self._cached_tokens += news.choice.prompt.cached_tokens

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
