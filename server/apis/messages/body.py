"""The request of /v1/messages, and its fields in the shapes of Chat Completions."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from cpuinfer.generation.request import ChatOptions
from cpuinfer.server.apis.body import Body, option
from cpuinfer.server.apis.parts import (
    PartsBody,
    assistant_message,
    by_type,
    chat_tools,
    message,
    text_as,
)
from cpuinfer.server.apis.reasoning import ReasoningBody
from cpuinfer.server.apis.unsupported import MESSAGE_FIELDS, PROMPT_FIELDS, NeutralValues
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.messages import MAX_MESSAGES
from cpuinfer.text.chat.tools import MAX_TOOLS, ToolFunction
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Call, Event, Reasoning, Text


class TextBlock(Body):
    type: Literal["text"]
    text: str

    def as_part(self) -> Event:
        return Text(self.text)


_Text = Annotated[TextBlock, by_type(TextBlock)]
_Texts = Annotated[list[_Text], FAIL_FAST, text_as(_Text, "text")]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def as_part(self) -> Event:
        return Reasoning(self.thinking)


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def as_part(self) -> Event:
        return Call(0, json.dumps(self.input), self.id, self.name)


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts | None = None
    is_error: bool | None = option("Puts `Error: ` before the content.")


_Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(TextBlock, ThinkingBlock, ToolUseBlock, ToolResultBlock),
]
_BLOCKS_OF = {
    "system": TextBlock,
    "user": TextBlock | ToolResultBlock,
    "assistant": TextBlock | ThinkingBlock | ToolUseBlock,
}


class Turn(Body):
    UNSUPPORTED: ClassVar[NeutralValues] = {**MESSAGE_FIELDS, "output_config": ({},)}

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], FAIL_FAST, text_as(_Block, "text")]
    clear_at: Literal["next_user_message", "never"] | None = option("When it leaves the prompt.")

    @model_validator(mode="after")
    def _blocks_suit_role(self) -> Self:
        for block in self.content:
            if not isinstance(block, _BLOCKS_OF[self.role]):
                raise ValueError(f"the role {self.role} cannot have a {block.type} block")
        return self


class ClientTool(ToolFunction):
    type: Literal["custom"] = "custom"
    parameters: Json | None = Field(None, alias="input_schema")
    input_examples: Annotated[list[Json], FAIL_FAST] | None = option("Shown in the schema.")

    @model_validator(mode="after")
    def _show_examples(self) -> Self:
        if self.input_examples:
            self.parameters = (self.parameters or {}) | {"examples": self.input_examples}
        return self


class ToolMode(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str:
        return "required" if self.type == "any" else self.type


class OneTool(Body):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> Json:
        return {"function": {"name": self.name}}


class JsonOutputFormat(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    UNSUPPORTED: ClassVar[NeutralValues] = {"task_budget": ()}

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: JsonOutputFormat | None = option("Enforced while decoding.")


class ClearThinking(Body):
    """An edit that needs no work: the chat template decides which earlier reasoning is shown."""

    type: Literal["clear_thinking_20251015"]


class ContextManagement(Body):
    edits: Annotated[list[Annotated[ClearThinking, by_type(ClearThinking)]], FAIL_FAST] | None = (
        None
    )


class ConversationBody(ReasoningBody):
    UNSUPPORTED: ClassVar[NeutralValues] = PROMPT_FIELDS
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}]
        }
    )

    messages: Annotated[list[Turn], FAIL_FAST] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: _Texts | None = None
    tools: Annotated[list[Annotated[ClientTool, by_type(ClientTool)]], FAIL_FAST] | None = Field(
        None, max_length=MAX_TOOLS
    )
    tool_choice: Annotated[ToolMode | OneTool, by_type(ToolMode, OneTool)] | None = None
    context_management: ContextManagement | None = None
    output_config: OutputConfig | None = None
    output_format: JsonOutputFormat | None = option("The older place of output_config.format.")
    chat_template_kwargs: Json | None = option("Further variables for the template.")

    def formats(self) -> dict[str, Json]:
        """Return the answer's format, if any, under the name of its field. It is always strict."""
        newer = self.output_config and self.output_config.format
        asked = newer or self.output_format
        if not asked:
            return {}
        name = "output_config.format" if newer else "output_format"
        return {
            name: {"type": asked.type, "json_schema": {"schema": asked.definition, "strict": True}}
        }

    def conversation(self) -> list[Json]:
        """Return the Chat Completions messages. Neighbours of one role make one turn."""
        system = [block.text for block in self.system or () if block.text]
        written = [message("system", system)] if system else []
        last_user = max(
            (i for i, turn in enumerate(self.messages) if turn.role == "user"), default=0
        )
        shown = (
            turn
            for index, turn in enumerate(self.messages)
            if turn.clear_at != "next_user_message" or index >= last_user
        )
        for role, turns in groupby(shown, lambda turn: turn.role):
            written += _messages(role, [block for turn in turns for block in turn.content])
        return written

    def effort_fields(self) -> dict[str, str | None]:
        effort = self.output_config.effort if self.output_config else None
        return super().effort_fields() | {"output_config.effort": effort}

    def chat_options(self) -> ChatOptions:
        choice = self.tool_choice
        return ChatOptions(
            tools=chat_tools(self.tools),
            tool_choice=choice.for_chat() if choice else None,
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
            continue_final_message=self.messages[-1].role == "assistant",
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.effort(),
            thinking_budget=self.budget(),
        )


class MessagesBody(PartsBody, ConversationBody):
    UNSUPPORTED: ClassVar[NeutralValues] = PartsBody.UNSUPPORTED

    @model_validator(mode="after")
    def _fill_shared_fields(self) -> Self:
        for name, asked in self.formats().items():
            self.set_format(name, asked)
        return self

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)


def _messages(role: str, blocks: list[Any]) -> Iterator[Json]:
    if role == "assistant":
        yield assistant_message([block.as_part() for block in blocks])
        return
    # Templates want the results straight after their calls.
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        texts = [block.text for block in result.content or ()] or [""]
        if result.is_error:  # No template has a place for it.
            texts[0] = f"Error: {texts[0]}"
        yield message("tool", texts, tool_call_id=result.tool_use_id)
    if len(results) < len(blocks) or not blocks:
        yield message(role, [block.text for block in blocks if isinstance(block, TextBlock)])
