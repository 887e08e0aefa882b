"""A writer of tool calls in a model's format, for chat templates that drop them."""

from collections.abc import Mapping, Sequence
from typing import Any

from cpuinfer.text.calls.formats import HERMES, CallFormat, Literals, Tags, words
from cpuinfer.text.calls.literals import to_json


def write_calls(call_format: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """Return the text of calls, each given as a `name` and `arguments`."""
    calls = [_call(call_format, function["name"], function["arguments"]) for function in functions]
    opener = call_format.openers[0]
    if call_format == HERMES:
        return "\n".join(f"{opener}\n{call}\n{call_format.closer}" for call in calls)
    if not call_format.separator:
        return "".join(opener + call + call_format.closer for call in calls)
    if call_format.listed:
        return f"{opener}[{f'{call_format.separator} '.join(calls)}]{call_format.closer}"
    return opener + call_format.separator.join(calls) + call_format.closer


def _call(call_format: CallFormat, name: str, arguments: Any) -> str:
    style = call_format.arguments
    if not isinstance(arguments, Mapping):  # The call was cut short.
        arguments = {}
    if not call_format.head:
        return to_json({"name": name, "arguments": arguments})
    if style is None:
        body = to_json(arguments)
    elif isinstance(style, Tags):
        body = style.padding + "".join(_tagged(style, *pair) for pair in arguments.items())
    else:
        pairs = (f"{key}{style.assign}{_literal(style, value)}" for key, value in arguments.items())
        body = style.brackets[0] + ", ".join(pairs) + style.brackets[1]
    return _filled(call_format.head, name) + body + _filled(call_format.tail, name)


def _tagged(style: Tags, key: str, value: Any) -> str:
    text = value if isinstance(value, str) else to_json(value)
    return style.padding.join([_filled(style.key, key), text, style.end, ""])


def _literal(style: Literals, value: Any) -> str:
    if isinstance(value, str) and style.quote:
        return style.quote + value + style.quote
    if isinstance(value, bool) or value is None:
        return style.constants[(True, False, None).index(value)]
    if isinstance(value, list):
        return f"[{', '.join(_literal(style, item) for item in value)}]"
    if isinstance(value, Mapping):
        keys = value if style.quote else map(to_json, value)
        items = (_literal(style, item) for item in value.values())
        return "{" + ", ".join(map("{}:{}".format, keys, items)) + "}"
    return to_json(value)


def _filled(pattern: str, name: str) -> str:
    """Return a pattern's text, with `name` in its hole, and no rare word or id."""
    kept = (word for word in words(pattern) if word.hole != "ID" and not word.rare)
    return "".join(word.before + (name if word.hole else "") + word.after for word in kept)
