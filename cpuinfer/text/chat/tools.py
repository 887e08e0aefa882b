"""The options of a request that shape its reply: tools, and formats for the content."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    InstanceOf,
    StrictBool,
    StrictInt,
    StrictStr,
    field_validator,
    model_validator,
)

from cpuinfer.errors import FieldNames, RequestError
from cpuinfer.sampling_params import expects
from cpuinfer.text.chat.validation import FAIL_FAST, RequestFields
from cpuinfer.text.grammars.keywords import JsonObject, keywords

MAX_TOOLS = 512
MAX_CHOICES = 10_000
MAX_GRAMMAR_CHARACTERS = 100_000  # Of a grammar or regular expression.


def _tool_name(name: str) -> str:
    if not re.fullmatch(r"[\w.:/-]{1,256}", name):
        raise ValueError("must be 1 to 256 letters, digits or _-.:/")
    return name


ToolName = Annotated[StrictStr, AfterValidator(_tool_name)]


class ToolFunction(RequestFields):
    name: ToolName
    description: StrictStr | None = None
    parameters: JsonObject | None = Field(None, description="A JSON schema for the arguments.")
    strict: StrictBool | None = Field(None, description="Hold every call to the whole schema.")

    @model_validator(mode="before")
    @classmethod
    def _has_no_misnamed_schema(cls, sent: Any) -> Any:
        expected = cls.model_fields["parameters"].alias or "parameters"
        if isinstance(sent, dict) and not sent.get(expected):
            for name in ("parameters", "input_schema", "inputSchema"):
                if sent.get(name):
                    raise ValueError(f"must have its schema in `{expected}`, not in `{name}`")
        return sent

    @field_validator("parameters")
    @classmethod
    def _is_an_object(cls, schema: JsonObject | None) -> JsonObject | None:
        if schema and schema.get("type") not in ("object", ["object"], None):
            raise ValueError("must be the schema of an object")
        return schema

    @property
    def arguments(self) -> JsonObject:
        """The schema of the arguments. Only a tool that lists no parameters takes none."""
        schema = {key: value for key, value in (self.parameters or {}).items() if value is not None}
        described = schema.keys() & {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
        if not schema or (schema.get("properties") == {} and not described):
            schema.setdefault("additionalProperties", bool(schema.get("required")))
        return schema | {"type": "object"}


class Tool(RequestFields):
    type: Literal["function"] | None = None
    function: ToolFunction
    strict: StrictBool | None = Field(None, description="As if it were in `function`.")

    @model_validator(mode="after")
    def _pass_on_strict(self) -> Self:
        if self.strict:
            self.function.strict = True
        return self


class FunctionName(RequestFields):
    name: StrictStr


class NamedTool(RequestFields):
    type: Literal["function"] | None = None
    function: FunctionName


class ToolSubset(RequestFields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], FAIL_FAST]


class AllowedTools(RequestFields):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool | AllowedTools | None,
    expects(
        '"none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
        '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
    ),
]


class JsonSchema(RequestFields):
    name: StrictStr | None = None
    definition: JsonObject | None = Field(None, alias="schema", description="Default: any object.")
    strict: StrictBool | None = Field(None, description="Refuse what cannot be enforced.")

    @model_validator(mode="before")
    @classmethod
    def _is_no_bare_schema(cls, sent: Any) -> Any:
        if isinstance(sent, dict) and sent.get("schema") is None and keywords(sent) - {"type"}:
            raise ValueError("must have the schema in `schema`")
        return sent


class ResponseFormat(RequestFields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: JsonObject | None = Field(
        None, alias="schema", description="As llama.cpp takes it."
    )
    strict: StrictBool | None = Field(None, description="As if it were in `json_schema`.")

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise ValueError("must have `json_schema`")
        if self.type == "text" and (
            self.definition or (self.json_schema and self.json_schema.definition)
        ):
            raise ValueError("must have the type json_schema, since it has a schema")
        return self


class StructuredOutputs(RequestFields):
    """vLLM's constraint on the content: exactly one of these."""

    model_config = ConfigDict(extra="forbid")

    definition: Annotated[JsonObject | None, expects("a JSON schema")] = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: StrictStr | None = Field(None, max_length=MAX_GRAMMAR_CHARACTERS)
    choice: Annotated[list[StrictStr], FAIL_FAST] | None = Field(
        None, min_length=1, max_length=MAX_CHOICES
    )
    grammar: StrictStr | None = Field(
        None, max_length=MAX_GRAMMAR_CHARACTERS, description="GBNF or Lark."
    )

    @model_validator(mode="before")
    @classmethod
    def _as_vllm_takes_it(cls, sent: Any) -> Any:
        if not isinstance(sent, dict):
            return sent
        given = {key: value for key, value in sent.items() if value is not None}
        if isinstance(given.get("json"), str):
            try:
                given["json"] = json.loads(given["json"])
            except (ValueError, RecursionError):
                raise ValueError("`json` must be a JSON schema") from None
        return {key: value for key, value in given.items() if value is not False}

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if len(self.model_fields_set) > 1:
            raise ValueError("must have only one of json, json_object, regex, choice and grammar")
        return self


class ReplyOptions(RequestFields):
    tools: Annotated[list[Tool], FAIL_FAST] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    thinking_budget: StrictInt | None = Field(None, ge=0)
    names: InstanceOf[FieldNames] = Field(default_factory=FieldNames)

    @property
    def content_param(self) -> str | None:
        """The field that shapes the content, if one does."""
        formatted = self.response_format and self.response_format.type != "text"
        if not (self.structured_outputs and self.structured_outputs.model_fields_set):
            return self.names["response_format"] if formatted else None
        param = self.names["structured_outputs"]
        if formatted:
            message = f"Give `{self.names['response_format']}` or `{param}`, not both."
            raise RequestError(message, param)
        return param

    @property
    def wants_json(self) -> bool:
        asked = self.structured_outputs
        other = asked and asked.model_fields_set & {"regex", "choice", "grammar"}
        return self.content_param is not None and not other

    def content_schema(self) -> tuple[JsonObject, bool]:
        """Return the content's JSON schema, and whether what cannot be enforced is an error.

        Only OpenAI's `json_schema` is lenient by default, since only it has a `strict` to set.
        """
        if self.structured_outputs and self.structured_outputs.definition is not None:
            return self.structured_outputs.definition, True
        asked = self.response_format
        if asked and asked.json_schema and asked.json_schema.definition is not None:
            return asked.json_schema.definition, bool(asked.json_schema.strict or asked.strict)
        if asked and asked.definition is not None:
            return asked.definition, asked.strict is not False
        return {"type": "object"}, False

    def callable(self) -> tuple[str, dict[str, ToolFunction]]:
        """Return the mode (auto, required or named), and the tools that may be called."""
        offered: dict[str, ToolFunction] = {}
        for tool in self.tools or ():
            if offered.setdefault(tool.function.name, tool.function) is not tool.function:
                raise RequestError(f"Two tools are named `{tool.function.name}`.", "tools")
        choice = self.tool_choice or "auto"
        mode: str
        if isinstance(choice, str):
            mode = "auto" if choice == "none" else choice
            names = [] if choice == "none" else list(offered)
        elif isinstance(choice, NamedTool):
            mode = "named"
            names = [choice.function.name]
        else:
            mode = choice.allowed_tools.mode
            names = [tool.function.name for tool in choice.allowed_tools.tools]
        param, tools = self.names["tool_choice"], self.names["tools"]
        if mode == "required" and not names:
            raise RequestError(f"`{param}` is required, but there are no `{tools}`.", param)
        for name in names:
            if name not in offered:
                raise RequestError(
                    f"`{param}` names {name[:256]!r}, which is not among the `{tools}`.", param
                )
        return mode, {name: offered[name] for name in names}
