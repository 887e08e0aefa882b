"""Checks OpenAI chat messages, and puts them into one plain form."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictStr, model_validator

from cpuinfer.errors import RequestError
from cpuinfer.sampling_params import expects
from cpuinfer.text.chat.validation import FAIL_FAST, RequestFields

MAX_MESSAGES = 10_000
_NotContinued = Annotated[Literal[False] | None, expects("false; use `continue_final_message`")]


class TextPart(RequestFields):
    type: Literal["text"]
    text: StrictStr


class RefusalPart(RequestFields):
    type: Literal["refusal"]
    text: StrictStr = Field(alias="refusal")


class CalledFunction(RequestFields):
    name: StrictStr
    arguments: Annotated[StrictStr | dict[str, Any] | None, expects("JSON text or an object")] = (
        None
    )


class MessageCall(RequestFields):
    id: StrictStr | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(RequestFields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        StrictStr | Annotated[list[TextPart | RefusalPart | StrictStr], FAIL_FAST] | None,
        expects('a string or a list of {"type": "text", "text": ...} parts; only text is served'),
    ] = None
    refusal: StrictStr | None = None
    reasoning: StrictStr | None = None
    reasoning_content: StrictStr | None = None
    name: StrictStr | None = None
    tool_call_id: StrictStr | None = None
    tool_calls: Annotated[list[MessageCall], FAIL_FAST] | None = None
    thinking: StrictStr | None = None
    images: Annotated[tuple[()] | None, expects("empty; only text is served")] = None
    prefix: _NotContinued = None
    partial: _NotContinued = None
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("must have `content`")
        return self


class _Conversation(RequestFields):
    messages: Annotated[list[Message], FAIL_FAST]


def normalise(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return copies without null fields, whose `content` is a string or a list of strings.

    Templates print keys in the sender's order, unknown ones too, so those are kept.
    """
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise RequestError(
            f"`messages` must be a list of at least one message and at most {MAX_MESSAGES}.",
            "messages",
        )
    checked = _Conversation.checked(messages=messages).messages
    return list(map(_normalised, messages, checked))


def _normalised(sent: Mapping[str, Any], checked: Message) -> dict[str, Any]:
    message = {key: value for key, value in dict(sent).items() if value is not None}
    if checked.role == "developer":
        message["role"] = "system"
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            {**call, "function": _with_parsed_arguments(call["function"])} for call in calls
        ]
    if reasoning := checked.reasoning_content or checked.reasoning or checked.thinking:
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    content = checked.content or checked.refusal or ""
    if isinstance(content, str):
        return message | {"content": content}
    return message | {"content": [part if isinstance(part, str) else part.text for part in content]}


def _with_parsed_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments, which templates write with `tojson`. Invalid JSON stays text."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments)
            json.dumps(parsed, ensure_ascii=False).encode()  # Fails for half a surrogate pair.
            arguments = parsed
    return {**function, "arguments": arguments}
