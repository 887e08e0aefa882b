"""From a request to a generation that is ready to run: template, tokens, grammar and checks."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from cpuinfer.errors import FieldNames, RequestError
from cpuinfer.generation.generation import Generation, PreparedPrompt, about_prompt
from cpuinfer.generation.request import ChatOptions, Conversation, GenerationRequest
from cpuinfer.loading.registry import ChatModel
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.grammars.compiler import Grammars
from cpuinfer.text.output.plan import ReplyPlan, plan_reply, plan_text
from cpuinfer.text.output.stops import StopStrings


class Preparer:
    """Any thread may use it. Whatever a request can be refused for beforehand, it is here."""

    def __init__(self, loaded: ChatModel) -> None:
        self._loaded = loaded
        self._grammars = Grammars(loaded.tokenizer, loaded.engine.eos_ids)

    def close(self) -> None:
        self._grammars.close()

    def params(self, given: Mapping[str, Any], **fallbacks: Any) -> SamplingParams:
        """What is not given comes from the served defaults, or else from the caller's."""
        values = {"max_tokens": None, **fallbacks, **self._loaded.sampling_defaults}
        if values["max_tokens"]:
            values["max_tokens"] = min(values["max_tokens"], self._loaded.engine.max_model_len)
        return SamplingParams(**{**values, **given})

    def prepare(
        self, request: GenerationRequest, gone: threading.Event | None = None
    ) -> Generation:
        """Gives up soon after `gone` is set."""
        plan = self._plan(request)
        given, automaton = request.params, cache(StopStrings)
        prompts: list[PreparedPrompt] = []
        choices = tokens = 0
        for number, source in enumerate(request.prompts):
            if gone and gone.is_set():
                raise RequestError("The client has left.")
            params = given if isinstance(given, SamplingParams) else given[number]
            try:
                ids = self._encode(source, request, plan)
                constraint = plan.constraint(self._grammars, ids, choices + params.n, gone)
                checked = self._loaded.engine.request(
                    ids, params, cache_salt=request.cache_salt, constraint=constraint
                )
            except RequestError as error:
                raise about_prompt(error, number, len(request.prompts)) from None
            checked = replace(checked, open_ended=not plan.constrained)
            tokens += len(checked.prompt)
            if number and request.max_prompt_tokens and tokens > request.max_prompt_tokens:
                raise RequestError(
                    f"The prompts have over {request.max_prompt_tokens} tokens together; "
                    "send fewer at a time.",
                    "prompt",
                )
            if params is given and params.seed is None and len(request.prompts) > 1:
                given = replace(params, seed=checked.seed)
            numbers = range(choices, choices + params.n)
            prompts.append(PreparedPrompt(checked, automaton(params.stop), numbers))
            choices += params.n
        if request.echo:
            for prompt, source in zip(prompts, request.prompts, strict=True):
                text = source if isinstance(source, str) else None
                echoed = self._loaded.tokenizer.echo(prompt.request.prompt, text)
                prompt.echo, prompt.echo_offsets = echoed
        return Generation(prompts, plan, self._loaded.tokenizer)

    def render(
        self, messages: Conversation, chat: ChatOptions, limit: int, response_format: Any = None
    ) -> list[int]:
        """Return a conversation's token ids. More than `limit` are refused."""
        plan = self._plan_chat(chat, FieldNames(), response_format) if response_format else None
        return self._render(messages, chat, limit, plan)

    def _render(
        self, messages: Conversation, chat: ChatOptions, limit: int, plan: ReplyPlan | None
    ) -> list[int]:
        opens = chat.add_generation_prompt
        return self._loaded.template.encode(
            messages,
            tools=chat.tools,
            add_generation_prompt=not chat.continue_final_message if opens is None else opens,
            continue_final_message=chat.continue_final_message,
            kwargs=chat.template_kwargs,
            reasoning_effort=chat.reasoning_effort,
            call_or_json=bool(plan and plan.call_or_json),
            inline_reasoning=chat.inline_reasoning,
            limit=limit,
        )

    def _plan(self, request: GenerationRequest) -> ReplyPlan:
        formats = request.response_format, request.structured_outputs
        if request.chat is None:
            return plan_text(*formats, request.field_names)
        return self._plan_chat(request.chat, request.field_names, *formats)

    def _plan_chat(
        self,
        chat: ChatOptions,
        names: FieldNames,
        response_format: Any,
        structured_outputs: Any = None,
    ) -> ReplyPlan:
        return plan_reply(
            self._loaded.template,
            response_format=response_format,
            structured_outputs=structured_outputs,
            tools=chat.tools,
            tool_choice=chat.tool_choice,
            parallel_tool_calls=chat.parallel_tool_calls,
            # Not every template has a switch, so a thought that still begins is closed at once.
            thinking_budget=0 if chat.reasoning_effort == "none" else chat.thinking_budget,
            inline_reasoning=chat.inline_reasoning,
            names=names,
        )

    def _encode(self, source: Any, request: GenerationRequest, plan: ReplyPlan) -> Sequence[int]:
        limit = self._loaded.engine.max_model_len
        if request.chat is not None:
            return self._render(source, request.chat, limit, plan)
        if isinstance(source, str):
            return self._loaded.tokenizer.encode(source, request.add_special_tokens, limit)
        return source
