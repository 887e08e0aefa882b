"""The reader of the tool calls that follow an opener."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress

from cpuinfer.text.calls.arguments import read_literals, read_tags
from cpuinfer.text.calls.formats import CallFormat, Tags
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink
from cpuinfer.text.chat.tools import ToolFunction

ARGUMENT_KEYS = ("arguments", "parameters")


class CallReader:
    """Reads calls in one format, including damaged ones whose meaning is still clear.

    A call begins once it names one of `functions`; `begin` then gives its arguments a sink.
    """

    def __init__(
        self,
        source: Scanner,
        call_format: CallFormat,
        functions: Mapping[str, ToolFunction],
        begin: Callable[[str], Sink],
    ) -> None:
        self.call_format = call_format
        self._source = source
        self._functions = functions
        self._begin = begin
        self._begun = False

    def group(self) -> ScanStep[bool]:
        """Read one opener's calls; true if a call came last. Other text is left unreleased."""
        source, call_format = self._source, self.call_format
        listed = (call_format.listed or not call_format.head) and (yield from source.symbol("["))
        while True:
            self._begun = False
            whole = yield from (self._headed_call() if call_format.head else self._object_call())
            if not self._begun:
                return False
            more = whole and (yield from source.symbol("," if listed else call_format.separator))
            if not more:
                yield from source.symbol("]" if listed else "")
                yield from source.symbol(call_format.closer)
            if source.cut_off:  # Half a marker is all that can be left.
                yield from source.take_while(bool)
            source.release()
            if not more:
                return True

    def _headed_call(self) -> ScanStep[bool]:
        source, style = self._source, self.call_format.arguments
        name = yield from source.pattern(self.call_format.head, self._functions)
        if name is None:
            return False
        yield from source.spaces()
        first = "{" if style is None else "<" if isinstance(style, Tags) else style.brackets[0]
        if (yield from source.peek()) != first:
            return False
        sink = self._open(name)
        if style is None:
            whole = yield from source.json_value(sink)
        elif isinstance(style, Tags):
            whole = yield from read_tags(source, style, self._functions[name].arguments, sink)
        else:
            whole = yield from read_literals(source, style, sink)
        yield from source.pattern(self.call_format.tail)
        return whole

    def _object_call(self) -> ScanStep[bool]:
        """Read one object with a name and arguments, in either order; true if it is whole."""
        source = self._source
        if not (yield from source.symbol("{")):
            return False
        name = arguments = None
        while True:
            key = _string((yield from self._value()))
            if key is None or not (yield from source.symbol(":")):
                return False
            yield from source.spaces()
            holds_arguments = not self._begun and key in ARGUMENT_KEYS
            if holds_arguments and name is not None and (yield from source.peek()) == "{":
                if not (yield from source.json_value(self._open(name))):
                    return False
            elif (value := (yield from self._value())) is None:
                return False
            elif holds_arguments:
                arguments = _string(value) or value
            elif key == "name" and not self._begun:
                if (name := _string(value)) not in self._functions:
                    return False
            elif self.call_format.bare and name is None and key not in ("type", "id"):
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
        whole = yield from self._source.json_value(parts.append)
        return "".join(parts) if whole else None


def _string(value: str | None) -> str | None:
    """Return the text of a JSON string, or None for anything else."""
    if value and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value).encode().decode()  # Fails for a lone surrogate.
    return None
