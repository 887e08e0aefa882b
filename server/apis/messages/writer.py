"""The writer of Anthropic's messages, events and errors."""

import secrets
from typing import Literal

from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation
from cpuinfer.server.apis.body import Body
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.errors import ErrorStyle
from cpuinfer.server.apis.messages.body import MessagesBody
from cpuinfer.server.apis.parts import Events, PartsWriter, parse_arguments
from cpuinfer.server.wire import Json
from cpuinfer.text.output.events import Call, Event, Reasoning, Text

_ERROR_TYPES = {
    ErrorKind.INVALID: "invalid_request_error",
    ErrorKind.UNAUTHENTICATED: "authentication_error",
    ErrorKind.FORBIDDEN: "permission_error",
    ErrorKind.NOT_FOUND: "not_found_error",
    ErrorKind.WRONG_METHOD: "invalid_request_error",
    ErrorKind.TOO_LARGE: "request_too_large",
    ErrorKind.OVERLOADED: "rate_limit_error",
    ErrorKind.INTERNAL: "api_error",
    ErrorKind.UNAVAILABLE: "overloaded_error",
}
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    Call: ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Some clients send reasoning back only if it has one.


class AnthropicError(Body):
    type: str
    message: str


class AnthropicErrorBody(Body):
    type: Literal["error"]
    error: AnthropicError


def _write_error(error: RequestError) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES[error.kind], "message": str(error)}}


ANTHROPIC = ErrorStyle(_write_error, AnthropicErrorBody, key_header="x-api-key")


class MessageWriter(PartsWriter):
    def __init__(self, context: Context, body: MessagesBody, generation: Generation) -> None:
        super().__init__(context, body, generation)
        self._max_model_len = context.model.engine.max_model_len

    def whole(self) -> Json:
        stop = self._stop()
        cut = stop["stop_reason"] != "tool_use"
        return self._message() | {"content": (_block(part, cut) for part in self.parts), **stop}

    def events(self, delta: Delta) -> Events:
        if delta.first:  # Only now is it known how much of the prompt was cached.
            yield {"type": "message_start", "message": self._message()}
        yield from super().events(delta)
        if delta.finish:
            stop = {"delta": self._stop(), "usage": self._usage(), **self.extra_fields()}
            yield {"type": "message_delta", **stop}

    def opened(self, index: int, part: Event) -> Events:
        block = _block(part, cut=True) | ({"signature": ""} if isinstance(part, Reasoning) else {})
        yield {"type": "content_block_start", "index": index, "content_block": block}

    def grown(self, index: int, piece: Event) -> Events:
        name, field = _DELTAS[type(piece)]
        yield _delta(index, {"type": name, field: piece.text})

    def closed(self, index: int, part: Event) -> Events:
        if isinstance(part, Reasoning):
            yield _delta(index, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": index}

    def keep_alive(self) -> bytes:
        return self.framed([{"type": "ping"}])

    def ending(self, error: Exception | None) -> bytes:
        last = {"type": "message_stop"} if error is None else ANTHROPIC.error_body(error)
        return self.framed([last])

    def _message(self) -> Json:
        """Return the message without its content."""
        return {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            **self.extra_fields(),
        }

    def _stop(self) -> Json:
        finish, usage = self.answer.finish, self.usage
        assert finish
        if finish.reason == "length":
            full = usage.prompt_tokens + usage.completion_tokens >= self._max_model_len
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif finish.reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(finish.stop, str) else "end_turn"
        sequence = finish.stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        usage, cached = self.usage, self.generation.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _delta(index: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _block(part: Event, cut: bool) -> Json:
    if isinstance(part, Call):
        arguments = _input(part.text, cut)
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
    if isinstance(part, Reasoning):
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    return {"type": "text", "text": part.text}


def _input(arguments: str, cut: bool) -> Json:
    """Return a call's `input`, as far as it goes if the answer was `cut` short.

    Malformed arguments are kept as text, so that the client does not run the tool on its defaults.
    """
    parsed = parse_arguments(arguments, cut)
    return {"INVALID_JSON": arguments} if parsed is None else parsed
