"""The request of /v1/responses, and its fields in the shapes of Chat Completions."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from cpuinfer.errors import FieldNames
from cpuinfer.generation.request import ChatOptions
from cpuinfer.sampling_params import Alternatives
from cpuinfer.server.apis.body import Body, Texts, option
from cpuinfer.server.apis.parts import PartsBody, by_type, chat_tools, text_as
from cpuinfer.server.apis.responses.items import Item, added_tools
from cpuinfer.server.apis.responses.tools import (
    ModeChoice,
    Offered,
    ToolChoice,
    Tools,
    is_hosted,
    offered_tools,
)
from cpuinfer.server.apis.unsupported import NeutralValues
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.messages import MAX_MESSAGES
from cpuinfer.text.chat.validation import FAIL_FAST

_VERBOSITY: dict[str | None, str] = {"low": "Keep your answers brief.", "high": "Answer in detail."}

_Input = Annotated[
    list[Item], FAIL_FAST, Field(max_length=MAX_MESSAGES), text_as(Item, "content", role="user")
]


class PlainFormat(Body):
    UNSUPPORTED: ClassVar[NeutralValues] = {"schema": (), "json_schema": ()}

    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "answer"
    definition: Json = Field(alias="schema")
    strict: bool | None = option("Refuse what cannot be enforced.")


class TextOptions(Body):
    verbosity: Literal["low", "medium", "high"] | None = option("Told to the model, if not medium.")
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat, SchemaFormat)] | None = None


class ResponsesBody(PartsBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 8}]}
    )

    input: _Input | None = None
    instructions: str | None = option("A system message, for this response alone.")
    previous_response_id: str | None = option("Go on from a stored response.")
    store: bool | None = option("Keep the response in memory. Default: true.")
    max_output_tokens: int | None = option("Default: the rest of the context.", ge=1)
    tools: Tools | None = None
    tool_choice: ToolChoice | None = option("Default: auto.")
    parallel_tool_calls: bool | None = option("Allow several calls in one answer. Default: true.")
    text: TextOptions | None = None
    include: Texts | None = option("Only message.output_text.logprobs adds anything.")
    top_logprobs: Alternatives | None = None
    metadata: Annotated[dict[str, str], FAIL_FAST] | None = option("Given back.", max_length=16)

    @model_validator(mode="after")
    def _fill_shared_fields(self) -> Self:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        asked = self._format()
        if asked["type"] != "text":
            self.set_format("text.format", {"type": asked["type"], "json_schema": asked})
        return self

    @property
    def alternatives(self) -> int | None:
        """The number of alternatives for each token; None without logprobs."""
        included = "message.output_text.logprobs" in (self.include or ())
        return self.top_logprobs or (0 if included else None)

    @property
    def is_slow(self) -> bool:
        """Whether preparing may take long. What comes from the store is not in its size."""
        refers = any(item.type == "item_reference" for item in self.input or ())
        tools = self.tools or added_tools(self.input or ())
        return super().is_slow or bool(tools or self.previous_response_id or refers)

    def offered(self) -> list[Offered]:
        """Return the tools that the model may call: those in `tools`, then those the input adds."""
        listed = list(offered_tools(self.tools or ()))
        added = {each.function.name: each for each in offered_tools(added_tools(self.input or ()))}
        for each in listed:
            added.pop(each.function.name, None)
        return [*listed, *added.values()]

    def system_texts(self) -> list[str]:
        """Return what this request puts in the system message, for this response alone."""
        verbosity = _VERBOSITY.get(self.text.verbosity) if self.text else None
        return [text for text in (self.instructions, verbosity) if text]

    def field_names(self) -> FieldNames:
        names = super().field_names()
        names.update(prompt="input", messages="input", max_tokens="max_output_tokens")
        return names

    def chat_options(self) -> ChatOptions:
        return ChatOptions(
            tools=chat_tools(each.function for each in self.offered()),
            tool_choice=self.tool_choice.for_chat() if self.tool_choice else None,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.effort(),
            thinking_budget=self.budget(),
        )

    def repeated(self) -> Json:
        """Return the fields that a response repeats."""
        choice = self.tool_choice or ModeChoice(type="auto")
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": self.previous_response_id,
            "reasoning": {"effort": self.effort(), "summary": None},
            "store": self.store is not False,
            "text": {"format": self._format()},
            "tool_choice": choice.type
            if isinstance(choice, ModeChoice)
            else choice.model_dump(exclude_none=True),
            "tools": [tool.model_dump() for tool in self.tools or () if not is_hosted(tool)],
            "top_logprobs": self.top_logprobs or 0,
            "truncation": "disabled",
        }

    def _format(self) -> Json:
        asked = self.text.format if self.text else None
        return asked.model_dump(by_alias=True) if asked else {"type": "text"}
