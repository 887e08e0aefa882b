"""The streaming parser that splits an answer into reasoning, content and tool calls."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from cpuinfer.text.calls.formats import CallFormat
from cpuinfer.text.calls.harmony import NAMESPACE, Header, read_header
from cpuinfer.text.calls.reader import CallReader
from cpuinfer.text.calls.scanner import Scanner, ScanStep, Sink, discard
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

    @property
    def constrained(self) -> bool:
        """Whether a grammar shapes the answers."""
        return self.forced or self.verbatim or any(f.strict for f in self.functions.values())


class ReplyParser:
    """Parses one answer as it streams, holding back text that may yet be a marker or a call.

    What turns out to be neither is content, without the silent markers. Whitespace around calls
    and reasoning is dropped, unless it parts two pieces of content.
    `salt` decides the calls' ids.
    """

    def __init__(
        self, expected: ExpectedReply, tracker: ReasoningTracker | None, salt: bytes
    ) -> None:
        self._expected = expected
        self._tracker = tracker
        self._salt = salt
        self._source = Scanner()
        self._call_starts = expected.calls.starts if expected.calls else ()
        self._calls = 0
        self._has_content = False
        self._gap = ""  # Dropped whitespace, to be put back if content goes on.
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
        reasoning = expected.reasoning
        reader = self._call_reader(source, self._begin_call)
        fresh = True  # Nothing is said yet.
        trims = False  # The whitespace here is dropped.
        while True:
            if in_reasoning and reasoning:
                yield from self._reasoning(reasoning)
                trims = not expected.inline_reasoning
                in_reasoning = False
            space = yield from source.spaces()
            source.release()
            if not (yield from source.peek()):
                self._content("" if trims else space)
                return
            called = (yield from reader.calls(fresh)) if reader else None
            if called is None and reasoning:
                header = (yield from read_header(source)) if reasoning.is_message else None
                if header:
                    in_reasoning = yield from self._message(header, reasoning)
                elif fresh or reasoning.recurs:
                    in_reasoning = yield from source.skip_any(
                        (reasoning.opener, reasoning.short_opener)
                    )
                if in_reasoning and expected.inline_reasoning:
                    self._add(_TEXT, space + reasoning.opener)
                elif in_reasoning:
                    self._drop(space)
                if header or in_reasoning or (yield from self._frame()):
                    source.release()
                    trims = False
                    continue
            if called:
                self._drop(space)
            elif called is None and (yield from source.skip_any(expected.silent)):
                if source.cut_off:  # The rest is half a marker.
                    return
                self._content(space + source.release())
                fresh = False
                continue
            else:
                if called is None:
                    source.take()
                if trims:
                    self._drop(space)
                    space = space.lstrip("\n") if expected.verbatim else ""
                self._content(space + source.release())
            trims = bool(called)
            fresh = False
            while expected.verbatim and not self._calls and (yield from source.peek()):
                source.take()
                self._add(_TEXT, source.release())

    def _call_reader(self, source: Scanner, begin: Callable[[str], Sink]) -> CallReader | None:
        expected = self._expected
        if expected.calls is None:
            return None
        return CallReader(source, expected.calls, expected.functions, begin, expected.constrained)

    def _message(self, header: Header, reasoning: ReasoningFormat) -> ScanStep[bool]:
        """Deal with a Harmony header that begins no call, and return whether reasoning follows."""
        source = self._source
        if source.cut_off:  # The rest is half a header.
            yield from source.take_while(bool)
        elif header.recipient.startswith(NAMESPACE):
            self._content(f"to={header.recipient} ")
        elif header.recipient:  # It is for a built-in tool, which nobody will run.
            while (yield from source.peek()) and not (yield from source.skip(reasoning.closer)):
                source.take()
        else:
            return header.channel == "analysis"
        return False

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
        if not inline:
            yield from source.symbol(reasoning.opener)  # Models repeat one that was written.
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
            source.rewind(start + len(source.since(start).rstrip()))  # The closer may be next.
            if source.mark() == start and not (yield from source.skip_any(expected.silent)):
                source.take()
            self._add(_TEXT if inline else _REASONING, self._without_markers(source.release()))
        closer = source.release()
        if inline:
            self._add(_TEXT, closer)

    def _last_calls(self, reasoning: ReasoningFormat) -> ScanStep[bool]:
        """Take what look like calls within reasoning; true if the model stopped after them.

        The text is copied to a scanner of its own, so that a trial reading emits nothing.
        """
        source = self._source
        if not (yield from source.ahead(source.skip_any(self._call_starts))):
            return False
        trial = Scanner()
        steps = self._only_calls(trial)
        while not (yield from source.sees(reasoning.closer)):
            char = yield from source.peek()
            trial.add(source.take() if char else "", final=not char, cut=source.cut_off)
            try:
                next(steps)
            except StopIteration as finished:
                source.rewind(source.mark() - trial.untaken)
                return bool(finished.value) and not source.cut_off
        return False

    def _only_calls(self, source: Scanner) -> ScanStep[bool]:
        reader = self._call_reader(source, lambda name: discard)
        while reader and (yield from reader.calls(is_first=False)):
            yield from source.spaces()
            if not (yield from source.peek()):
                return True
        return False

    def _without_markers(self, text: str) -> str:
        for marker in self._expected.silent:
            text = text.replace(marker, "")
        return text

    def _content(self, text: str) -> None:
        text = self._without_markers(text)
        if text and not self._expected.forced:
            self._add(_TEXT, self._gap + text)
            self._has_content = True
            self._gap = ""

    def _drop(self, space: str) -> None:
        if self._has_content:
            self._gap = self._gap or space

    def _begin_call(self, name: str) -> Sink:
        index = self._calls
        self._calls += 1
        if index and not self._expected.parallel:
            return discard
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
