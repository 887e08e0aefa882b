"""OpenAI's Chat Completions API."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, cast

from pydantic import ConfigDict, SkipValidation

from cpuinfer.errors import FieldNames, RequestError
from cpuinfer.generation.deltas import Answer, Delta, Finish
from cpuinfer.generation.generation import Generation
from cpuinfer.generation.request import ChatOptions
from cpuinfer.model.run.batch import Token
from cpuinfer.sampling_params import Alternatives, expects
from cpuinfer.server.apis.body import option
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.errors import client_params
from cpuinfer.server.apis.hosted import forced_hosted_tool, is_hosted_tool
from cpuinfer.server.apis.openai import (
    OPENAI,
    ChoicesBody,
    ChoicesWriter,
    finish_fields,
    logprob_entry,
)
from cpuinfer.server.apis.reasoning import ReasoningBody
from cpuinfer.server.apis.route import Route
from cpuinfer.server.apis.sampling import MaxTokens
from cpuinfer.server.apis.writer import EVENT_STREAM, Writer
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.messages import Message
from cpuinfer.text.chat.tools import Tool, ToolChoice
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Call, Event, Reasoning, Text, joined

# `cpuinfer.text` checks what is declared with SkipValidation, and needs it as it was sent.
ChatMessages = SkipValidation[list[Message]]
_FUNCTION_CALL_ID = "function0"


def routes() -> list[Route]:
    return [Route("POST", "/v1/chat/completions", chat_completions, OPENAI, ChatBody, EVENT_STREAM)]


class TemplateBody(ReasoningBody):
    tools: SkipValidation[list[Tool] | None] = None
    add_generation_prompt: bool | None = option("Default: true, unless continuing a message.")
    continue_final_message: bool | None = option("Leave the last message open, and go on in it.")

    def template_options(self) -> ChatOptions:
        return ChatOptions(
            tools=_without_hosted(self.tools),
            continue_final_message=bool(self.continue_final_message),
            add_generation_prompt=self.add_generation_prompt,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.effort(),
            thinking_budget=self.budget(),
        )


class ChatBody(ChoicesBody, TemplateBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}]
        }
    )

    messages: ChatMessages
    max_completion_tokens: MaxTokens | None = option("Wins over max_tokens.")
    logprobs: bool | None = option("Give each token's logprob.")
    top_logprobs: Alternatives | None = None
    tool_choice: SkipValidation[ToolChoice | None] = option("Default: auto.")
    parallel_tool_calls: bool | None = option("Allow several calls in one answer. Default: true.")
    include_reasoning: bool | None = option("Give the reasoning. Default: true.")
    separate_reasoning: bool | None = option("False leaves reasoning in the content.")
    functions: Annotated[list[Json], FAIL_FAST] | None = option("The older form of tools.")
    function_call: Annotated[str | Json | None, expects("none, auto or an object")] = None

    @property
    def is_slow(self) -> bool:
        return super().is_slow or bool(self.tools or self.functions)

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions or self.function_call) and not self.tools

    def field_names(self) -> FieldNames:
        names = super().field_names()
        names.update(prompt="messages", logprobs="top_logprobs")
        if self.max_completion_tokens is not None:
            names.update(max_tokens="max_completion_tokens")
        if self.uses_functions:
            names.update(tools="functions", tool_choice="function_call")
        return names

    def chat_options(self) -> ChatOptions:
        if (self.functions or self.function_call not in (None, "auto")) and self.tools:
            name = "functions" if self.functions else "function_call"
            raise RequestError(f"{name} cannot be combined with tools.", name)
        if self.functions and self.tool_choice not in (None, "auto"):
            raise RequestError("tool_choice cannot be combined with functions.", "tool_choice")
        options = replace(
            self.template_options(),
            tool_choice=_choice_without_hosted(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            inline_reasoning=self.separate_reasoning is False,
        )
        if not self.uses_functions:
            return options
        choice = self.function_call
        return replace(
            options,
            tools=[{"type": "function", "function": each} for each in self.functions or ()],
            tool_choice={"function": choice} if isinstance(choice, dict) else choice,
            parallel_tool_calls=False,
        )


def chat_completions(context: Context, body: ChatBody) -> Writer:
    """Answer a conversation, through the model's chat template."""
    names = body.field_names()
    max_tokens = getattr(body, names["max_tokens"])
    if max_tokens == 0:
        raise RequestError(f"{names['max_tokens']} must be at least 1.", names["max_tokens"])
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    alternatives = (body.top_logprobs or 0) if body.logprobs else None
    messages = cast(Any, body.messages)
    if isinstance(messages, list):
        messages = list(map(_upgrade_function_message, messages))
    with client_params(names):
        params = body.params(
            context,
            1,
            max_tokens=max_tokens,
            logprobs=alternatives,
            prompt_logprobs=body.prompt_logprobs,
        )
        request = body.generation_request(context, [messages], params, chat=body.chat_options())
        return ChatWriter(context, body, context.preparer.prepare(request, context.gone))


def _without_hosted(tools: Any) -> Any:
    if not isinstance(tools, list) or not any(map(is_hosted_tool, tools)):
        return tools
    return [tool for tool in tools if not is_hosted_tool(tool)] or None


def _choice_without_hosted(choice: Any) -> Any:
    if is_hosted_tool(choice):
        raise forced_hosted_tool(choice["type"])
    subset = choice.get("allowed_tools") if isinstance(choice, dict) else None
    if isinstance(subset, dict) and isinstance(subset.get("tools"), list):
        return choice | {
            "allowed_tools": subset | {"tools": _without_hosted(subset["tools"]) or []}
        }
    return choice


def _upgrade_function_message(message: Any) -> Any:
    """Rewrite `function_call` and the role `function`, which came before tools."""
    if isinstance(message, dict) and message.get("role") == "function":
        result = message.get("content") or ""
        return message | {"role": "tool", "tool_call_id": _FUNCTION_CALL_ID, "content": result}
    if isinstance(message, dict) and message.get("function_call"):
        call = {"id": _FUNCTION_CALL_ID, "type": "function", "function": message["function_call"]}
        return message | {"function_call": None, "tool_calls": message.get("tool_calls") or [call]}
    return message


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody, generation: Generation) -> None:
        super().__init__(context, body, generation)
        self._with_logprobs = bool(body.logprobs)
        self._as_function = body.uses_functions
        excluded = body.include_reasoning is False or (body.reasoning and body.reasoning.exclude)
        self._with_reasoning = not excluded
        prompt = generation.prompts[0].request.prompt
        self._prompt_ids = {"prompt_token_ids": prompt} if self.with_ids else {}

    def whole_fields(self) -> Json:
        choices = (self._whole(index, answer) for index, answer in enumerate(self.answers))
        scores = self.prompt_logprobs(self.generation.prompts[0])
        return {"choices": choices, **self._prompt_ids, **scores}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.first:
            role = {"index": delta.choice, "delta": {"role": "assistant", "content": ""}}
            yield {"choices": [role | self._details([], (), None)], **self._prompt_ids}
        message = self._reasoning(delta.events) | self._calls(_call_deltas(delta.events))
        content = joined(delta.events, Text)
        if content or not message:
            message["content"] = content
        details = self._details([token.id for token in delta.tokens], delta.tokens, delta.finish)
        yield {"choices": [{"index": delta.choice, "delta": message, **details}]}

    def _whole(self, index: int, answer: Answer) -> Json:
        text, calls = answer.text, answer.calls
        message: Json = {"role": "assistant", "content": (text or None) if calls else text}
        message |= self._reasoning(answer.parts) | self._calls([call.as_dict() for call in calls])
        details = self._details(answer.token_ids.tolist(), answer.scores, answer.finish)
        return {"index": index, "message": message, **details}

    def _reasoning(self, events: Sequence[Event]) -> Json:
        """Write reasoning under vLLM's name and DeepSeek's, since clients know only one."""
        text = joined(events, Reasoning) if self._with_reasoning else ""
        return {"reasoning": text, "reasoning_content": text} if text else {}

    def _calls(self, calls: list[Json]) -> Json:
        if calls and self._as_function:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls} if calls else {}

    def _details(self, ids: list[int], tokens: Sequence[Token], finish: Finish | None) -> Json:
        written = {"logprobs": None, **finish_fields(finish)}
        if self._as_function and written["finish_reason"] == "tool_calls":
            written["finish_reason"] = "function_call"
        if self._with_logprobs and tokens:
            written["logprobs"] = {
                "content": (
                    logprob_entry(self.tokenizer, each, self.tokens_as_ids) for each in tokens
                )
            }
        if self.with_ids:
            written["token_ids"] = ids
        return written


def _call_deltas(events: Sequence[Event]) -> list[Json]:
    """Merge events into one entry per call: some clients mishandle an index that repeats."""
    calls: dict[int, Json] = {}
    for event in events:
        if not isinstance(event, Call):
            continue
        if event.name is not None:
            calls[event.index] = {"index": event.index, **event.as_dict()}
        else:
            more = {"index": event.index, "function": {"arguments": ""}}
            calls.setdefault(event.index, more)["function"]["arguments"] += event.text
    return list(calls.values())
