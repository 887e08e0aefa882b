"""The plan of a reply: what a request asks for, from which its grammar and parser follow."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpuinfer.engine.request import Constraint, EngineRequest
from cpuinfer.errors import FieldNames, RequestError
from cpuinfer.text.calls.formats import PLAIN, words
from cpuinfer.text.chat.template import ChatTemplate
from cpuinfer.text.chat.tools import ReplyOptions
from cpuinfer.text.grammars.answer import answer_grammar
from cpuinfer.text.grammars.compiler import Grammar, Grammars
from cpuinfer.text.output.parser import ExpectedReply, ReplyParser
from cpuinfer.text.output.reasoning import (
    PromptEnd,
    ReasoningBudget,
    ReasoningFormat,
    ReasoningTracker,
)
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

# Each choice compiles the grammar, so their number times its characters is limited.
MAX_COMPILED_CHARACTERS = 8_000_000


def plan_reply(
    template: ChatTemplate,
    *,
    parallel_tool_calls: bool = True,
    inline_reasoning: bool = False,
    tools: Any = None,
    tool_choice: Any = None,
    response_format: Any = None,
    structured_outputs: Any = None,
    thinking_budget: Any = None,
    names: FieldNames | None = None,
) -> "ReplyPlan":
    """Plan a chat's reply. The fields of `ReplyOptions` are given as plain data, and checked."""
    options = ReplyOptions.checked(
        tools=tools,
        tool_choice=tool_choice,
        response_format=response_format,
        structured_outputs=structured_outputs,
        thinking_budget=thinking_budget,
        names=names or FieldNames(),
    )
    output_format = template.output_format
    mode, functions = options.callable()
    forced = mode != "auto"
    calls = None
    if functions:
        calls = (output_format.calls or PLAIN) if forced else template.call_format
    reasoning = output_format.reasoning
    markers = calls.markers if calls else ""
    if reasoning:
        markers += f" {reasoning.markers}"
    expected = ExpectedReply(
        calls=calls,
        functions=functions if calls else {},
        forced=forced,
        parallel=parallel_tool_calls and mode != "named",
        reasoning=reasoning,
        inline_reasoning=inline_reasoning,
        verbatim=options.content_param is not None,
        silent=sorted(set(template.tokenizer.special_text.findall(markers))),
    )
    return ReplyPlan(options, expected, template)


def plan_text(
    response_format: Any = None, structured_outputs: Any = None, names: FieldNames | None = None
) -> "ReplyPlan":
    """Plan the reply to a plain prompt, which has no reasoning and no calls."""
    options = ReplyOptions.checked(
        response_format=response_format,
        structured_outputs=structured_outputs,
        names=names or FieldNames(),
    )
    return ReplyPlan(options, ExpectedReply(verbatim=options.content_param is not None), None)


@dataclass(frozen=True)
class _PromptState:
    """What the parser and the grammar need to know of one prompt."""

    prompt: tuple[int, ...]
    tracker: ReasoningTracker | None
    start: PromptEnd
    digest: bytes


class ReplyPlan:
    """Makes the parser and the constraint for each choice of one request."""

    def __init__(
        self, options: ReplyOptions, expected: ExpectedReply, template: ChatTemplate | None
    ) -> None:
        self._options = options
        self._expected = expected
        self._template = template
        self._compiled: dict[PromptEnd, tuple[Grammar, Constraint]] = {}
        self._last: _PromptState | None = None
        self.constrained = expected.constrained  # A grammar may be slow to compile.
        self.call_or_json = bool(expected.calls) and not expected.forced and options.wants_json
        # The special tokens whose text the parser must see.
        self.markers = frozenset(self._tokenizer.added[marker] for marker in expected.silent)

    def parser(self, request: EngineRequest, choice: int) -> ReplyParser:
        """Return a parser whose call ids depend on the prompt, the seed and the choice alone."""
        state = self._prompt_state(request.prompt)
        salt = state.digest + f"{request.seed} {choice} ".encode()
        return ReplyParser(self._expected, state.tracker, salt)

    def constraint(
        self,
        grammars: Grammars,
        prompt: Sequence[int],
        choices: int = 1,
        gone: threading.Event | None = None,
    ) -> Constraint | None:
        """Return the constraint for one prompt of a request that has `choices` in all.

        Compiling gives up once `gone` is set.
        """
        state = self._prompt_state(prompt)
        constraint = None
        if self.constrained:
            if state.start not in self._compiled:
                grammar = self.grammar(state.start)
                self._compiled[state.start] = grammar, grammars.compile(grammar, gone)
            grammar, constraint = self._compiled[state.start]
            if choices * len(grammar.source) > MAX_COMPILED_CHARACTERS:
                most = MAX_COMPILED_CHARACTERS // len(grammar.source)
                raise RequestError(
                    f"A `{grammar.param}` of this size serves at most {most} choices.", "n"
                )
        budget = self._options.thinking_budget
        if budget is None or state.tracker is None:
            return constraint
        return ReasoningBudget(
            state.tracker, budget, self._closing(state.tracker.format), constraint
        )

    def grammar(self, start: PromptEnd = "free") -> Grammar:
        tokenizer = self._tokenizer if self._template else None
        return answer_grammar(self._options, self._expected, tokenizer, start)

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._template
        return self._template.tokenizer

    def _closing(self, reasoning: ReasoningFormat) -> tuple[int, ...]:
        """Return the tokens that end reasoning when its budget is spent."""
        text = reasoning.closer + reasoning.resume
        if reasoning.headers and not self._expected.calls:  # Or it may just begin to reason again.
            text += "".join(
                word.before for word in words(reasoning.headers[0]) if not word.optional
            )
        parts = self._tokenizer.split(text)
        spelled = ([p] if isinstance(p, int) else self._tokenizer.encode_midway(p) for p in parts)
        return tuple(token for ids in spelled for token in ids)

    def _prompt_state(self, prompt: Sequence[int]) -> _PromptState:
        """Examine a prompt. Its choices come one after another, so the last result is kept."""
        reasoning = self._expected.reasoning
        last = self._last
        if last is None or last.prompt != tuple(prompt):
            tracker = None
            digest = b""
            start: PromptEnd = "free"
            if self._template and reasoning:
                capabilities = self._template.compiled(self._template.tool_source).capabilities
                start = reasoning.start(self._tokenizer.decode(prompt), capabilities.before_answer)
                tracker = ReasoningTracker(reasoning, self._tokenizer, start == "inside")
            if self._expected.calls:
                digest = hashlib.sha256(np.array(prompt, "<i4").tobytes()).digest()
            self._last = last = _PromptState(tuple(prompt), tracker, start, digest)
        return last
