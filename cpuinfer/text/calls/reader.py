"""The reader of the tool calls that follow an opener."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from cpuinfer.text.calls.formats import HARMONY, JSON, CallFormat, Tags, words
from cpuinfer.text.calls.harmony import NAMESPACE, read_header
from cpuinfer.text.calls.literals import LiteralReader, repair
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink
from cpuinfer.text.calls.tags import TagReader
from cpuinfer.text.chat.tools import ToolFunction

ARGUMENT_KEYS = ("arguments", "parameters")


class CallReader:
    """Reads calls in one format, including damaged ones whose meaning is still clear.

    A call begins once it names one of `functions`; `begin` then gives its arguments a sink.
    `constrained` says that a grammar shaped the text, so that no end tag is missing.
    """

    def __init__(
        self,
        source: Scanner,
        call_format: CallFormat,
        functions: Mapping[str, ToolFunction],
        begin: Callable[[str], Sink],
        constrained: bool,
    ) -> None:
        self._source = source
        self._format = call_format
        self._functions = functions
        self._begin = begin
        self._constrained = constrained
        self._begun = False
        tail = (word.before for word in words(call_format.tail))
        self._markers = (*call_format.openers, *tail, call_format.closer)

    def calls(self, is_first: bool) -> ScanStep[bool | None]:
        """Read the calls that begin here. `is_first` says that this is the start of the answer.

        The result is None if no opener is here, and otherwise whether a call came last. Text that
        is no part of a call is left unreleased.
        """
        source, call_format = self._source, self._format
        if call_format is HARMONY:
            return (yield from self._harmony_call())
        if (yield from source.skip_any(call_format.openers)):
            return (yield from self._group())
        if is_first and call_format.bare and (yield from source.sees("{")):
            return (yield from self._group())
        if (yield from source.sees(call_format.unopened)):
            start = source.mark()
            called = yield from self._group()
            return called if called or source.mark() > start else None
        return None

    def _harmony_call(self) -> ScanStep[bool | None]:
        source = self._source
        start = source.mark()
        header = yield from read_header(source)
        # A grammar holds a call to its schema only if it has the namespace.
        if header and (header.recipient.startswith(NAMESPACE) or not self._constrained):
            name = header.recipient.removeprefix(NAMESPACE)
            if name not in self._functions:
                name = re.sub("(json)?(code)?$", "", name)
            self._begun = False
            if name in self._functions:
                yield from self._arguments(name)
            if self._begun:
                source.release()
                return True
        source.rewind(start)
        return None

    def _group(self) -> ScanStep[bool]:
        source, call_format = self._source, self._format
        while (yield from source.symbol(call_format.openers[0] if call_format.openers else "")):
            pass  # The opener was repeated.
        listed = (call_format.listed or not call_format.head) and (yield from source.symbol("["))
        while True:
            self._begun = False
            whole = yield from (self._headed_call() if call_format.head else self._object_call())
            if not self._begun:
                return False
            more = whole and (yield from source.symbol("," if listed else call_format.separator))
            if not more:
                yield from source.symbol("}" if call_format.closer else "")  # One too many.
                yield from source.symbol("]" if listed else "")
                yield from source.symbol(call_format.closer)
            if source.cut_off:  # Half a marker is all that can be left.
                yield from source.take_while(bool)
            source.release()
            if not more:
                return True

    def _headed_call(self) -> ScanStep[bool]:
        name = yield from self._source.pattern(self._format.head, self._functions)
        if name is None:
            return False
        whole = yield from self._arguments(name)
        if self._begun:
            yield from self._source.pattern(self._format.tail)
        return whole

    def _arguments(self, name: str) -> ScanStep[bool]:
        """Begin a call and read its arguments, if they come next; true if they were whole."""
        source = self._source
        style = self._format.arguments or JSON
        schema = self._functions[name].arguments
        yield from source.spaces()
        char = yield from source.peek()
        if isinstance(style, Tags):
            if source.cut_off or char not in ("<", ""):
                return False
            tags = TagReader(source, self._format, schema, self._open(name), self._constrained)
            return (yield from tags.arguments())
        if style == JSON and not char and not source.cut_off:  # The model stopped after the name.
            self._open(name)("{}")
            return True
        if char != style.brackets[0]:
            return False
        return (
            yield from LiteralReader(source, style, self._open(name), self._markers).arguments(
                schema
            )
        )

    def _object_call(self) -> ScanStep[bool]:
        """Read one object with a name and arguments, in either order; true if it is whole."""
        source = self._source
        if not (yield from source.symbol("{")):
            return False
        name = arguments = None
        while True:
            yield from source.spaces()
            is_quoted = (yield from source.peek()) in ('"', "'")
            key = _string((yield from self._value())) if is_quoted else None
            if key is None or not (yield from source.symbol(":")):
                return False
            yield from source.spaces()
            holds_arguments = not self._begun and key in ARGUMENT_KEYS
            if holds_arguments and name is not None and (yield from source.peek()) == "{":
                if not (yield from self._arguments(name)):
                    return False
            elif (value := (yield from self._value())) is None:
                return False
            elif holds_arguments:
                text = _string(value) or ""
                arguments = repair(text, JSON) if text.lstrip().startswith("{") else value
            elif key == "name" and not self._begun:
                if (name := _string(value)) not in self._functions:
                    return False
            elif self._format.bare and name is None and key not in ("type", "id"):
                return False  # An answer in JSON, which should not be held back to its end.
            if not (yield from source.symbol(",")):
                break
        whole = yield from source.symbol("}")
        if whole and name is not None and not self._begun:
            self._open(name)("{}" if arguments in (None, "null", '""') else str(arguments))
        return whole

    def _open(self, name: str) -> Sink:
        self._begun = True
        return self._begin(name)

    def _value(self) -> ScanStep[str | None]:
        parts: list[str] = []
        whole = yield from LiteralReader(self._source, JSON, parts.append, self._markers).value()
        return "".join(parts) if whole else None


def _string(value: str | None) -> str | None:
    """Return the text of a JSON string, or None for anything else."""
    if value and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value).encode().decode()  # Fails for a lone surrogate.
    return None
