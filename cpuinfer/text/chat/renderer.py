"""Renders conversations with one compiled chat template."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.text.chat.capabilities import TemplateCapabilities, Tools
from cpuinfer.text.chat.dates import date_variables
from cpuinfer.text.chat.effort import template_levels
from cpuinfer.text.chat.escaping import Escaper
from cpuinfer.text.chat.images import render_images
from cpuinfer.text.chat.messages import content_texts
from cpuinfer.text.chat.results import ResultPairer
from cpuinfer.text.chat.tool_fallback import RESULT, ToolFallback
from cpuinfer.text.chat.tool_schemas import fit_tools
from cpuinfer.text.chat.turns import TurnFitter
from cpuinfer.text.grammars.keywords import JsonObject
from cpuinfer.text.output.formats import OutputFormat
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

_QUESTION = {"role": "user", "content": "Q"}


class Renderer:
    """A compiled template, with the escaping and fitting that its messages need.

    `defaults` are the server's variables for the template, which are not escaped.
    """

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        output_format: OutputFormat,
        defaults: Mapping[str, Any],
        eos_ids: Collection[int],
    ) -> None:
        from cpuinfer.text.chat.sandbox import compile_template

        try:
            self._template = compile_template(source)
        except Exception as error:
            raise RequestError(
                f"The chat template does not compile: {_one_line(str(error))}", "messages"
            ) from None
        self._source = source
        self._reasoning_format = output_format.reasoning
        self._defaults = {**tokenizer.named, "documents": None, **defaults}
        self.capabilities = TemplateCapabilities(self._probe)
        self.fallback = ToolFallback(self.capabilities, output_format.calls)
        self._results = ResultPairer(self._trial_prompt, self.capabilities.one_call)
        self._turns = TurnFitter(
            lambda chat, tools: self._trial_prompt(self._results.pair(chat), tools), self.fallback
        )

        calls = self.fallback.call_format
        reasoning = output_format.reasoning
        call_text = calls.markers if calls else ""
        reasoning_text = reasoning.markers if reasoning else ""
        plain, with_results = self.capabilities.sample_prompts()
        self.escaper = Escaper(
            tokenizer, source + with_results + call_text + reasoning_text + RESULT
        )

        find = self.escaper.markers.findall
        turns = set(find(plain)) | (set(find(with_results + RESULT)) - set(find(call_text)))
        if reasoning and not reasoning.is_message:  # Otherwise reasoning is a turn of its own.
            turns -= set(find(reasoning_text))
        ends = [name for name, token in tokenizer.added.items() if token in eos_ids]
        framing = [tokenizer.named.get(name, "") for name in ("bos_token", "eos_token")]
        self._turn_markers = turns.union(ends, framing)

    @cached_property
    def effort_levels(self) -> list[str]:
        def renders(level: str) -> bool:
            return self.capabilities.prompt([_QUESTION], None, reasoning_effort=level) is not None

        return template_levels(self._source, renders)

    def fit_tools(self, tools: Tools) -> Tools:
        """Return the tools, with schemas that the template can write."""
        if not self.capabilities.shows_tools:
            return tools
        return fit_tools(tools, lambda some: self.capabilities.prompt([_QUESTION], some))

    def escape(
        self, message: JsonObject, inline_reasoning: bool, continued: bool = False
    ) -> JsonObject:
        """Return an escaped copy of a message.

        A system message, or one that is `continued`, keeps the markers that mark no turn.
        """
        escaped: JsonObject = self.escaper.escape(message | {"content": ""})
        texts = content_texts(message)
        if continued or message["role"] == "system":
            texts = [self.escaper.escape_only(text, self._turn_markers) for text in texts]
        elif message["role"] == "assistant" and "reasoning" not in message:
            texts = [
                self._escape_answer(texts[0], inline_reasoning),
                *self.escaper.escape(texts[1:]),
            ]
        else:
            texts = self.escaper.escape(texts)
        return escaped | {"content": texts[0] if isinstance(message["content"], str) else texts}

    def render(
        self,
        chat: list[JsonObject],
        tools: Tools,
        kwargs: Mapping[str, Any],
        add_generation_prompt: bool,
        image_marker: str | None = None,
    ) -> str:
        """Fit escaped messages and tools to the template, and return its output."""
        variables = self._variables(kwargs)

        def render(messages: list[JsonObject]) -> str:
            return self._template.render(
                variables,
                messages=messages,
                tools=self.capabilities.tools(tools),
                add_generation_prompt=add_generation_prompt,
            )

        try:
            chat = self._turns.fit(self._results.pair(chat), bool(tools))
            chat, tools = self.fallback.apply(chat, tools)
            messages = self.capabilities.messages(chat)
            return (
                render_images(render, messages, image_marker) if image_marker else render(messages)
            )
        except Exception as error:  # A template is a program, and may raise anything.
            cause = _one_line(self.escaper.unescape(str(error))) or type(error).__name__
            raise RequestError(
                f"The chat template refused the messages: {cause}", "messages"
            ) from None

    def _variables(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {**self._defaults, **kwargs}
        return date_variables(given, self._source) | given

    def _trial_prompt(self, chat: list[JsonObject], tools: Tools) -> str | None:
        return self.capabilities.prompt(*self.fallback.apply(chat, tools))

    def _probe(self, chat: list[JsonObject], tools: Tools, kwargs: Mapping[str, Any]) -> str:
        variables = {"add_generation_prompt": True, **self._variables(kwargs)}
        return self._template.render(variables, messages=chat, tools=tools)

    def _escape_answer(self, text: str, inline_reasoning: bool) -> str:
        """Escape an answer, but for the markers of the reasoning that it begins with.

        Templates look for them, to leave earlier reasoning out.
        """
        escape = self.escaper.escape
        form = self._reasoning_format
        if form is None or form.is_message or form.closer not in text:
            return escape(text)
        reasoning, closer, answer = text.partition(form.closer)
        if reasoning.lstrip().startswith(form.opener):
            space, opener, reasoning = reasoning.partition(form.opener)
            return space + opener + escape(reasoning) + closer + escape(answer)
        if inline_reasoning:  # The prompt had opened it.
            return escape(reasoning) + closer + escape(answer)
        return escape(text)


def _one_line(message: str) -> str:
    return " ".join(message.split())[:500].encode(errors="replace").decode()
