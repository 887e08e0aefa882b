"""Readers that turn a call's arguments into JSON text as they arrive.

Each returns false if its text is cut off.
"""

import ast
import json
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cpuinfer.text.calls.formats import Literals, Tags
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink
from cpuinfer.text.grammars.keywords import json_type, property_types

_DEPTH = 64
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("bfnrt\"'\\/", "\b\f\n\r\t\"'\\/", strict=True))
_DIGITS = {"x": 2, "u": 4, "U": 8}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def read_tags(source: Scanner, tags: Tags, schema: Mapping[str, Any], sink: Sink) -> ScanStep[bool]:
    ends = (tags.padding + tags.end, tags.end)
    comma = ""
    sink("{")
    while (key := (yield from source.pattern(tags.key))) is not None:
        sink(f"{comma}{_json(key)}: ")
        comma = ", "
        yield from source.skip(tags.padding)
        types = property_types(schema, key)
        nulls = [word + end for word in ("null", "None") for end in ends if "null" in types]
        if (yield from source.skip_any(nulls)):
            sink("null")
        elif types - {"null"} == {"string"}:
            if not (yield from _bare_string(source, ends, sink)):
                return False
        else:
            chars: list[str] = []
            if "string" not in types and (yield from source.peek()) in ("{", "["):
                yield from source.json_value(chars.append)  # Its strings may hold the end tag.
            while not (yield from source.skip_any(ends)):
                if not (yield from source.peek()):
                    return False
                chars.append(source.take())
            sink(_typed("".join(chars), types))
    if not source.cut_off:
        sink("}")
    return not source.cut_off


def read_literals(source: Scanner, style: Literals, sink: Sink) -> ScanStep[bool]:
    source.take()
    return _items(source, style, sink, style.brackets[1], keyed=True, depth=1)


def _typed(text: str, types: set[str]) -> str:
    """Return as JSON what `text` spells in JSON or Python, unless the schema prefers a string."""
    for read in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text.strip())
            kind = json_type(value)
            fits = kind in types or (kind == "integer" and "number" in types)
            if "string" in types and (kind == "string" or not fits):
                break
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return _json(text)


def _items(
    source: Scanner, style: Literals, sink: Sink, end: str, keyed: bool, depth: int
) -> ScanStep[bool]:
    sink("{" if keyed else "[")
    comma = ""
    while not (yield from source.symbol(end)):
        if not (yield from source.peek()):
            return False
        sink(comma)
        comma = ", "
        if keyed:
            if not (yield from _string(source, style, sink)):
                key = yield from source.take_while(
                    lambda char: char not in f"{style.assign}:,<{end}"
                )
                sink(_json(key.strip()))
            if not ((yield from source.symbol(style.assign)) or (yield from source.skip(":"))):
                return False
            sink(": ")
        if depth > _DEPTH or not (yield from _literal(source, style, sink, depth)):
            return False
        yield from source.symbol(",")
    sink("}" if keyed else "]")
    return True


def _literal(source: Scanner, style: Literals, sink: Sink, depth: int) -> ScanStep[bool]:
    for opening, end in "{}", "[]", "()":
        if (yield from source.symbol(opening)):
            return (yield from _items(source, style, sink, end, opening == "{", depth + 1))
    if (yield from _string(source, style, sink)):
        return True
    word = (yield from source.take_while(lambda char: char not in ",}])<")).strip()
    word = _CONSTANTS.get(word, word)
    if word:
        sink(word if _SCALAR.fullmatch(word) else _json(word))
    return bool(word)


def _string(source: Scanner, style: Literals, sink: Sink) -> ScanStep[bool]:
    """Read a string, if one comes next. One that is cut off counts too: nothing follows it."""
    if (yield from source.skip(style.quote)):
        yield from _bare_string(source, (style.quote,), sink)
        return True
    quote = yield from source.peek()
    if quote not in ('"', "'"):
        return False
    source.take()
    sink('"')
    while (yield from source.peek()):
        char = source.take()
        if char == quote:
            sink('"')
            break
        sink((yield from _escape(source)) if char == "\\" else _json(char)[1:-1])
    return True


def _escape(source: Scanner) -> ScanStep[str]:
    """Read what follows a backslash, and return it as JSON. As in Python, an unknown one stays."""
    char, start = (yield from source.peek()), source.mark()
    if char in _ESCAPES:
        return _json(_ESCAPES[source.take()])[1:-1]
    if char in _DIGITS:
        source.take()
        digits = (yield from source.take_while(string.hexdigits.__contains__))[: _DIGITS[char]]
        if len(digits) == _DIGITS[char] and int(digits, 16) < 0x110000:
            source.rewind(start + 1 + len(digits))
            return json.dumps(chr(int(digits, 16)))[1:-1]
        source.rewind(start)
    return "\\\\"


def _bare_string(source: Scanner, ends: tuple[str, ...], sink: Sink) -> ScanStep[bool]:
    sink('"')
    while not (yield from source.skip_any(ends)):
        if not (yield from source.peek()):
            return False
        sink(_json(source.take())[1:-1])
    sink('"')
    return True


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
