"""Reads a saved reply's body, whichever API wrote it."""

import json
from collections.abc import Iterator
from typing import Any

from cpuinfer.server.wire import Json

_TEXT_FIELDS = ("reasoning", "thinking", "content", "text", "arguments")
_PROMPT_COUNTS = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")


def first_answer(body: Json) -> str:
    """The first choice's reasoning, text and call arguments, run together."""
    if "choices" in body:
        return "".join(_texts(body["choices"][0]))
    if "output" in body or "content" in body:  # Responses or Messages
        return "".join(_texts(body.get("output") or body.get("content")))
    return body["text"][0]


def all_answers(body: Json) -> str:
    """Every choice's reasoning, text and call arguments, run together."""
    if isinstance(body.get("text"), list):  # /generate
        return "".join(map(str, body["text"]))
    return "".join(_texts(body.get("choices") or body.get("output") or body.get("content")))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name in _TEXT_FIELDS and isinstance(item, str):
                yield item
            elif name == "input":
                yield json.dumps(item, ensure_ascii=False)
            else:
                yield from _texts(item)


def prompt_tokens(body: Json) -> int | None:
    """The length of the prompts, or None for /generate, which reports no usage."""
    usage = body.get("usage")
    return usage and sum(usage.get(name, 0) for name in _PROMPT_COUNTS)


def completion_tokens(body: Json) -> int | None:
    usage = body.get("usage")
    return usage and usage.get("completion_tokens", usage.get("output_tokens"))


def ended_by_length(body: Json) -> list[bool]:
    """For each choice, whether it ended at a limit on tokens."""
    if "choices" in body:
        return [choice["finish_reason"] == "length" for choice in body["choices"]]
    full = body.get("stop_reason") in ("max_tokens", "model_context_window_exceeded")
    return [full or body.get("status") == "incomplete"]
