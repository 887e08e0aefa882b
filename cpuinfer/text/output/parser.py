"""The streaming parser that splits an answer into reasoning, content and tool calls."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from cpuinfer.text.calls.formats import CallFormat
from cpuinfer.text.calls.reader import CallReader
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink
from cpuinfer.text.chat.tools import ToolFunction
from cpuinfer.text.output.events import Call, Event, Reasoning, Text
from cpuinfer.text.output.reasoning import ReasoningFormat, ReasoningTracker

_TEXT, _REASONING = Text(""), Reasoning("")


@dataclass(frozen=True)
class ExpectedReply:
    """The parts that the answers to one request may have. The default is content alone."""

    calls: CallFormat | None = None
    functions: Mapping[str, ToolFunction] = field(default_factory=dict)  # That may be called.
    forced: bool = False  # There are only calls.
    parallel: bool = True
    reasoning: ReasoningFormat | None = None
    inline_reasoning: bool = False  # Reasoning is shown in the content, between its markers.
    verbatim: bool = False  # A grammar shapes the content, so nothing within it is a marker.
    silent: Collection[str] = ()  # The markers that are special tokens.

    @property
    def is_plain(self) -> bool:
        return self.calls is None and self.reasoning is None


class ReplyParser:
    """Parses one answer as it streams, holding back text that may yet be a marker or a call.

    What turns out to be neither is content, without the silent markers. Whitespace around calls
    and reasoning is dropped. `salt` decides the calls' ids.
    """

    def __init__(
        self, expected: ExpectedReply, tracker: ReasoningTracker | None, salt: bytes
    ) -> None:
        self._expected = expected
        self._tracker = tracker
        self._salt = salt
        self._source = Scanner()
        self._calls = 0
        self._runs: list[tuple[Event, list[str]]] = []  # What this feed has produced, by kind.
        in_reasoning = tracker is not None and tracker.inside
        self._steps = None if expected.is_plain else self._answer(in_reasoning)

    @property
    def reasoning_tokens(self) -> int:
        return self._tracker.count if self._tracker else 0

    def feed(
        self, text: str, final: bool = False, *, cut: bool = False, tokens: Iterable[int] = ()
    ) -> list[Event]:
        """Parse more text, and return the events that it settles.

        `cut` says that the model had not finished. `tokens` are only counted.
        """
        for token in tokens:
            self._tracker = self._tracker and self._tracker.after(token)
        if self._steps is None:
            return [Text(text)] if text else []
        self._source.add(text, final, cut)
        next(self._steps, None)
        runs, self._runs = self._runs, []
        return [replace(kind, text="".join(texts)) for kind, texts in runs]

    def finish_reason(self, reason: str | None) -> str | None:
        return "tool_calls" if reason == "stop" and self._calls else reason

    def _answer(self, in_reasoning: bool) -> ScanStep[None]:
        source, expected = self._source, self._expected
        reasoning, calls = expected.reasoning, expected.calls
        reader = calls and CallReader(source, calls, expected.functions, self._begin_call)
        fresh = True  # Nothing is said yet.
        trims = False  # The whitespace here is dropped.
        while True:
            if in_reasoning and reasoning:
                yield from self._reasoning(reasoning)
                trims = not expected.inline_reasoning
            yield from source.spaces()
            char = yield from source.peek()
            if not char:
                self._content("" if trims else source.release())
                return
            opener = reasoning.opener if reasoning and (fresh or reasoning.anywhere) else ""
            in_reasoning = yield from source.skip(opener)
            if in_reasoning:
                continue
            if (yield from self._frame()):
                trims = False
                continue
            if reader and (
                (yield from source.skip_any(reader.call_format.openers))
                or (fresh and reader.call_format.bare and char == "{")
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
        reasoning = self._expected.reasoning
        for pattern in reasoning.frame if reasoning else ():
            if (yield from self._source.pattern(pattern)) is not None:
                self._source.release()
                return True
        return False

    def _reasoning(self, reasoning: ReasoningFormat) -> ScanStep[None]:
        source, expected = self._source, self._expected
        inline = expected.inline_reasoning
        if inline:
            self._add(_TEXT, source.release())  # The opener.
        else:
            yield from source.spaces()
            source.release()
        while True:
            yield from source.spaces()
            if not (yield from source.peek()) or (yield from source.skip(reasoning.closer)):
                break
            start = source.mark()
            if (yield from self._last_calls(reasoning)):
                source.rewind(start)
                break
            if source.mark() == start and not (yield from source.skip_any(expected.silent)):
                source.take()
            self._add(_TEXT if inline else _REASONING, self._without_markers(source.release()))
        closer = source.release()
        if inline:
            self._add(_TEXT, closer)

    def _last_calls(self, reasoning: ReasoningFormat) -> ScanStep[bool]:
        """Take what look like calls within reasoning; true if the model stopped after them."""
        source, call_format = self._source, self._expected.calls
        end = None
        while (
            call_format
            and call_format.ends_reasoning
            and (yield from source.skip_any(call_format.openers))
        ):
            while not (yield from source.skip(call_format.closer)):
                if not (yield from source.peek()) or (yield from source.sees(reasoning.closer)):
                    return False
                source.take()
            end = source.mark()
            yield from source.spaces()
            if not (yield from source.peek()):
                return not source.cut_off
        if end is not None:
            source.rewind(end)
        return False

    def _without_markers(self, text: str) -> str:
        for marker in self._expected.silent:
            text = text.replace(marker, "")
        return text

    def _content(self, text: str) -> None:
        if not self._expected.forced:
            self._add(_TEXT, self._without_markers(text))

    def _begin_call(self, name: str) -> Sink:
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
