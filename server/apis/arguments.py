"""The limits on the arguments of a conversation's calls, which come as JSON in strings."""

from collections.abc import Iterator
from typing import Any

from cpuinfer.server.wire import Json, check_embedded_json


def check_arguments(messages: Any) -> None:
    """Hold all calls' arguments together to a body's limits, before a template has them parsed.

    The messages have not been validated yet, so whatever has another shape is skipped.
    """
    calls = (call for message in _objects(messages) for call in _objects(message.get("tool_calls")))
    functions = _objects([call.get("function") for call in calls])
    arguments = (function.get("arguments") for function in functions)
    texts = [text for text in arguments if isinstance(text, str)]
    check_embedded_json(texts, "`arguments` of all calls", "messages")


def _objects(items: Any) -> Iterator[Json]:
    if isinstance(items, list):
        yield from (item for item in items if isinstance(item, dict))
