"""Queries on JSON schemas, which work however malformed the rest of a schema is."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any
from urllib.parse import unquote

NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
UNIONS = ("anyOf", "oneOf")
_COMBINERS = ("allOf", *UNIONS)
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", *_COMBINERS)
_RESTRICTING = {
    *("properties", "patternProperties", *_SCHEMAS, "$ref", "type", "enum", "const", "not", "if"),
    *("required", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "object"}

JsonObject = dict[str, Any]


def keywords(part: Mapping[str, Any]) -> set[str]:
    """Return the keywords of `part` that may restrict a value."""
    return _RESTRICTING.intersection(part)


def json_type(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "array")


def value_types(root: Any, part: Any) -> set[str]:
    """Return the JSON types that a part of any schema names; none if it says nothing."""
    types: set[str] = set()
    for each in _alternatives(root, part):
        named = each.get("type")
        types.update(t for t in (named if isinstance(named, list) else [named]) if type(t) is str)
        values = [each["const"]] if "const" in each else each.get("enum")
        types.update(map(json_type, values if isinstance(values, list) else ()))
    return types


def property_types(root: Mapping[str, Any], name: str) -> set[str]:
    found = []
    others = []
    for each in _alternatives(root, root):
        listed = each.get("properties")
        if isinstance(listed, Mapping) and name in listed:
            found.append(listed[name])
        others.append(each.get("additionalProperties"))
    return value_types(root, {"anyOf": found or others})


def _alternatives(root: Any, part: Any) -> Iterator[Mapping[str, Any]]:
    """Yield a part, and all that it combines or refers to."""
    waiting = [part]
    seen = set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, Mapping) and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.append(referent(root, each.get("$ref")))
            waiting += chain(*(each[k] for k in _COMBINERS if isinstance(each.get(k), list)))


def referent(root: Any, reference: Any) -> Any:
    """Return what a `$ref` within the document points to, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, Mapping):
            root = root.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(root, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(root):
            root = root[int(step)]
        else:
            return None
    return root


def size(value: Any) -> int:
    return len(value) if isinstance(value, Mapping | list | tuple) else 0


def subschemas(schema: Any) -> Iterator[JsonObject]:
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SCHEMAS:
                yield from subschemas(value)
            elif keyword in NAMED_SCHEMAS and isinstance(value, dict):
                yield from subschemas(list(value.values()))


def intersects(schema: Mapping[str, Any]) -> bool:
    """Return whether an object may get properties from several schemas, so none is complete."""
    sources = sum(keyword in schema for keyword in (*_COMBINERS, "$ref"))
    if "properties" in schema or "required" in schema:
        sources += 1
    return sources > 1 or size(schema.get("allOf")) > 1
