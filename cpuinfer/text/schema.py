"""JSON schemas as people write them, made into what llguidance compiles."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any
from urllib.parse import unquote

from cpuinfer.errors import RequestError
from cpuinfer.text.grammar import fault

MAX_DEPTH = 64  # Of JSON objects and arrays.
MAX_PROPERTIES = 2000  # Of one object, with those that are only required.
# These are sums over all the schemas of a request.
MAX_VALUES = 100_000
MAX_PATTERNS = 256  # Distinct ones. `patternProperties` are compared, so each pair counts.
MAX_PATTERN_CHARACTERS = 20_000
MAX_SQUARES = 5_000_000  # Of each object's properties: compiling takes time quadratic in them.
MAX_REFERENCE_DEPTHS = 20_000  # The compiler recurses along `$ref`s, and this bounds its stack.

FORMATS = (
    *("date", "date-time", "duration", "time"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_LARGEST = 2**53
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf")
_COMBINERS = ("allOf", *_UNIONS)
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", *_COMBINERS)
_RESTRICTING = {
    *("properties", "patternProperties", *_SCHEMAS, "$ref", "type", "enum", "const", "not", "if"),
    *("required", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "object"}

Json = dict[str, Any]


class Allowance:
    """Refuses the schemas of a request once they would together take too long to compile."""

    def __init__(self) -> None:
        self._values = self._squares = self._references = 0
        self._patterns: set[str] = set()
        self._pairs = 0

    def spend(self, schema: Any, param: str) -> None:
        def check(count: int, limit: int, what: str) -> None:
            if count > limit:
                raise RequestError(f"The schemas in `{param}` have {what.format(limit)}.", param)

        level, depth, widest, merged = [schema], 0, 0, 0
        while level:
            depth += 1
            self._values += len(level)
            check(self._values, MAX_VALUES, "over {} values")
            objects = [value for value in level if isinstance(value, Mapping)]
            arrays = [value for value in level if isinstance(value, list | tuple)]
            check(depth * bool(objects or arrays), MAX_DEPTH, "over {} levels of nesting")
            for each in objects:
                names = max(_size(each.get("properties")), _size(each.get("required")))
                check(names, MAX_PROPERTIES, "an object with over {} properties")
                self._squares += names**2
                widest, merged = max(widest, names), merged + _merged_branches(each)
                self._add_patterns(each)
                self._references += depth * ("$ref" in each)
            squares = self._squares + widest**2 * merged
            check(squares, MAX_SQUARES, "too many objects with many properties")
            check(len(self._patterns) + self._pairs, MAX_PATTERNS, "over {} patterns")
            characters = sum(map(len, self._patterns))
            check(characters, MAX_PATTERN_CHARACTERS, "patterns of over {} characters")
            check(self._references, MAX_REFERENCE_DEPTHS, "too many `$ref`s")
            level = list(chain(*arrays, *(each.values() for each in objects)))

    def _add_patterns(self, part: Mapping[str, Any]) -> None:
        keys = part.get("patternProperties")
        found = [part.get("pattern"), *(keys if isinstance(keys, Mapping) else ())]
        self._patterns.update(pattern for pattern in found if isinstance(pattern, str))
        self._pairs += math.comb(_size(keys), 2)


class Schema:
    """A copy of a schema that allows only what we generate. `subject` says whose it is."""

    def __init__(self, given: Mapping[str, Any], strict: bool, subject: str, param: str) -> None:
        self.strict, self.subject, self.param = strict, subject, param
        try:
            self.root: Json = json.loads(json.dumps(given, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise RequestError(f"The schema of {subject} is not JSON: {error}", param) from None
        parts = list(_subschemas(self.root))
        for part in parts:
            _tidy(part)
        for part in parts:
            self._name_properties(part)
            self._drop_unenforceable(part)
        if not any(map(_intersects, parts)):
            for part in filter(_lists_its_properties, parts):
                part.setdefault("additionalProperties", False)

    def unenforceable(self, keyword: str, cause: str = "") -> None:
        """An error only under `strict`."""
        if self.strict:
            raise RequestError(
                f"{self.subject} cannot be enforced: `{keyword}`{cause and ': '}{cause}", self.param
            )

    def document(self, part: Any) -> Json:
        """One part as a schema of its own, with all that it refers to."""
        if part is self.root or not isinstance(part, dict):
            return part if isinstance(part, dict) else {} if part else {"enum": []}
        targets, copies = [part], []
        names: dict[str, int] = {}
        for target in targets:
            copies.append(json.loads(json.dumps(target)))
            for each in _subschemas(copies[-1]):
                each.pop("$defs", None)
                if isinstance(reference := each.get("$ref"), str):
                    if names.setdefault(reference, len(targets)) == len(targets):
                        targets.append(_target(self.root, reference))
                    each["$ref"] = f"#/$defs/{names[reference]}"
        return copies[0] | {"$defs": {str(i): copies[i] for i in names.values()}}

    def resolve(self, part: Any) -> Any:
        """What a part stands for, if it only points to another."""
        for _ in range(MAX_DEPTH):
            rules = keywords(part) - {"type"} if isinstance(part, dict) else set()
            if rules == {"$ref"} and (target := _target(self.root, part["$ref"])) is not None:
                part = target
            elif rules == {"allOf"} and _size(part["allOf"]) == 1:
                (part,) = part["allOf"]
            else:
                break
        return part

    def _name_properties(self, part: Json) -> None:
        """Say `propertyNames` with keywords that the compiler knows, where that is possible."""
        names = self.resolve(part.get("propertyNames"))
        if not isinstance(names, dict):
            return
        rules, values = keywords(names) - {"type"}, part.get("additionalProperties", True)
        if rules and (part.get("properties") or "patternProperties" in part):
            return
        if rules == {"enum"} and 0 < _size(names["enum"]) <= MAX_PROPERTIES // 10:
            part["properties"] = dict.fromkeys(map(str, names["enum"]), values)
        elif rules == {"pattern"}:
            part["patternProperties"] = {str(names["pattern"]): values}
        elif rules:
            return
        del part["propertyNames"]
        if rules:
            part["additionalProperties"] = False

    def _drop_unenforceable(self, part: Json) -> None:
        """What would stop even a lenient compiler."""
        reference = part.get("$ref")
        if isinstance(reference, str) and "#" not in reference[:1] and "$id" not in self.root:
            self.unenforceable("$ref", "it is to another document")
            del part["$ref"]
        trials = {}
        if isinstance(part.get("pattern"), str):
            trials["pattern"] = {"type": "string", "pattern": part["pattern"]}
        if isinstance(patterns := part.get("patternProperties"), dict):
            trials["patternProperties"] = {"patternProperties": dict.fromkeys(patterns, True)}
        for keyword, trial in trials.items():
            if cause := fault(f"start: %json {json.dumps(trial)}"):
                self.unenforceable(keyword, cause)
                del part[keyword]
                if keyword == "patternProperties":
                    part.pop("additionalProperties", None)


def keywords(part: Mapping[str, Any]) -> set[str]:
    """Those that may restrict a value."""
    return _RESTRICTING.intersection(part)


def json_type(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "array")


def value_types(root: Any, part: Any) -> set[str]:
    """The JSON types that a part of any schema names; none if it says nothing."""
    types: set[str] = set()
    for each in _alternatives(root, part):
        named = each.get("type")
        types.update(t for t in (named if isinstance(named, list) else [named]) if type(t) is str)
        values = [each["const"]] if "const" in each else each.get("enum")
        types.update(map(json_type, values if isinstance(values, list) else ()))
    return types


def property_types(root: Mapping[str, Any], name: str) -> set[str]:
    found, others = [], []
    for each in _alternatives(root, root):
        listed = each.get("properties")
        if isinstance(listed, Mapping) and name in listed:
            found.append(listed[name])
        others.append(each.get("additionalProperties"))
    return value_types(root, {"anyOf": found or others})


def _alternatives(root: Any, part: Any) -> Iterator[Mapping[str, Any]]:
    """A part, and all that it combines or refers to."""
    waiting, seen = [part], set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, Mapping) and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.append(_target(root, each.get("$ref")))
            waiting += chain(*(each[k] for k in _COMBINERS if isinstance(each.get(k), list)))


def _target(root: Any, reference: Any) -> Any:
    """What a `$ref` within the document points to, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        steps = {str(i): each for i, each in enumerate(root)} if isinstance(root, list) else root
        key = step.replace("~1", "/").replace("~0", "~")
        root = steps.get(key) if isinstance(steps, Mapping) else None
    return root


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Mapping | list | tuple) else 0


def _tidy(part: Json) -> None:
    """Drop what says nothing."""
    for keyword, value in list(part.items()):
        if (
            keyword in _ANNOTATIONS
            or (value is None and keyword != "const")
            or (keyword in ("required", "propertyNames") and value is True)
            or (keyword in ("required", "uniqueItems") and value is False)
            # JSON Schema makes an unknown format a mere annotation.
            or (keyword == "format" and value not in FORMATS)
        ):
            del part[keyword]
    # Generated schemas often carry a whole int64's range, which the compiler cannot spell.
    for sign, bound in (-1, "Minimum"), (1, "Maximum"):
        for keyword in bound.lower(), f"exclusive{bound}":
            if isinstance(part.get(keyword), int | float) and sign * part[keyword] > _LARGEST:
                part[keyword] = sign * _LARGEST


def _subschemas(schema: Any) -> Iterator[Json]:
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


def _merged_branches(schema: Mapping[str, Any]) -> int:
    """How many alternatives each get a copy of the properties beside them."""
    every = schema.get("allOf")
    parts = [schema, *(every if isinstance(every, list) else ())] if _intersects(schema) else []
    unions = (part.get(key) for part in parts if isinstance(part, Mapping) for key in _UNIONS)
    return sum(map(_size, unions))


def _intersects(schema: Mapping[str, Any]) -> bool:
    """Whether one object may get its properties from several schemas, so that none is complete."""
    own = "properties" in schema or "required" in schema
    sources = own + sum(keyword in schema for keyword in (*_COMBINERS, "$ref"))
    return sources > 1 or _size(schema.get("allOf")) > 1


def _lists_its_properties(schema: Json) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and bool(listed)
        and all(isinstance(name, str) and name in listed for name in required)
        and "minProperties" not in schema
    )
