"""OpenAI chat messages, in the shape that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cpuinfer.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool")


def normalise(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Fresh messages without null fields, whose `content` is a string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("`messages` must be a list of at least one message.", "messages")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _message(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise _refusal(where, "must be an object with `role` and `content`")
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if role not in ROLES:
        raise _refusal(f"{where}.role", f"must be one of {', '.join(ROLES)}")
    if role == "developer":
        message["role"] = "system"
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _refusal(f"{where}.tool_calls", "must be a list")
        message["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    content = message.get("content", "" if role == "assistant" else None)
    if isinstance(content, list | tuple):
        content = "\n".join(_text(part, f"{where}.content[{i}]") for i, part in enumerate(content))
    if not isinstance(content, str):
        raise _refusal(f"{where}.content", "must be a string or a list of text parts")
    return message | {"content": content}


def _text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and part.get("type") == "text":
        text = part.get("text")
        if isinstance(text, str):
            return text
    raise _refusal(where, 'must be {"type": "text", "text": ...}: only text is supported')


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _refusal(where, "must have a `function` with a `name`")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Templates write arguments with `tojson`. A call that was cut short stays as it was.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _refusal(where: str, rule: str) -> RequestError:
    return RequestError(f"`{where}` {rule}.", "messages")
