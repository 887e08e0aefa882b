"""The tools of Responses. The model sees each one that the client runs as a plain function."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from cpuinfer.server.apis.body import Body, option
from cpuinfer.server.apis.hosted import HostedTool
from cpuinfer.server.apis.parts import by_type, parse_arguments
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.tools import MAX_TOOLS, ToolFunction, ToolName
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Call

TOOL_SEARCH = "tool_search"


def function_name(namespace: str | None, name: str) -> str:
    """Return the name that the model uses. Not every call format can hold a dot."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def free_text_arguments(text: str) -> str:
    """Write a custom tool's input as the arguments of its function."""
    return json.dumps({"input": text}, ensure_ascii=False)


class FunctionTool(ToolFunction):
    type: Literal["function"]

    def as_function(self) -> ToolFunction:
        return self


class FreeText(Body):
    type: Literal["text"]


class InputGrammar(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str = Field(description="Shown to the model, and not enforced.")


class CustomTool(Body):
    """A tool that takes free text. Chat templates have no such calls, so it is one argument."""

    UNSUPPORTED: ClassVar = {"parameters": ({},)}

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Annotated[FreeText | InputGrammar, by_type(FreeText, InputGrammar)] | None = None

    def as_function(self) -> ToolFunction:
        about = "The tool's whole input, as plain text."
        if isinstance(self.format, InputGrammar):
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {"input": {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return ToolFunction(
            name=self.name, description=self.description, parameters=parameters, strict=None
        )


_Member = Annotated[FunctionTool | CustomTool, by_type(FunctionTool, CustomTool)]


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[_Member], FAIL_FAST] = Field(max_length=MAX_TOOLS)


class ToolSearch(Body):
    """A search for more tools. It is a hosted tool unless the client runs it."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: Json | None = None

    def as_function(self) -> ToolFunction:
        return ToolFunction.model_construct(
            name=TOOL_SEARCH, description=self.description, parameters=self.parameters
        )


Tool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | ToolSearch | HostedTool,
    by_type(FunctionTool, CustomTool, NamespaceTool, ToolSearch, hosted=HostedTool),
]
Tools = Annotated[list[Tool], FAIL_FAST, Field(max_length=MAX_TOOLS)]


def is_hosted(tool: Tool) -> bool:
    if isinstance(tool, ToolSearch):
        return tool.execution != "client"
    return isinstance(tool, HostedTool)


class Offered(NamedTuple):
    """A tool of the client's, with the function that stands for it in the prompt."""

    function: ToolFunction
    tool: FunctionTool | CustomTool | ToolSearch
    namespace: str | None = None


def offered_tools(tools: Iterable[Tool]) -> Iterator[Offered]:
    """Flatten namespaces, and leave hosted tools out."""
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            yield from _members(tool)
        elif not isinstance(tool, HostedTool) and not is_hosted(tool):
            yield Offered(tool.as_function(), tool)


def _members(namespace: NamespaceTool) -> Iterator[Offered]:
    """Yield a namespace's tools. Its description may be long, so only the first has it."""
    about = namespace.description and f"About all {namespace.name} tools: {namespace.description}"
    for tool in namespace.tools:
        function = tool.as_function()
        changes = {
            "name": function_name(namespace.name, tool.name),
            "description": "\n\n".join(filter(None, (about, function.description))) or None,
        }
        yield Offered(function.model_copy(update=changes), tool, namespace.name)
        about = ""


def call_item(call: Call, offered: Offered | None) -> Json:
    """Write a call as the kind of output item that its tool expects."""
    tool = offered.tool if offered else None
    if isinstance(tool, ToolSearch):
        return {
            "type": "tool_search_call",
            "call_id": call.id,
            "execution": "client",
            "arguments": parse_arguments(call.text, cut=True) or {},
        }
    item: Json = {"call_id": call.id, "name": tool.name if tool else call.name}
    if offered and offered.namespace:
        item["namespace"] = offered.namespace
    if isinstance(tool, CustomTool):
        return {"type": "custom_tool_call", **item, "input": _free_text(call.text)}
    return {"type": "function_call", **item, "arguments": call.text}


def _free_text(arguments: str) -> str:
    """Return a lone string argument, whatever the model named it. Anything else goes on whole."""
    parsed = parse_arguments(arguments, cut="trailing-strings")
    if parsed is None:
        return arguments
    values = list(parsed.values()) or [""]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


class NamedChoice(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = option("The tool's, if it is in one.")

    def for_chat(self) -> Json:
        return {"function": {"name": function_name(self.namespace, self.name)}}


_Allowed = Annotated[NamedChoice | HostedTool, by_type(NamedChoice, hosted=HostedTool)]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Allowed], FAIL_FAST]

    def for_chat(self) -> Json:
        tools = [tool.for_chat() for tool in self.tools if isinstance(tool, NamedChoice)]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


class ModeChoice(Body):
    """A choice that is sent as its `type` alone."""

    type: Literal["none", "auto", "required"]

    def for_chat(self) -> str:
        return self.type


ToolChoice = Annotated[
    NamedChoice | AllowedChoice | ModeChoice,
    by_type(NamedChoice, AllowedChoice, ModeChoice),
    BeforeValidator(
        lambda sent: {"type": sent} if isinstance(sent, str) else sent,
        json_schema_input_type=Literal["none", "auto", "required"] | NamedChoice | AllowedChoice,
    ),
]
