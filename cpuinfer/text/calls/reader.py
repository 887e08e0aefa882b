"""Reading the calls that follow an opener."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress

from cpuinfer.text.calls.arguments import read_literals, read_tags
from cpuinfer.text.calls.formats import CallFormat, Tags
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink
from cpuinfer.text.chat.tools import ToolFunction

ARGUMENT_KEYS = ("arguments", "parameters")


class CallReader:
    """A call begins once it names one of `functions`; `begin` then gives its arguments a sink.

    It takes more than the grammar allows: a call that is damaged but still clear is a call.
    """

    def __init__(
        self,
        source: Scanner,
        form: CallFormat,
        functions: Mapping[str, ToolFunction],
        begin: Callable[[str], Sink],
    ) -> None:
        self.form = form
        self._source = source
        self._functions = functions
        self._begin = begin
        self._begun = False

    def group(self) -> ScanStep[bool]:
        """True if it ends with a call. Text that is no part of a call is left unreleased."""
        source, form = self._source, self.form
        listed = (form.listed or not form.head) and (yield from source.symbol("["))
        while True:
            self._begun = False
            whole = yield from (self._headed_call() if form.head else self._object_call())
            if not self._begun:
                return False
            more = whole and (yield from source.symbol("," if listed else form.separator))
            if not more:
                yield from source.symbol("]" if listed else "")
                yield from source.symbol(form.closer)
            if source.cut_off:  # Half a marker is all that can be left.
                yield from source.run(bool)
            source.release()
            if not more:
                return True

    def _headed_call(self) -> ScanStep[bool]:
        source, style = self._source, self.form.arguments
        name = yield from source.pattern(self.form.head, self._functions)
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
        yield from source.pattern(self.form.tail)
        return whole

    def _object_call(self) -> ScanStep[bool]:
        """One object with a name and arguments, in either order; true if it is whole."""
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
            elif self.form.bare and name is None and key not in ("type", "id"):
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
    """The text of a JSON string; None for anything else."""
    if value and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value).encode().decode()  # Fails for a lone surrogate.
    return None
