"""What a request asks of its reply: one plan, from which its grammar and its parser follow."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpuinfer.engine.request import Constraint, Request
from cpuinfer.errors import RequestError
from cpuinfer.text.calls.formats import PLAIN
from cpuinfer.text.calls.parser import Expected, ReplyParser
from cpuinfer.text.calls.rules import CallRules
from cpuinfer.text.grammar import Grammar, Grammars
from cpuinfer.text.lark import ANY, Lark, literal, regex, without
from cpuinfer.text.template import ChatTemplate
from cpuinfer.text.thoughts import Start, ThoughtBudget, ThoughtFormat, Watch
from cpuinfer.text.tokenizer import Tokenizer
from cpuinfer.text.tools import Function, ReplyOptions

# Each choice compiles the grammar, so their number times its characters is limited.
MAX_COMPILED_CHARACTERS = 8_000_000
_NEWLINES = r"/\n{1,2}/?"


def plan_reply(
    template: ChatTemplate,
    *,
    parallel_tool_calls: bool = True,
    split_thoughts: bool = False,
    **given: Any,
) -> "ReplyPlan":
    """For a chat. `given` are the fields of `ReplyOptions`, as plain data."""
    options, dialect = ReplyOptions.checked(**given), template.dialect
    mode, functions = options.callable()
    forced, shaped = mode != "auto", options.content_param is not None
    calls = (dialect.calls or (PLAIN if forced else None)) if functions else None
    splits = split_thoughts or dialect.splits
    # Content that keeps its thought could not fit a grammar, so there is then no thought.
    thoughts = dialect.thoughts if splits or not (forced or shaped) else None
    markers = calls.markers if calls else ""
    if thoughts and (calls or splits):
        markers += " ".join(("", thoughts.opener, thoughts.closer, *thoughts.frame))
    expected = Expected(
        calls,
        {name: function.arguments for name, function in functions.items()} if calls else {},
        forced,
        parallel_tool_calls and mode != "named",
        thoughts,
        splits,
        shaped,
        sorted(set(template.tokenizer.special_text.findall(markers))),
    )
    return ReplyPlan(options, expected, functions if calls else {}, template)


def plan_text(response_format: Any = None, structured_outputs: Any = None) -> "ReplyPlan":
    """For a plain prompt, whose answer has no thoughts and no calls."""
    given = {"response_format": response_format, "structured_outputs": structured_outputs}
    return ReplyPlan(ReplyOptions.checked(**given), Expected(), {}, None)


@dataclass(frozen=True)
class _Prompted:
    prompt: Sequence[int]
    watch: Watch | None
    start: Start
    digest: bytes


class ReplyPlan:
    def __init__(
        self,
        options: ReplyOptions,
        expected: Expected,
        functions: Mapping[str, Function],
        template: ChatTemplate | None,
    ) -> None:
        self._options, self._expected, self._functions = options, expected, functions
        self._template = template
        self._compiled: dict[Start, tuple[Grammar, Constraint]] = {}
        self._last: _Prompted | None = None
        strict = any(function.strict for function in functions.values())
        # Whether there is a grammar, which may be slow to compile.
        self.constrained = strict or expected.forced or options.content_param is not None
        # The special tokens whose text the parser must see.
        self.markers = frozenset(self._tokenizer.added[marker] for marker in expected.silent)

    def parser(self, request: Request, choice: int) -> ReplyParser:
        """A parser whose call ids depend on the prompt, the seed and the choice alone."""
        prompted = self._prompted(request.prompt)
        salt = prompted.digest + f"{request.seed} {choice} ".encode()
        return ReplyParser(self._expected, prompted.watch, salt)

    def constraint(
        self,
        grammars: Grammars,
        prompt: Sequence[int],
        choices: int = 1,
        gone: threading.Event | None = None,
    ) -> Constraint | None:
        """For one prompt of a request that has `choices` in all. It gives up if `gone` is set."""
        prompted, constraint = self._prompted(prompt), None
        if self.constrained:
            if prompted.start not in self._compiled:
                grammar = self.grammar(prompted.start)
                self._compiled[prompted.start] = grammar, grammars.compile(grammar, gone)
            grammar, constraint = self._compiled[prompted.start]
            if choices * len(grammar.source) > MAX_COMPILED_CHARACTERS:
                most = MAX_COMPILED_CHARACTERS // len(grammar.source)
                raise RequestError(
                    f"A `{grammar.param}` of this size serves at most {most} choices.", "n"
                )
        budget = self._options.thinking_budget
        if budget is None or prompted.watch is None:
            return constraint
        return ThoughtBudget(prompted.watch, budget, self._closing(prompted.watch.form), constraint)

    def grammar(self, start: Start = "free") -> Grammar:
        expected, thoughts = self._expected, self._expected.thoughts
        param = (not expected.forced and self._options.content_param) or "tools"
        lark = Lark(param, self._tokenizer if self._template else None)
        answers = []
        if expected.forced or expected.verbatim:
            answers += [self._call_rules(lark).calls()] if expected.calls else []
        if not expected.forced and self._options.content_param:
            headers = thoughts.headers if thoughts else ()
            header = f"{lark.either(map(lark.pattern, headers))}?" if headers else ""
            answers.append(f"{header} {self._content(lark)}")
        answer = lark.either(answers or [self._text_and_calls(lark)])
        if thoughts is None or start == "after":
            return lark.grammar(answer)
        text, close = lark.terminal(without([thoughts.closer])), thoughts.closer + thoughts.resume
        if start == "inside":
            return lark.grammar(f"{lark.ended(text, close)} {_NEWLINES} {answer}")
        if self._tokenizer.special_text.search(thoughts.opener):
            thought = f"{_NEWLINES} {lark.text(thoughts.opener)} {lark.ended(text, close)}"
        else:
            thought = lark.ended(f"{_NEWLINES} {literal(thoughts.opener)} {text}", close)
        return lark.grammar(f"({thought} {_NEWLINES})? {answer}")

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._template
        return self._template.tokenizer

    def _content(self, lark: Lark) -> str:
        asked, param = self._options.structured_outputs, self._options.content_param
        assert param
        if asked and asked.regex is not None:
            return regex(asked.regex)
        if asked and asked.choice:
            return lark.terminal(" | ".join(map(literal, asked.choice)))
        if asked and asked.grammar is not None:
            return lark.given(asked.grammar)
        schema = lark.schema(*self._options.content_schema(), f"`{param}`", param)
        return lark.json(schema, schema.root)

    def _call_rules(self, lark: Lark, only_strict: bool = False) -> CallRules:
        form = self._expected.calls
        assert form
        schemas = {
            name: lark.schema(
                function.arguments if function.strict or not only_strict else {"type": "object"},
                bool(function.strict),
                f"The tool `{name}`",
                "tools",
            )
            for name, function in self._functions.items()
        }
        return CallRules(lark, form, schemas, self._expected.parallel and form.parallel)

    def _text_and_calls(self, lark: Lark) -> str:
        """Free text, in which a call that has begun must be finished well."""
        form, thoughts = self._expected.calls, self._expected.thoughts
        assert form
        rules = self._call_rules(lark, only_strict=True)
        starts = [rules.bare_starts()] if form.bare else []
        starts += [rf"/\s*/ {literal(thoughts.opener)}"] if thoughts else []
        text = lark.terminal(without(form.openers) + "".join(f" & ~({s} {ANY})" for s in starts))
        frame = set(
            self._tokenizer.special_text.findall(" ".join(thoughts.frame if thoughts else ()))
        )
        framed = f"({text} {lark.either(map(lark.text, sorted(frame)))})*" if frame else ""
        opened = lark.either(lark.ended(text, opener) for opener in form.openers)
        call = lark.rule(f"{framed} {opened} {rules.group}")
        if rules.several:
            return f"{call}* {framed} {text}"
        return f"{call} | {framed} {text}" + (f" | {rules.bare_calls()}" if form.bare else "")

    def _closing(self, form: ThoughtFormat) -> tuple[int, ...]:
        parts = self._tokenizer.split(form.closer + form.resume)
        spelled = ([p] if isinstance(p, int) else self._tokenizer.encode_midway(p) for p in parts)
        return tuple(token for ids in spelled for token in ids)

    def _prompted(self, prompt: Sequence[int]) -> _Prompted:
        """The choices of a prompt come one after another, and share this."""
        thoughts, last = self._expected.thoughts, self._last
        if last is None or last.prompt is not prompt:
            watch, digest = None, b""
            start: Start = "free"
            if self._template and thoughts:
                _, habits = self._template.compiled(self._template.tool_source)
                start = thoughts.start(self._tokenizer.decode(prompt), habits.before_answer)
                watch = Watch(thoughts, self._tokenizer, start == "inside")
            if self._expected.calls:
                digest = hashlib.sha256(np.array(prompt, "<i4").tobytes()).digest()
            self._last = last = _Prompted(prompt, watch, start, digest)
        return last
