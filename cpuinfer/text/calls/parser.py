"""Splitting an answer into content and tool calls, as it streams."""

import hashlib
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from cpuinfer.text.calls.formats import CallFormat
from cpuinfer.text.calls.scanner import Scanner, Step


@dataclass(frozen=True, slots=True)
class CallDelta:
    """More of a call's arguments. Only a call's first delta has `id` and `name`."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class CallParser:
    """Text becomes a call once it names an offered tool; until then it is held back.

    What turns out to be no call is content, without the `silent` markers (special tokens).
    Whitespace around calls is dropped. With no `form`, everything is content.
    """

    def __init__(
        self,
        form: CallFormat | None = None,
        names: Collection[str] = (),
        *,
        silent: Collection[str] = (),
        forced: bool = False,
        parallel: bool = True,
        salt: bytes = b"",
    ) -> None:
        self._names = names
        self._silent = silent
        self._forced = forced
        self._parallel = parallel
        self._salt = salt
        self._input = Scanner()
        self._calls = 0
        # What this feed has produced: runs of content (None) or of one call's arguments.
        self._runs: list[tuple[CallDelta | None, list[str]]] = []
        self._steps = self._answer(form) if form else None

    def feed(self, text: str, final: bool = False) -> list[str | CallDelta]:
        if self._steps is None:
            return [text] if text else []
        self._input.add(text, final)
        next(self._steps, None)
        runs, self._runs = self._runs, []
        return [
            "".join(parts) if call is None else replace(call, arguments="".join(parts))
            for call, parts in runs
        ]

    def finish_reason(self, reason: str | None) -> str | None:
        return "tool_calls" if reason == "stop" and self._calls else reason

    def _answer(self, form: CallFormat) -> Step[None]:
        source = self._input
        may_be_bare, after_call = form.bare, False
        while True:
            yield from source.spaces()
            letter = yield from source.peek()
            if not letter:
                self._content("" if after_call else source.release())
                return
            opened = yield from source.skip(form.opener)
            opened = opened or (yield from source.skip(form.other_opener))
            if opened or (may_be_bare and letter == "{"):
                after_call = yield from self._group(form)
                self._content(source.release())
            elif form.closer in self._silent and (yield from source.skip(form.closer)):
                self._content(source.release())
            else:
                if after_call:
                    source.release()
                source.take()
                self._content(source.release())
                after_call = False
            may_be_bare = False

    def _group(self, form: CallFormat) -> Step[bool]:
        """The calls after one opener. Text that is no part of a call is left unreleased."""
        source = self._input
        if form.arguments_marker:
            return (yield from self._marked_call(form))
        listed = yield from source.symbol("[")
        while True:
            before = self._calls
            whole = yield from self._json_call(form)
            if self._calls == before:
                return False
            more = whole and (yield from source.symbol("," if listed else form.separator))
            if not more:
                yield from source.symbol("]" if listed else "")
                yield from source.symbol(form.closer)
            source.release()
            if not more:
                return True

    def _json_call(self, form: CallFormat) -> Step[bool]:
        """One object with a name and arguments, in either order; true if it is whole."""
        source = self._input
        if not (yield from source.symbol("{")):
            return False
        name = arguments = None
        begun = False
        while True:
            key = _string((yield from self._value()))
            if key is None or not (yield from source.symbol(":")):
                return False
            yield from source.spaces()
            holds_arguments = not begun and key in ("arguments", "parameters")
            if holds_arguments and name is not None and (yield from source.peek()) == "{":
                self._begin(name)
                begun = True
                if not (yield from source.json_value(self._arguments)):
                    return False
            elif (value := (yield from self._value())) is None:
                return False
            elif holds_arguments:
                arguments = _string(value) or value
            elif key == "name" and not begun and (name := _string(value)) not in self._names:
                return False
            elif form.bare and name is None and key not in ("type", "id"):
                return False  # An answer in JSON, which should not be held back to its end.
            if not (yield from source.symbol(",")):
                break
        whole = yield from source.symbol("}")
        if whole and name is not None and not begun:
            self._begin(name)
            self._arguments("{}" if arguments in (None, "null", '""') else str(arguments))
        return whole

    def _marked_call(self, form: CallFormat) -> Step[bool]:
        source = self._input
        yield from source.spaces()
        name = yield from source.run(lambda letter: letter not in "[{" and not letter.isspace())
        if (yield from source.skip(form.id_marker)):
            yield from source.run(str.isalnum)
        yield from source.skip(form.arguments_marker)
        yield from source.spaces()
        if name not in self._names or (yield from source.peek()) != "{":
            return False
        self._begin(name)
        yield from source.json_value(self._arguments)
        source.release()
        return True

    def _value(self) -> Step[str | None]:
        parts: list[str] = []
        whole = yield from self._input.json_value(parts.append)
        return "".join(parts) if whole else None

    def _content(self, text: str) -> None:
        for marker in self._silent:
            text = text.replace(marker, "")
        if text and not self._forced:
            if not self._runs or self._runs[-1][0] is not None:
                self._runs.append((None, []))
            self._runs[-1][1].append(text)

    def _begin(self, name: str) -> None:
        if self._parallel or not self._calls:
            # Mistral's templates insist on nine letters or digits.
            digest = hashlib.sha256(self._salt + f"{self._calls} {name}".encode()).hexdigest()
            self._runs.append((CallDelta(self._calls, "", digest[:9], name), []))
        self._calls += 1

    def _arguments(self, text: str) -> None:
        if self._parallel or self._calls == 1:
            if not self._runs:
                self._runs.append((CallDelta(self._calls - 1, ""), []))
            self._runs[-1][1].append(text)


def _string(value: str | None) -> str | None:
    """The text of a JSON string; None for anything else."""
    if value and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value).encode().decode()  # Fails for a lone surrogate.
    return None


def assemble(events: Iterable[str | CallDelta]) -> tuple[str | None, list[dict[str, Any]]]:
    """A whole message's `content` and `tool_calls`, from all that a parser gave."""
    content: list[str] = []
    calls: list[list[CallDelta]] = []
    for event in events:
        if isinstance(event, str):
            content.append(event)
        elif event.name is not None:
            calls.append([event])
        else:
            calls[event.index].append(event)
    return "".join(content) if content or not calls else None, [_whole(call) for call in calls]


def _whole(deltas: list[CallDelta]) -> dict[str, Any]:
    function = {"name": deltas[0].name, "arguments": "".join(d.arguments for d in deltas)}
    return {"id": deltas[0].id, "type": "function", "function": function}
