"""/v1/chat/completions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import ConfigDict

from cpuinfer.errors import RequestError
from cpuinfer.generation.events import Answer, Call, Delta, Event, Finish, Reasoning, Text, joined
from cpuinfer.generation.generation import Generation
from cpuinfer.generation.request import ChatOptions, GenerationRequest
from cpuinfer.model.batch import Token
from cpuinfer.sampling_params import Alternatives
from cpuinfer.server.apis.body import RequestBody, option
from cpuinfer.server.apis.openai import OPENAI, ChoicesWriter, finish_fields, floored
from cpuinfer.server.apis.route import Context, Route, renamed
from cpuinfer.server.apis.sampling import MaxTokens, SamplingBody
from cpuinfer.server.apis.writer import EVENT_STREAM, Writer
from cpuinfer.server.wire import Json


def routes() -> list[Route]:
    return [Route("POST", "/v1/chat/completions", chat_completions, OPENAI, ChatBody, EVENT_STREAM)]


class TemplateBody(RequestBody):
    tools: list[Any] | None = None
    add_generation_prompt: bool | None = option("Default: true, unless continuing a message.")
    continue_final_message: bool | None = option("Leave the last message open, and go on in it.")
    chat_template_kwargs: Json | None = option("Further variables for the template.")

    def options(self, **own: Any) -> ChatOptions:
        shared: dict[str, Any] = {
            "tools": self.tools,
            "continue_final_message": bool(self.continue_final_message),
            "add_generation_prompt": self.add_generation_prompt,
            "template_kwargs": self.chat_template_kwargs,
        }
        return ChatOptions(**shared | own)


class ChatBody(SamplingBody, TemplateBody):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.UNSUPPORTED,
        **dict.fromkeys(("audio", "web_search_options"), ()),
        **dict.fromkeys(("documents", "functions"), ([],)),
        **dict.fromkeys(("add_special_tokens", "echo"), (False,)),
        "function_call": ("none",),
        "modalities": (["text"],),
    }
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}]
        }
    )

    messages: list[Any]
    max_completion_tokens: MaxTokens | None = option("Wins over max_tokens.")
    logprobs: bool | None = option("Give each token's logprob.")
    top_logprobs: Alternatives | None = None
    tool_choice: Any = option("Default: auto.")
    parallel_tool_calls: bool | None = option("Allow several calls in one answer. Default: true.")

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)


def chat_completions(context: Context, body: ChatBody) -> Writer:
    """Answer a conversation, through the model's chat template."""
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    if (max_tokens := getattr(body, limit)) == 0:
        raise RequestError(f"{limit} must be at least 1.", limit)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    alternatives = (body.top_logprobs or 0) if body.logprobs else None
    with renamed(prompt="messages", max_tokens=limit, logprobs="top_logprobs"):
        request = GenerationRequest(
            prompts=[body.messages],
            params=body.params(context, 1, max_tokens=max_tokens, logprobs=alternatives),
            chat=body.options(
                tool_choice=body.tool_choice,
                parallel_tool_calls=body.parallel_tool_calls is not False,
                inline_thoughts=True,
            ),
            response_format=body.response_format,
            cache_salt=body.cache_salt,
        )
        return ChatWriter(context, body, context.prepare(request))


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody, generation: Generation) -> None:
        super().__init__(context, body, generation)
        self._with_logprobs = bool(body.logprobs)
        prompt = generation.prompts[0].request.prompt
        self._prompt_ids = {"prompt_token_ids": prompt} if self.with_ids else {}

    def whole_fields(self) -> Json:
        choices = (self._whole(index, answer) for index, answer in enumerate(self.answers))
        return {"choices": choices, **self._prompt_ids}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.first:
            role = {"index": delta.choice, "delta": {"role": "assistant", "content": ""}}
            yield {"choices": [role | self._details([], (), None)], **self._prompt_ids}
        said = self._thought(delta.events)
        if calls := _call_deltas(delta.events):
            said["tool_calls"] = calls
        if (content := joined(delta.events, Text)) or not said:
            said["content"] = content
        details = self._details([token.id for token in delta.tokens], delta.tokens, delta.finish)
        yield {"choices": [{"index": delta.choice, "delta": said, **details}]}

    def _whole(self, index: int, answer: Answer) -> Json:
        text, calls = answer.text, answer.calls
        message: Json = {"role": "assistant", "content": (text or None) if calls else text}
        message |= self._thought(answer.parts)
        if calls:
            message["tool_calls"] = [call.as_dict() for call in calls]
        details = self._details(answer.token_ids.tolist(), answer.scores, answer.finish)
        return {"index": index, "message": message, **details}

    def _thought(self, events: Sequence[Event]) -> Json:
        """Under vLLM's name and under DeepSeek's, since clients know one or the other."""
        thought = joined(events, Reasoning)
        return {"reasoning": thought, "reasoning_content": thought} if thought else {}

    def _details(self, ids: list[int], tokens: Sequence[Token], finish: Finish | None) -> Json:
        written = {"logprobs": None, **finish_fields(finish)}
        if self._with_logprobs and tokens:
            written["logprobs"] = {"content": map(self._scored, tokens)}
        if self.with_ids:
            written["token_ids"] = ids
        return written

    def _scored(self, token: Token) -> Json:
        top = [self._entry(*alternative) for alternative in token.top]
        return {**self._entry(token.id, token.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float | None) -> Json:
        data = self.tokenizer.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": floored(logprob),
            "bytes": [*data],
        }


def _call_deltas(events: Sequence[Event]) -> list[Json]:
    """One entry per call: some clients drop or duplicate an index that a chunk repeats."""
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
