"""The reader that turns arguments between tags into JSON text as they arrive."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cpuinfer.text.calls.formats import PYTHON, CallFormat, Tags
from cpuinfer.text.calls.literals import LiteralReader, repair, to_json
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink, discard
from cpuinfer.text.grammars.keywords import json_type, property_types


class TagReader:
    """Reads one call's arguments. End tags may be missing, unless a grammar `constrained` them."""

    def __init__(
        self,
        source: Scanner,
        call_format: CallFormat,
        schema: Mapping[str, Any],
        sink: Sink,
        constrained: bool,
    ) -> None:
        assert isinstance(call_format.arguments, Tags)
        self._source = source
        self._tags = call_format.arguments
        self._call_start = call_format.unopened or call_format.openers[0]
        self._call_end = call_format.tail or call_format.closer
        self._closer = call_format.closer
        self._schema = schema
        self._sink = sink
        self._constrained = constrained
        self._seen: set[str] = set()

    def arguments(self) -> ScanStep[bool]:
        """Read all the arguments; false if they are cut off."""
        source, tags = self._source, self._tags
        self._sink("{")
        while (key := (yield from source.pattern(tags.key))) is not None:
            self._sink(f"{', ' if self._seen else ''}{to_json(key)}: ")
            self._seen.add(key)
            yield from source.skip(tags.padding)
            yield from self._value(property_types(self._schema, key))
        if not source.cut_off:
            self._sink("}")
        return not source.cut_off

    def _value(self, types: set[str]) -> ScanStep[None]:
        source = self._source
        start = source.mark()
        is_null = "null" in types and (yield from source.skip_any(("null", "None")))
        if is_null and (yield from self._value_ends()):
            self._sink("null")
            return
        source.rewind(start)
        if types - {"null"} == {"string"}:
            self._sink('"')
            while not (yield from self._value_ends()):
                self._sink(to_json(source.take())[1:-1])
            self._sink("" if source.cut_off else '"')
            return
        # The strings in an array or an object may hold the end tag.
        is_nested = "string" not in types and (yield from source.peek()) in ("{", "[")
        if is_nested and not (yield from LiteralReader(source, PYTHON, discard).value()):
            source.rewind(start)
        chars = [source.since(start)]
        while not (yield from self._value_ends()):
            chars.append(source.take())
        self._sink("" if source.cut_off else _typed("".join(chars), types))

    def _value_ends(self) -> ScanStep[bool]:
        """Return whether the value ends here. Its end tag is taken, if it has one."""
        source = self._source
        start = source.mark()
        yield from source.skip(self._tags.padding)
        char = yield from source.peek()
        if not char or (yield from source.skip(self._tags.end)):
            return True
        may_lack_end = char == "<" and not self._constrained
        if may_lack_end and (yield from source.ahead(self._argument_follows())):
            return True
        if may_lack_end and (yield from source.ahead(self._call_ends())):
            return True
        source.rewind(start)
        return False

    def _argument_follows(self) -> ScanStep[bool]:
        """Take a key, and return whether the tool has such an argument, which is yet to come."""
        key = yield from self._source.pattern(self._tags.key)
        listed = self._schema.get("properties")
        is_known = not isinstance(listed, Mapping) or not listed or key in listed
        return key is not None and key not in self._seen and is_known

    def _call_ends(self) -> ScanStep[bool]:
        """Take a call's end, and return whether what follows shows it to be the real one."""
        source = self._source
        if not (yield from source.skip_any((self._call_end, self._closer))):
            return False
        yield from source.symbol(self._closer)
        while (yield from source.peek()) and not (yield from source.sees(self._call_start)):
            if (yield from source.skip_any((self._tags.end, self._call_end, self._closer))):
                return False
            source.take()
        return True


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
    kind = {"{": "object", "[": "array"}.get(text.lstrip()[:1], "")
    return repair(text, PYTHON) if kind in types and "string" not in types else to_json(text)
