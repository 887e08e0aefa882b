"""Normalisation of JSON schemas, as people write them, into what llguidance compiles."""

import json
import re
from collections.abc import Mapping
from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.text.grammars.compiler import compile_error
from cpuinfer.text.grammars.keywords import (
    JsonObject,
    intersects,
    keywords,
    referent,
    size,
    subschemas,
)
from cpuinfer.text.grammars.limits import MAX_DEPTH

FORMATS = (
    *("date", "date-time", "duration", "time"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_LARGEST = 2**53
_MOST_NAMES = 256  # In a `propertyNames` that is enforced.
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")


class Schema:
    """A copy of a schema that allows only what we generate. `subject` says whose it is."""

    def __init__(self, given: Mapping[str, Any], strict: bool, subject: str, param: str) -> None:
        self.strict = strict
        self.subject = subject
        self.param = param
        try:
            self.root: JsonObject = json.loads(json.dumps(given, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise RequestError(f"The schema of {subject} is not JSON: {error}", param) from None
        parts = list(subschemas(self.root))
        for part in parts:
            _tidy(part)
        for part in parts:
            self._name_properties(part)
            self._drop_unenforceable(part)
        if not any(map(intersects, parts)):
            for part in filter(_lists_its_properties, parts):
                part.setdefault("additionalProperties", False)

    def unenforceable(self, keyword: str, cause: str = "") -> None:
        """Report a keyword that cannot be enforced, which is an error only under `strict`."""
        if self.strict:
            detail = f"`{keyword}`: {cause}" if cause else f"`{keyword}`"
            raise RequestError(f"{self.subject} cannot be enforced: {detail}", self.param)

    def document(self, part: Any) -> JsonObject:
        """Return one part as a schema of its own, with all that it refers to."""
        if part is self.root or not isinstance(part, dict):
            return part if isinstance(part, dict) else {} if part else {"enum": []}
        targets, copies = [part], []
        names: dict[str, int] = {}
        for target in targets:
            copies.append(json.loads(json.dumps(target)))
            for each in subschemas(copies[-1]):
                each.pop("$defs", None)
                if isinstance(reference := each.get("$ref"), str):
                    if names.setdefault(reference, len(targets)) == len(targets):
                        targets.append(referent(self.root, reference))
                    each["$ref"] = f"#/$defs/{names[reference]}"
        return copies[0] | {"$defs": {str(i): copies[i] for i in names.values()}}

    def resolve(self, part: Any) -> Any:
        """Return what a part stands for, if it only points to another."""
        for _ in range(MAX_DEPTH):
            rules = keywords(part) - {"type"} if isinstance(part, dict) else set()
            if rules == {"$ref"} and (target := referent(self.root, part["$ref"])) is not None:
                part = target
            elif rules == {"allOf"} and size(part["allOf"]) == 1:
                (part,) = part["allOf"]
            else:
                break
        return part

    def _name_properties(self, part: JsonObject) -> None:
        """Say `propertyNames` with keywords that the compiler knows, where that is possible."""
        names = self.resolve(part.get("propertyNames"))
        if not isinstance(names, dict):
            return
        rules = keywords(names) - {"type"}
        values = part.get("additionalProperties", True)
        if rules and (part.get("properties") or "patternProperties" in part):
            return
        if rules == {"enum"} and 0 < size(names["enum"]) <= _MOST_NAMES:
            either = "|".join(re.escape(str(name)) for name in names["enum"])
            part["patternProperties"] = {f"^({either})$": values}
        elif rules == {"pattern"}:
            part["patternProperties"] = {str(names["pattern"]): values}
        elif rules:
            return
        del part["propertyNames"]
        if rules:
            part["additionalProperties"] = False

    def _drop_unenforceable(self, part: JsonObject) -> None:
        """Drop the keywords that would stop even a lenient compiler."""
        reference = part.get("$ref")
        if isinstance(reference, str) and "#" not in reference[:1] and "$id" not in self.root:
            self.unenforceable("$ref", "it is to another document")
            del part["$ref"]
        least = part.get("minProperties")
        is_open = part.get("additionalProperties") is not False or "patternProperties" in part
        if is_open and isinstance(least, int | float) and least > size(part.get("required")) + 1:
            self.unenforceable("minProperties", "a grammar cannot keep a name from being repeated")
        trials = {}
        if isinstance(part.get("pattern"), str):
            trials["pattern"] = {"type": "string", "pattern": part["pattern"]}
        if isinstance(patterns := part.get("patternProperties"), dict):
            trials["patternProperties"] = {"patternProperties": dict.fromkeys(patterns, True)}
        for keyword, trial in trials.items():
            if cause := compile_error(f"start: %json {json.dumps(trial)}"):
                self.unenforceable(keyword, cause)
                del part[keyword]
                if keyword == "patternProperties":
                    part.pop("additionalProperties", None)


def _tidy(part: JsonObject) -> None:
    """Drop the keywords that say nothing."""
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


def _lists_its_properties(schema: JsonObject) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and bool(listed)
        and all(isinstance(name, str) and name in listed for name in required)
        and "minProperties" not in schema
    )
