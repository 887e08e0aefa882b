"""Splitting an answer into thoughts, content and tool calls, as it streams."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from cpuinfer.text.calls.formats import CallFormat
from cpuinfer.text.calls.reader import CallReader
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink
from cpuinfer.text.chat.tools import ToolFunction
from cpuinfer.text.output.events import Call, Event, Reasoning, Text
from cpuinfer.text.output.reasoning import ReasoningFormat, Watch

_TEXT, _THOUGHT = Text(""), Reasoning("")


@dataclass(frozen=True)
class Expected:
    """What the answers to one request may hold. By default, only content."""

    calls: CallFormat | None = None
    functions: Mapping[str, ToolFunction] = field(default_factory=dict)  # That may be called.
    forced: bool = False  # There are only calls.
    parallel: bool = True
    thoughts: ReasoningFormat | None = None
    inline_reasoning: bool = False  # A thought is shown in the content, between its markers.
    verbatim: bool = False  # A grammar shapes the content, so nothing within it is a marker.
    silent: Collection[str] = ()  # The markers that are special tokens.

    @property
    def is_plain(self) -> bool:
        return self.calls is None and self.thoughts is None


class ReplyParser:
    """Text that may yet be a marker or a call is held back.

    What turns out to be neither is content, without the silent markers. Whitespace around calls
    and thoughts is dropped. `salt` decides the calls' ids.
    """

    def __init__(self, expected: Expected, watch: Watch | None, salt: bytes) -> None:
        self._expected = expected
        self._watch = watch
        self._salt = salt
        self._source = Scanner()
        self._calls = 0
        self._runs: list[tuple[Event, list[str]]] = []  # What this feed has produced, by kind.
        self._steps = None if expected.is_plain else self._answer(bool(watch and watch.inside))

    @property
    def reasoning_tokens(self) -> int:
        return self._watch.count if self._watch else 0

    def feed(
        self, text: str, final: bool = False, *, cut: bool = False, tokens: Iterable[int] = ()
    ) -> list[Event]:
        """`cut` says that the model had not finished. `tokens` are only counted."""
        for token in tokens:
            self._watch = self._watch and self._watch.after(token)
        if self._steps is None:
            return [Text(text)] if text else []
        self._source.add(text, final, cut)
        next(self._steps, None)
        runs, self._runs = self._runs, []
        return [replace(kind, text="".join(texts)) for kind, texts in runs]

    def finish_reason(self, reason: str | None) -> str | None:
        return "tool_calls" if reason == "stop" and self._calls else reason

    def _answer(self, in_thought: bool) -> ScanStep[None]:
        source, expected = self._source, self._expected
        thoughts, calls = expected.thoughts, expected.calls
        reader = calls and CallReader(source, calls, expected.functions, self._begin)
        fresh, trims = True, False  # Nothing is said yet; the whitespace here is dropped.
        while True:
            if in_thought and thoughts:
                yield from self._thought(thoughts)
                trims = not expected.inline_reasoning
            yield from source.spaces()
            letter = yield from source.peek()
            if not letter:
                self._content("" if trims else source.release())
                return
            opener = thoughts.opener if thoughts and (fresh or thoughts.anywhere) else ""
            if in_thought := (yield from source.skip(opener)):
                continue
            if (yield from self._frame()):
                trims = False
                continue
            if reader and (
                (yield from source.skip_any(reader.form.openers))
                or (fresh and reader.form.bare and letter == "{")
            ):
                called = yield from reader.group()
                self._content(source.release().lstrip() if trims else source.release())
                trims = called
            elif not (yield from source.skip_any(expected.silent)):
                space = source.release()
                if trims:
                    space = space.lstrip("\n") if expected.verbatim else ""
                source.take()
                self._content(space + source.release())
                trims = False
            elif source.cut_off:  # The rest is half a header.
                return
            else:
                self._content(source.release())
            fresh = False
            while expected.verbatim and not self._calls and (yield from source.peek()):
                source.take()
                self._add(_TEXT, source.release())

    def _frame(self) -> ScanStep[bool]:
        thoughts = self._expected.thoughts
        for pattern in thoughts.frame if thoughts else ():
            if (yield from self._source.pattern(pattern)) is not None:
                self._source.release()
                return True
        return False

    def _thought(self, form: ReasoningFormat) -> ScanStep[None]:
        source, expected = self._source, self._expected
        inline = expected.inline_reasoning
        if inline:
            self._add(_TEXT, source.release())  # The opener.
        else:
            yield from source.spaces()
            source.release()
        while True:
            yield from source.spaces()
            if not (yield from source.peek()) or (yield from source.skip(form.closer)):
                break
            start = source.mark()
            if (yield from self._last_calls(form)):
                source.rewind(start)
                break
            if source.mark() == start and not (yield from source.skip_any(expected.silent)):
                source.take()
            self._add(_TEXT if inline else _THOUGHT, self._spoken(source.release()))
        closer = source.release()
        if inline:
            self._add(_TEXT, closer)

    def _last_calls(self, thought: ReasoningFormat) -> ScanStep[bool]:
        """Take what look like calls within a thought; true if the model stopped after them."""
        source, form, end = self._source, self._expected.calls, None
        while form and form.ends_thought and (yield from source.skip_any(form.openers)):
            while not (yield from source.skip(form.closer)):
                if not (yield from source.peek()) or (yield from source.sees(thought.closer)):
                    return False
                source.take()
            end = source.mark()
            yield from source.spaces()
            if not (yield from source.peek()):
                return not source.cut_off
        if end is not None:
            source.rewind(end)
        return False

    def _spoken(self, text: str) -> str:
        for marker in self._expected.silent:
            text = text.replace(marker, "")
        return text

    def _content(self, text: str) -> None:
        if not self._expected.forced:
            self._add(_TEXT, self._spoken(text))

    def _begin(self, name: str) -> Sink:
        index = self._calls
        self._calls += 1
        if index and not self._expected.parallel:
            return lambda text: None
        # Mistral's templates insist on nine letters or digits.
        digest = hashlib.sha256(self._salt + f"{index} {name}".encode()).hexdigest()
        self._runs.append((Call(index, "", digest[:9], name), []))
        return partial(self._add_arguments, index)

    def _add_arguments(self, index: int, text: str) -> None:
        self._add(self._runs[-1][0] if self._runs else Call(index, ""), text)

    def _add(self, kind: Event, text: str) -> None:
        if text:
            if not self._runs or self._runs[-1][0] != kind:
                self._runs.append((kind, []))
            self._runs[-1][1].append(text)
