"""JSON schemas as grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.text.tokenizer import check_unicode

MAX_DEPTH = 64  # Of JSON objects and arrays.
MAX_VALUES = 100_000
MAX_PROPERTIES = 2000  # Of one object; compiling takes time quadratic in them.
# The compiler recurses along chains of `$ref`s. The sum of all their depths bounds its stack.
MAX_REFERENCE_DEPTHS = 20_000

# Between two JSON tokens: a space, or a line break and its indentation.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"
_LARGEST = 2**53
_FORMATS = (
    *("date", "date-time", "duration", "time"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref")


def response_grammar(response_format: Mapping[str, Any] | None) -> str | None:
    """The grammar for OpenAI's `response_format`; None for plain text."""
    rule = response_rule(response_format)
    return rule and f"start: {rule}\n"


def response_rule(response_format: Mapping[str, Any] | None) -> str | None:
    param = "response_format"
    if response_format is None:
        return None
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind == "text":
        return None
    if kind == "json_object":
        return json_rule({"type": "object"}, param)
    if kind != "json_schema":
        raise RequestError(f"`{param}.type` must be text, json_object or json_schema.", param)
    described = response_format.get("json_schema")
    schema = described.get("schema") if isinstance(described, Mapping) else None
    if not isinstance(schema, Mapping):
        raise RequestError(f"`{param}.json_schema.schema` must be a JSON schema object.", param)
    return json_rule(schema, param)


def json_rule(schema: Mapping[str, Any], param: str) -> str:
    """A Lark expression for the JSON texts that we generate under `schema`."""
    _check_size(schema, param)
    try:
        own = json.loads(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise RequestError(f"The schema in `{param}` is not JSON: {error}", param) from None
    parts = list(_subschemas(own))
    for part in parts:
        if isinstance(part.get("properties"), dict) and len(part["properties"]) > MAX_PROPERTIES:
            raise _too_large(param, f"an object with over {MAX_PROPERTIES} properties")
        _narrow_bounds(part)
        if isinstance(part.get("format"), str) and part["format"] not in _FORMATS:
            del part["format"]  # JSON Schema makes an unknown format a mere annotation.
    if not any(map(_intersects, parts)):
        for part in filter(_lists_its_properties, parts):
            part.setdefault("additionalProperties", False)
    own["x-guidance"] = {"whitespace_pattern": _WHITESPACE}
    text = json.dumps(own, ensure_ascii=False)
    check_unicode(text, param)
    return f"%json {text}"


def _check_size(schema: Any, param: str) -> None:
    level, values, references = [schema], 0, 0
    for depth in range(1, MAX_DEPTH + 2):
        values += len(level)
        if values > MAX_VALUES:
            raise _too_large(param, f"over {MAX_VALUES} values")
        objects = [value for value in level if isinstance(value, Mapping)]
        arrays = [value for value in level if isinstance(value, list | tuple)]
        references += depth * sum("$ref" in each for each in objects)
        if references > MAX_REFERENCE_DEPTHS:
            raise _too_large(param, "too many `$ref`s")
        if not objects and not arrays:
            return
        level = list(chain(*arrays, *(each.values() for each in objects)))
    raise _too_large(param, f"over {MAX_DEPTH} levels of nesting")


def _too_large(param: str, what: str) -> RequestError:
    return RequestError(f"The schema in `{param}` has {what}.", param)


def _narrow_bounds(schema: dict[str, Any]) -> None:
    """Generated schemas often carry a whole int64's range, which the compiler cannot spell."""
    for sign, keywords in (
        (-1, ("minimum", "exclusiveMinimum")),
        (1, ("maximum", "exclusiveMaximum")),
    ):
        for keyword in keywords:
            if isinstance(schema.get(keyword), int | float) and sign * schema[keyword] > _LARGEST:
                schema[keyword] = sign * _LARGEST


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SCHEMAS:
                yield from _subschemas(value)
            elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))


def _intersects(schema: dict[str, Any]) -> bool:
    """Whether one object may get its properties from several schemas, so that none is complete."""
    every = schema.get("allOf")
    own = "properties" in schema or "required" in schema
    sources = own + sum(keyword in schema for keyword in _COMBINERS)
    return sources > 1 or (isinstance(every, list) and len(every) > 1)


def _lists_its_properties(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and "minProperties" not in schema
    )
