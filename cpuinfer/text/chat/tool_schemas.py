"""Simplifies the schema of a tool that a chat template would refuse, or show only in part.

Templates such as gpt-oss's and Gemma 4's write schemas in a notation of their own, which knows few
keywords. What such a template cannot write is moved, as JSON, into a description.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from cpuinfer.text.chat.capabilities import Tools
from cpuinfer.text.grammars.keywords import NAMED_SCHEMAS, JsonObject

_PROBE = re.compile(r"qz\d+x")
# Some of Gemma 4's templates take parameters of these names for keywords, and leave them out.
_KEYWORD_NAMES = ("description", "type", "properties", "required", "nullable")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def fit_tools(tools: Tools, render: Callable[[Tools], str | None]) -> Tools:
    """Return each tool in the first form whose names, descriptions and choices are all shown.

    `render` gives the template's output for some tools, or None if it refuses them.
    """

    def shows(candidates: list[Mapping[str, Any]]) -> bool:
        probes: list[str] = []
        prompt = render([_probed_tool(tool, probes) for tool in candidates])
        return prompt is not None and set(_PROBE.findall(prompt)).issuperset(probes)

    def fit(tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if shows([tool]):
            return tool
        for simplify in (
            _with_flat_properties,
            _without_keyword_names,
            _with_schema_in_description,
        ):
            simpler = {**tool, "function": simplify(tool["function"])}
            if shows([simpler]):
                return simpler
        return tool

    if not tools or shows(list(tools)):
        return tools
    return [fit(tool) for tool in tools]


def _with_flat_properties(function: Mapping[str, Any]) -> JsonObject:
    """Give each parameter one type, and a description that holds the rest of its schema."""
    schema = dict(function.get("parameters") or {})
    properties, required = schema.pop("properties", None), schema.pop("required", None)
    if not isinstance(properties, Mapping):
        properties = {}
    parameters = {
        "type": "object",
        "properties": {name: _flat(each) for name, each in properties.items()},
        "required": required if isinstance(required, list) else [],
    }
    for keyword in ("type", "$schema", "title"):
        schema.pop(keyword, None)
    if schema.get("additionalProperties") is False:
        del schema["additionalProperties"]
    description = _described(function.get("description"), schema)
    return {**function, "description": description, "parameters": parameters}


def _without_keyword_names(function: Mapping[str, Any]) -> JsonObject:
    """Flatten the parameters, and move those that are named like keywords to the description."""
    flat = _with_flat_properties(function)
    properties = flat["parameters"]["properties"]
    moved = {name: properties.pop(name) for name in _KEYWORD_NAMES if name in properties}
    return flat | {"description": _described(flat["description"], {"properties": moved})}


def _with_schema_in_description(function: Mapping[str, Any]) -> JsonObject:
    description = _described(function.get("description"), function.get("parameters"))
    parameters = {"type": "object", "properties": {}, "required": []}
    return {**function, "description": description, "parameters": parameters}


def _flat(schema: Any) -> JsonObject:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    flat: JsonObject = {"type": _main_type(rest)}
    if rest.get("type") == flat["type"]:
        del rest["type"]
    choices = rest.get("enum")
    is_choice = isinstance(choices, list) and all(isinstance(each, str) for each in choices)
    if flat["type"] == "string" and is_choice:
        flat["enum"] = rest.pop("enum")
    if flat["type"] == "array":
        flat["items"] = {"type": _main_type(rest.get("items"))}
        if rest.get("items") == flat["items"]:
            del rest["items"]
    return flat | {"description": _described(rest.pop("description", None), rest)}


def _main_type(schema: Any) -> str:
    """Return the first type but null that a schema or its branches name, or else `any`."""
    if not isinstance(schema, Mapping):
        return "any"
    named = schema.get("type")
    types = named if isinstance(named, list) else [named]
    branches = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(branches, list):
        types = [*types, *map(_main_type, branches)]
    return next((each for each in types if isinstance(each, str) and each != "null"), "any")


def _described(description: Any, schema: Any) -> str:
    text = str(description or "")
    if schema:
        text += f" Schema: {json.dumps(schema, ensure_ascii=False)}"
    return text.strip()


def _probed_tool(tool: Mapping[str, Any], probes: list[str]) -> JsonObject:
    function = _probed(tool["function"], probes)
    if "parameters" in function:
        function["parameters"] = _probed(function["parameters"], probes)
    return {**tool, "function": function}


def _probed(schema: Any, probes: list[str]) -> Any:
    """Copy a schema with a new word, added to `probes`, for each text that a model must see."""

    def probe() -> str:
        probes.append(f"qz{len(probes)}x")
        return probes[-1]

    if isinstance(schema, list):
        return [_probed(each, probes) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("description", "const") and isinstance(value, str) and value:
            copy[keyword] = probe()
        elif keyword == "enum" and isinstance(value, list):
            copy[keyword] = [
                probe() if isinstance(each, str | int | float) else each for each in value
            ]
        elif keyword in NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {}
            for name, each in value.items():
                if name in _KEYWORD_NAMES and isinstance(each, Mapping):
                    copy[keyword][name] = _probed({**each, "description": name}, probes)
                else:
                    copy[keyword][probe()] = _probed(each, probes)
        elif keyword in _SCHEMAS:
            copy[keyword] = _probed(value, probes)
    return copy
