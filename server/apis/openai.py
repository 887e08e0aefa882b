"""OpenAI's errors, and the envelope of its two kinds of completion."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import ClassVar

from pydantic import Field

from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.generation.deltas import Delta, Finish, ranked
from cpuinfer.generation.generation import Generation, PreparedPrompt
from cpuinfer.model.run.batch import Token
from cpuinfer.sampling_params import Alternatives
from cpuinfer.server.apis.body import Body, option
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.errors import ErrorStyle
from cpuinfer.server.apis.sampling import SamplingBody
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.wire import Json, event, to_json
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0
_PROGRESS_SECONDS = 0.4
_ERROR_TYPES = {
    ErrorKind.INVALID: "BadRequestError",
    ErrorKind.UNAUTHENTICATED: "AuthenticationError",
    ErrorKind.FORBIDDEN: "PermissionDeniedError",
    ErrorKind.NOT_FOUND: "NotFoundError",
    ErrorKind.WRONG_METHOD: "MethodNotAllowedError",
    ErrorKind.TOO_LARGE: "ContentTooLargeError",
    ErrorKind.OVERLOADED: "RateLimitError",
    ErrorKind.INTERNAL: "InternalServerError",
    ErrorKind.UNAVAILABLE: "ServiceUnavailableError",
}


class Error(Body):
    message: str
    type: str
    param: str | None = Field(description="The field at fault.")
    code: int = Field(description="The HTTP status.")


class ErrorBody(Body):
    error: Error


def _write_error(error: RequestError) -> Json:
    name, status = _ERROR_TYPES[error.kind], int(error.kind)
    return {"error": {"message": str(error), "type": name, "param": error.param, "code": status}}


OPENAI = ErrorStyle(_write_error, ErrorBody)


def floored(logprob: float | None) -> float | None:
    return _LOWEST_LOGPROB if logprob is not None and logprob < _LOWEST_LOGPROB else logprob


class ChoicesBody(SamplingBody):
    """The fields that a completion and a chat have, beyond those of every route."""

    prompt_logprobs: Alternatives | None = option("Score the prompt, with so many alternatives.")
    return_tokens_as_token_ids: bool | None = option("In logprobs, write a token as token_id:N.")
    return_progress: bool | None = option("Stream chunks that tell how much of the prompt is read.")


def token_label(tokenizer: Tokenizer, token: int, as_id: bool) -> str:
    return f"token_id:{token}" if as_id else tokenizer.token_text(token)


def logprob_entry(tokenizer: Tokenizer, token: Token, as_ids: bool = False) -> Json:
    """Write a token's logprob, with its alternatives."""

    def entry(token_id: int, logprob: float | None) -> Json:
        text, data = token_label(tokenizer, token_id, as_ids), tokenizer.token_bytes(token_id)
        return {"token": text, "logprob": floored(logprob), "bytes": [*data]}

    return {**entry(token.id, token.logprob), "top_logprobs": [entry(*top) for top in token.top]}


def finish_fields(finish: Finish | None) -> Json:
    return {"finish_reason": finish and finish.reason, "stop_reason": finish and finish.stop}


class ChoicesWriter(Writer):
    """Writes a completion's envelope, whole or streamed. Subclasses write the choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, context: Context, body: ChoicesBody, generation: Generation) -> None:
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        super().__init__(body, generation)
        self._engine = context.model.engine
        self._return_progress = bool(body.return_progress)
        self._started = time.monotonic()
        self._prompt_alternatives = body.prompt_logprobs
        self.tokens_as_ids = bool(body.return_tokens_as_token_ids)
        options = body.stream_options
        self.tokenizer = context.model.tokenizer
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = self._final_usage and bool(options and options.continuous_usage_stats)
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": context.model_name,
            "system_fingerprint": context.model.fingerprint,
            "seed": generation.seed,
        }
        # Every chunk starts with these bytes, so they are encoded once.
        self._chunk_start = b"data: " + to_json(self._envelope)[:-1] + b","

    @abstractmethod
    def whole_fields(self) -> Json:
        """Return what a whole reply has beside the envelope and the usage."""

    @abstractmethod
    def chunks(self, delta: Delta) -> Iterator[Json]:
        """Yield the same for each chunk that `delta` makes."""

    def prompt_logprobs(self, prompt: PreparedPrompt) -> Json:
        """Return the field, if it was asked for: for each token, itself and the best, by id."""
        if (count := self._prompt_alternatives) is None:
            return {}

        def entries(token: Token) -> Json:
            return {
                str(number): {
                    "logprob": floored(logprob),
                    "rank": rank,
                    "decoded_token": self.tokenizer.token_text(number),
                }
                for number, logprob, rank in ranked(token._replace(top=token.top[:count]))
            }

        return {"prompt_logprobs": chain([None], map(entries, prompt.scores or ()))}

    def whole(self) -> Json:
        return {**self._envelope, **self.whole_fields(), "usage": self._usage()}

    def write(self, delta: Delta) -> bytes:
        self._return_progress = False
        usage = {"usage": self._usage()} if self._running_usage else {}
        chunks = (to_json(fields | usage)[1:] for fields in self.chunks(delta))
        return b"".join([self._chunk_start + chunk + b"\n\n" for chunk in chunks])

    @property
    def keep_alive_seconds(self) -> float:
        return _PROGRESS_SECONDS if self._return_progress else super().keep_alive_seconds

    def keep_alive(self) -> bytes:
        """Tell how much of the prompts is read, as llama.cpp does, if that was asked for."""
        if not self._return_progress:
            return super().keep_alive()
        counts = map(self._engine.prompt_progress, self.generation.requests)
        processed, cached = map(sum, zip(*counts, strict=True))
        progress = {
            "total": self.usage.prompt_tokens,
            "cache": cached,
            "processed": processed,
            "time_ms": round(1000 * (time.monotonic() - self._started)),
        }
        return event({**self._envelope, "choices": [], "prompt_progress": progress})

    def ending(self, error: Exception | None) -> bytes:
        last = b""
        if error is not None:
            last = event(OPENAI.error_body(error))
        elif self._final_usage:
            last = event({**self._envelope, "choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        usage = self.usage
        written = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.generation.cached_tokens},
        }
        details = {"reasoning_tokens": usage.reasoning_tokens} if usage.reasoning_tokens else {}
        prompts = self.generation.prompts
        if prompts[0].request.prediction:
            details["accepted_prediction_tokens"] = sum(
                p.accepted_prediction_tokens for p in prompts
            )
            details["rejected_prediction_tokens"] = sum(
                p.rejected_prediction_tokens for p in prompts
            )
        return written | {"completion_tokens_details": details} if details else written
