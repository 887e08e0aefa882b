"""The tools of Messages, and the choice among them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cpuinfer.server.apis.body import Body, option
from cpuinfer.server.apis.hosted import HostedTool
from cpuinfer.server.apis.parts import by_type
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.tools import ToolFunction, ToolName
from cpuinfer.text.chat.validation import FAIL_FAST


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _file_commands(*more: str, **properties: Json) -> Json:
    """Return the schema that the text editor and the memory tool share, with additions."""
    commands = ["view", "create", "str_replace", "insert", *more]
    shared = {
        "command": {"type": "string", "enum": commands},
        "path": _text("The file or directory."),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view: the first and last line, counted from 1.",
        },
        "file_text": _text("For create: the file's content."),
        "old_str": _text("For str_replace: text that occurs exactly once in the file."),
        "new_str": _text("For str_replace: the text to put in its place."),
        "insert_line": {"type": "integer", "description": "For insert: the line to insert after."},
    }
    return {"type": "object", "properties": shared | properties, "required": ["command"]}


_INSERT_TEXT = _text("For insert: the text to insert.")
_EDITOR = "View, create and edit text files."
_OLD_EDITOR_TEXT = _text("For str_replace: the replacement. For insert: the text to insert.")
_OLD_EDITOR = _EDITOR, _file_commands("undo_edit", new_str=_OLD_EDITOR_TEXT)
# Anthropic's models know these tools by type alone. Others need a description and a schema.
# A type is looked up with its date, and then without.
_BUILT_IN: dict[str, tuple[str, Json]] = {
    "bash": (
        "Run a command in a bash shell, whose state lasts from call to call.",
        {
            "type": "object",
            "properties": {
                "command": _text("The command to run."),
                "restart": {"type": "boolean", "description": "Start a new shell instead."},
            },
        },
    ),
    "text_editor_20241022": _OLD_EDITOR,
    "text_editor_20250124": _OLD_EDITOR,
    "text_editor_20250429": (_EDITOR, _file_commands(new_str=_OLD_EDITOR_TEXT)),
    "text_editor": (_EDITOR, _file_commands(insert_text=_INSERT_TEXT)),
    "memory": (
        "Read and write notes in files under /memories, which last between conversations.",
        _file_commands(
            "delete",
            "rename",
            insert_text=_INSERT_TEXT,
            old_path=_text("For rename: the present path."),
            new_path=_text("For rename: the new path."),
        ),
    ),
}


class ClientTool(ToolFunction):
    type: Literal["custom"] = "custom"
    parameters: Json | None = Field(None, alias="input_schema")
    input_examples: Annotated[list[Json], FAIL_FAST] | None = option("Shown in the schema.")

    @model_validator(mode="after")
    def _show_examples(self) -> Self:
        if self.input_examples:
            self.parameters = (self.parameters or {}) | {"examples": self.input_examples}
        return self

    def as_function(self) -> ToolFunction:
        return self


class AnthropicTool(HostedTool):
    """A tool that Anthropic defines. The shell, editor and memory run on the client."""

    name: ToolName | None = None
    strict: bool | None = None
    input_examples: Annotated[list[Json], FAIL_FAST] | None = None

    def as_function(self) -> ToolFunction | None:
        """Return None for a tool that is hosted, or that needs a model that sees."""
        family = self.type.rpartition("_")[0]
        known = _BUILT_IN.get(self.type) or _BUILT_IN.get(family)
        if known is None:
            return None
        description, schema = known
        return ClientTool(
            name=self.name or family or self.type,
            description=description,
            input_schema=schema,
            strict=self.strict,
            input_examples=self.input_examples,
        )


Tool = Annotated[ClientTool | AnthropicTool, by_type(ClientTool, hosted=AnthropicTool)]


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


ToolChoice = Annotated[ToolMode | OneTool, by_type(ToolMode, OneTool)]
