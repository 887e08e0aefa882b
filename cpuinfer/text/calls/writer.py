"""Writing tool calls as a model would, for chat templates that do not."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from cpuinfer.text.calls.formats import HERMES, CallFormat, Literals, Tags, words


def write_calls(form: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """The text of calls, each given as a `name` and `arguments`."""
    calls = [_call(form, function["name"], function["arguments"]) for function in functions]
    opener = form.openers[0]
    if form == HERMES:
        return "\n".join(f"{opener}\n{call}\n{form.closer}" for call in calls)
    if not form.separator:
        return "".join(opener + call + form.closer for call in calls)
    if form.listed:
        return f"{opener}[{f'{form.separator} '.join(calls)}]{form.closer}"
    return opener + form.separator.join(calls) + form.closer


def _call(form: CallFormat, name: str, arguments: Any) -> str:
    style = form.arguments
    if not isinstance(arguments, Mapping):  # The call was cut short.
        arguments = {}
    if not form.head:
        return _json({"name": name, "arguments": arguments})
    if style is None:
        body = _json(arguments)
    elif isinstance(style, Tags):
        body = style.padding + "".join(_tagged(style, *pair) for pair in arguments.items())
    else:
        pairs = (f"{key}{style.assign}{_literal(style, value)}" for key, value in arguments.items())
        body = style.brackets[0] + ", ".join(pairs) + style.brackets[1]
    return _filled(form.head, name) + body + _filled(form.tail, name)


def _tagged(style: Tags, key: str, value: Any) -> str:
    text = value if isinstance(value, str) else _json(value)
    return style.padding.join([_filled(style.key, key), text, style.end, ""])


def _literal(style: Literals, value: Any) -> str:
    if isinstance(value, str) and style.quote:
        return style.quote + value + style.quote
    if isinstance(value, bool) or value is None:
        return style.constants[(True, False, None).index(value)]
    if isinstance(value, list):
        return f"[{', '.join(_literal(style, item) for item in value)}]"
    if isinstance(value, Mapping):
        keys = value if style.quote else map(_json, value)
        items = (_literal(style, item) for item in value.values())
        return "{" + ", ".join(map("{}:{}".format, keys, items)) + "}"
    return _json(value)


def _filled(pattern: str, name: str) -> str:
    """A pattern's text, with `name` in its hole, and no word for a call's id."""
    kept = (word for word in words(pattern) if word.hole != "ID")
    return "".join(word.before + (name if word.hole else "") + word.after for word in kept)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
