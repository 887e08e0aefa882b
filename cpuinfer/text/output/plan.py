"""What a request asks of its reply: one plan, from which its grammar and its parser follow."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpuinfer.engine.request import Constraint, EngineRequest
from cpuinfer.errors import RequestError
from cpuinfer.text.calls.formats import PLAIN, words
from cpuinfer.text.chat.template import ChatTemplate
from cpuinfer.text.chat.tools import ReplyOptions
from cpuinfer.text.grammars.answer import answer_grammar
from cpuinfer.text.grammars.compiler import Grammar, Grammars
from cpuinfer.text.output.parser import Expected, ReplyParser
from cpuinfer.text.output.reasoning import ReasoningBudget, ReasoningFormat, Start, Watch
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

# Each choice compiles the grammar, so their number times its characters is limited.
MAX_COMPILED_CHARACTERS = 8_000_000


def plan_reply(
    template: ChatTemplate,
    *,
    parallel_tool_calls: bool = True,
    inline_reasoning: bool = False,
    **given: Any,
) -> "ReplyPlan":
    """For a chat. `given` are the fields of `ReplyOptions`, as plain data."""
    options, dialect = ReplyOptions.checked(**given), template.output_format
    mode, functions = options.callable()
    forced, shaped = mode != "auto", options.content_param is not None
    calls = None
    if functions:
        calls = (dialect.calls or PLAIN) if forced else template.call_format
    thoughts = dialect.thoughts
    markers = calls.markers if calls else ""
    if thoughts:
        markers += f" {thoughts.markers}"
    expected = Expected(
        calls,
        functions if calls else {},
        forced,
        parallel_tool_calls and mode != "named",
        thoughts,
        inline_reasoning,
        shaped,
        sorted(set(template.tokenizer.special_text.findall(markers))),
    )
    return ReplyPlan(options, expected, template)


def plan_text(response_format: Any = None, structured_outputs: Any = None) -> "ReplyPlan":
    """For a plain prompt, whose answer has no thoughts and no calls."""
    options = ReplyOptions.checked(
        response_format=response_format, structured_outputs=structured_outputs
    )
    return ReplyPlan(options, Expected(verbatim=options.content_param is not None), None)


@dataclass(frozen=True)
class _Prompted:
    prompt: tuple[int, ...]
    watch: Watch | None
    start: Start
    digest: bytes


class ReplyPlan:
    def __init__(
        self, options: ReplyOptions, expected: Expected, template: ChatTemplate | None
    ) -> None:
        self._options, self._expected, self._template = options, expected, template
        self._compiled: dict[Start, tuple[Grammar, Constraint]] = {}
        self._last: _Prompted | None = None
        strict = any(function.strict for function in expected.functions.values())
        # Whether there is a grammar, which may be slow to compile.
        self.constrained = strict or expected.forced or expected.verbatim
        self.call_or_json = bool(expected.calls) and not expected.forced and options.wants_json
        # The special tokens whose text the parser must see.
        self.markers = frozenset(self._tokenizer.added[marker] for marker in expected.silent)

    def parser(self, request: EngineRequest, choice: int) -> ReplyParser:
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
        return ReasoningBudget(
            prompted.watch, budget, self._closing(prompted.watch.form), constraint
        )

    def grammar(self, start: Start = "free") -> Grammar:
        tokenizer = self._tokenizer if self._template else None
        return answer_grammar(self._options, self._expected, tokenizer, start)

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._template
        return self._template.tokenizer

    def _closing(self, form: ReasoningFormat) -> tuple[int, ...]:
        text = form.closer + form.resume
        if form.headers and not self._expected.calls:  # Or it may just begin another thought.
            text += "".join(word.before for word in words(form.headers[0]) if not word.optional)
        parts = self._tokenizer.split(text)
        spelled = ([p] if isinstance(p, int) else self._tokenizer.encode_midway(p) for p in parts)
        return tuple(token for ids in spelled for token in ids)

    def _prompted(self, prompt: Sequence[int]) -> _Prompted:
        """The choices of a prompt come one after another, and share this."""
        thoughts, last = self._expected.thoughts, self._last
        if last is None or last.prompt != tuple(prompt):
            watch, digest = None, b""
            start: Start = "free"
            if self._template and thoughts:
                capabilities = self._template.compiled(self._template.tool_source).capabilities
                start = thoughts.start(self._tokenizer.decode(prompt), capabilities.before_answer)
                watch = Watch(thoughts, self._tokenizer, start == "inside")
            if self._expected.calls:
                digest = hashlib.sha256(np.array(prompt, "<i4").tobytes()).digest()
            self._last = last = _Prompted(tuple(prompt), watch, start, digest)
        return last
