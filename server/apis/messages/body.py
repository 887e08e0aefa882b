"""The request of /v1/messages, and its fields in the shapes of Chat Completions."""

from itertools import groupby
from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from cpuinfer.generation.request import ChatOptions
from cpuinfer.server.apis.body import Body, option
from cpuinfer.server.apis.hosted import forced_hosted_tool
from cpuinfer.server.apis.messages.blocks import (
    TextBlocks,
    Turn,
    chat_messages,
    refuse_media_in_question,
)
from cpuinfer.server.apis.messages.tools import OneTool, Tool, ToolChoice
from cpuinfer.server.apis.parts import (
    PartsBody,
    by_type,
    chat_tools,
    message,
)
from cpuinfer.server.apis.reasoning import ReasoningBody
from cpuinfer.server.apis.unsupported import PROMPT_FIELDS, NeutralValues
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.messages import MAX_MESSAGES
from cpuinfer.text.chat.tools import MAX_TOOLS
from cpuinfer.text.chat.validation import FAIL_FAST

# Claude Code's first system block. It changes with each conversation, which would void the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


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
    system: TextBlocks | None = None
    tools: Annotated[list[Tool], FAIL_FAST] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    context_management: ContextManagement | None = None
    output_config: OutputConfig | None = None
    output_format: JsonOutputFormat | None = option("The older place of output_config.format.")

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

    def conversation(self, takes_images: bool) -> list[Json]:
        """Return the Chat Completions messages. Neighbours of one role make one turn."""
        refuse_media_in_question(self.messages, takes_images)
        texts = (_without_billing_header(block.text) for block in self.system or ())
        system = [text for text in texts if text]
        written = [message("system", system)] if system else []
        for role, turns in groupby(self._shown_turns(), lambda turn: turn.role):
            written += chat_messages(role, [block for turn in turns for block in turn.content])
        return written

    def _shown_turns(self) -> list[Turn]:
        users = (index for index, turn in enumerate(self.messages) if turn.role == "user")
        last_user = max(users, default=0)
        turns = [
            turn
            for index, turn in enumerate(self.messages)
            if turn.clear_at != "next_user_message" or index >= last_user
        ]
        # Claude Code sends a long, constant system message after its first question. Moved
        # before the question, it is a prefix that all conversations share in the cache. Claude
        # Code uses this order itself when a server refuses system messages.
        is_claude_code = self.system and self.system[0].text.startswith(_BILLING_HEADER)
        if is_claude_code and [turn.role for turn in turns[:2]] == ["user", "system"]:
            turns[:2] = [turns[1].model_copy(update={"role": "user"}), turns[0]]
        return turns

    def effort_fields(self) -> dict[str, str | None]:
        effort = self.output_config.effort if self.output_config else None
        return super().effort_fields() | {"output_config.effort": effort}

    def chat_options(self) -> ChatOptions:
        choice = self.tool_choice
        functions = []
        for tool in self.tools or ():
            if function := tool.as_function():
                functions.append(function)
            elif isinstance(choice, OneTool) and choice.name == tool.name:
                raise forced_hosted_tool(choice.name)
        return ChatOptions(
            tools=chat_tools(functions),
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
    def is_slow(self) -> bool:
        return super().is_slow or bool(self.tools)


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
