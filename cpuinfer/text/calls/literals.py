"""The reader that turns JSON, and arguments that are written like it, into valid JSON text.

It repairs what it reads: a finished text always gives valid JSON, and valid JSON is unchanged.
Only a text that is cut off is left open.
"""

import json
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cpuinfer.text.calls.formats import JSON, PYTHON, Literals
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink, discard
from cpuinfer.text.grammars.keywords import property_types

_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = ('"', "'")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("bfnrt\"'\\/", "\b\f\n\r\t\"'\\/", strict=True))
_DIGITS = {"x": 2, "u": 4, "U": 8}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LEADING_ZEROS = re.compile(r"^(-?)0+(?=[0-9]+$)")
_JSON_GAP = re.compile(r"[ \t\r\n]*(,[ \t\r\n]*)?")


class _Container(NamedTuple):
    end: str
    keyed: bool

    @property
    def json_end(self) -> str:
        return "}" if self.keyed else "]"


class LiteralReader:
    """Reads one value in a `style`. Outside a string, a tag or one of `markers` ends it early."""

    def __init__(
        self, source: Scanner, style: Literals, sink: Sink, markers: Sequence[str] = ()
    ) -> None:
        self._source = source
        self._style = style
        self._sink = sink
        self._markers = markers

    def value(self) -> ScanStep[bool]:
        """Read any value; true if it was whole."""
        char = yield from self._source.peek()
        if char in _BRACKETS:
            return (yield from self._containers((yield from self._open()), None))
        if char in _QUOTES:
            return (yield from self._quoted())
        word = yield from self._word()
        self._sink(_scalar(word))
        return bool(word)

    def arguments(self, schema: Mapping[str, Any]) -> ScanStep[bool]:
        """Read a call's arguments, whose opening bracket comes next; true if they were whole."""
        end = _BRACKETS[self._source.take()]
        self._sink("{")
        return (yield from self._containers(_Container(end, keyed=True), schema))

    def _containers(
        self, outermost: _Container, schema: Mapping[str, Any] | None
    ) -> ScanStep[bool]:
        """Read to the end of a container that is open. It has a `schema` if it holds arguments."""
        source = self._source
        listed = (schema or {}).get("properties")
        positional = iter(listed if isinstance(listed, Mapping) else ())
        stack = [outermost]
        is_empty = whole = True
        while stack:
            gap = yield from source.take_while(lambda char: char.isspace() or char == ",")
            char = yield from source.peek()
            container = stack[-1]
            if char in _BRACKETS.values() or (yield from self._at_marker()):
                if source.cut_off:
                    return False
                whole = char == container.end
                if whole:
                    source.take()
                    self._sink(self._gap(gap, comma=False))
                self._sink(stack.pop().json_end)
                is_empty = False
                continue
            self._sink(self._gap(gap, comma=not is_empty))
            is_empty = False
            is_argument = schema is not None and len(stack) == 1
            is_keyword = is_argument and self._style == PYTHON
            key = ""
            if is_keyword and not (yield from source.ahead(self._key_follows("=:"))):
                if source.cut_off:
                    return False
                is_keyword = False
                key = next(positional, "")
                self._sink(f"{to_json(key)}: ")
            elif container.keyed:
                key = yield from self._key()
            if (yield from source.peek()) in _BRACKETS and not (yield from self._at_marker()):
                stack.append((yield from self._open()))
                is_empty = True
            elif not (yield from self._string(is_keyword)):
                word = yield from self._word()
                if source.cut_off:
                    return False
                is_typed = is_argument and self._style != JSON
                self._sink(_scalar(word, property_types(schema or {}, key) if is_typed else None))
        return whole

    def _open(self) -> ScanStep[_Container]:
        source = self._source
        opening = source.take()
        keyed = opening == "{"
        if keyed and self._style == PYTHON:  # It may be a set.
            is_empty = yield from source.ahead(source.symbol("}"))
            keyed = is_empty or (yield from source.ahead(self._key_follows(":")))
        self._sink("{" if keyed else "[")
        return _Container(_BRACKETS[opening], keyed)

    def _gap(self, text: str, comma: bool) -> str:
        """Return the whitespace and comma to write for `text`, which stood between two tokens."""
        if self._style == JSON and _JSON_GAP.fullmatch(text) and ("," in text) == comma:
            return text
        return ", " if comma else ""

    def _at_marker(self) -> ScanStep[bool]:
        source = self._source
        if (yield from source.peek()) in ("", "<", "`"):
            return not (yield from source.sees(self._style.quote))
        return (yield from source.ahead(source.skip_any(self._markers)))

    def _key(self) -> ScanStep[str]:
        """Read a key and the sign after it. Return the key, unless it is quoted."""
        source = self._source
        key = ""
        if (yield from source.skip(self._style.quote)):
            yield from self._unescaped()
        elif (yield from source.peek()) in _QUOTES:
            yield from self._quoted(is_key=True)
        else:
            key = (yield from source.take_while(lambda char: char not in "=:,<}])")).strip()
            self._sink(to_json(key))
        before = yield from source.spaces()
        yield from source.skip_any((":", "="))
        after = yield from source.spaces()
        if not source.cut_off:
            spaced = f"{self._gap(before, comma=False)}:{self._gap(after, comma=False)}"
            self._sink(spaced if self._style == JSON else ": ")
        return key

    def _key_follows(self, signs: str) -> ScanStep[bool]:
        """Take a key and one of `signs`, and return whether they came next."""
        source = self._source
        yield from source.spaces()
        if (yield from source.peek()) in _QUOTES:
            yield from LiteralReader(source, self._style, discard)._quoted(is_key=True)
        elif not (yield from source.take_while(_in_identifier)):
            return False
        yield from source.spaces()
        return (yield from source.skip_any(signs)) and not (yield from source.sees("="))

    def _word(self) -> ScanStep[str]:
        """Read an unquoted value."""
        source = self._source
        start = source.mark()
        ends = ',}])\n"' if self._style == JSON else ",}])\n"
        while not (yield from self._at_marker()) and (yield from source.peek()) not in ends:
            source.take()
        word = source.since(start).rstrip()
        source.rewind(start + len(word))
        return word

    def _string(self, is_keyword: bool) -> ScanStep[bool]:
        """Read a string, if one comes next."""
        if (yield from self._source.skip(self._style.quote)):
            yield from self._unescaped()
        elif (yield from self._source.peek()) in _QUOTES:
            yield from self._quoted(is_keyword=is_keyword)
        else:
            return False
        return True

    def _unescaped(self) -> ScanStep[None]:
        """Read the rest of a string that has no escapes."""
        source = self._source
        self._sink('"')
        while not (yield from source.skip(self._style.quote)):
            if (yield from self._text_ends()):
                return
            self._sink(to_json(source.take())[1:-1])
        self._sink('"')

    def _quoted(self, is_key: bool = False, is_keyword: bool = False) -> ScanStep[bool]:
        """Read a string in Python's or JSON's quotes; true if it was closed.

        Models and templates leave quotes unescaped, so one closes a value only if what follows it
        can follow a value. `is_keyword` says that the string is a keyword argument's value.
        """
        source = self._source
        quote = source.take()
        is_triple = self._style == PYTHON and (yield from source.skip(quote * 2))
        if is_triple:
            quote *= 3
        self._sink('"')
        while not (yield from self._text_ends()):
            if (yield from source.skip(quote)):
                follows = self._argument_ends if is_keyword else self._value_ends
                if is_key or is_triple or (yield from source.ahead(follows())):
                    self._sink('"')
                    return True
                self._sink(to_json(quote)[1:-1])
            elif (yield from source.skip("\\")):
                self._sink((yield from self._escape()))
            else:
                self._sink(to_json(source.take())[1:-1])
        return False

    def _text_ends(self) -> ScanStep[bool]:
        """Close a string if at most a marker is left of the text, and return whether it is so."""
        source = self._source
        start = source.mark()
        yield from source.skip_any(self._markers)
        ends = not (yield from source.peek())
        source.rewind(start)
        if ends and not source.cut_off:
            self._sink('"')
        return ends

    def _value_ends(self) -> ScanStep[bool]:
        """Take what follows a quote, and return whether it can follow a value."""
        source = self._source
        space = yield from source.spaces()
        if (yield from source.skip_any(",:}])")) or not (yield from source.peek()):
            return True
        if (yield from source.skip_any(self._markers)):
            return True
        lacks_comma = bool(space) and (yield from source.sees('"'))
        return lacks_comma and (yield from self._key_follows(":"))

    def _argument_ends(self) -> ScanStep[bool]:
        """Take what follows a quote, and return whether it is a next argument or the call's end."""
        source = self._source
        has_comma = yield from source.symbol(",")
        if (yield from source.symbol(")")):
            if (yield from source.symbol(",")):
                yield from source.spaces()
                if (
                    yield from source.take_while(lambda char: _in_identifier(char) or char in ":/")
                ):
                    return (yield from source.symbol("("))
            if (yield from source.symbol("]")) and (yield from source.spaces()):
                return True
        elif has_comma and (yield from self._key_follows("=")):
            return True
        return not (yield from source.peek()) or (yield from source.skip_any(self._markers))

    def _escape(self) -> ScanStep[str]:
        """Read what follows a backslash, and return it as JSON. An unknown escape stays text."""
        source = self._source
        char = yield from source.peek()
        start = source.mark()
        if char in _ESCAPES:
            source.take()
            return "\\/" if char == "/" else to_json(_ESCAPES[char])[1:-1]
        if char in _DIGITS:
            source.take()
            digits = (yield from source.take_while(string.hexdigits.__contains__))[: _DIGITS[char]]
            if len(digits) == _DIGITS[char] and int(digits, 16) < 0x110000:
                source.rewind(start + 1 + len(digits))
                return f"\\u{digits}" if char == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
            source.rewind(start)
        return "" if source.cut_off else "\\\\"


def repair(text: str, style: Literals) -> str:
    """Return as JSON the value with which a whole `text` begins."""
    source = Scanner()
    source.add(text.strip(), final=True, cut=False)
    parts: list[str] = []
    next(LiteralReader(source, style, parts.append).value(), None)
    return "".join(parts)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _scalar(word: str, types: set[str] | None = None) -> str:
    """Return an unquoted word as JSON. It is a string if `types` allow nothing else but null."""
    value = _LEADING_ZEROS.sub(r"\1", _CONSTANTS.get(word, word)) or "null"
    is_string = value != "null" and (types or set()) - {"null"} == {"string"}
    return value if _SCALAR.fullmatch(value) and not is_string else to_json(word)


def _in_identifier(char: str) -> bool:
    return char.isalnum() or char in "_$.-"
