"""The limits on a request's schemas."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.text.grammars.keywords import UNIONS, intersects, size

MAX_DEPTH = 64  # Of JSON objects and arrays.
MAX_PROPERTIES = 2000  # Of one object, with those that are only required.
# These are sums over all the schemas of a request.
MAX_VALUES = 100_000
MAX_PATTERNS = 256  # Distinct ones. `patternProperties` are compared, so each pair counts.
MAX_PATTERN_CHARACTERS = 20_000
MAX_SQUARES = 5_000_000  # Of each object's properties: compiling takes time quadratic in them.
MAX_REFERENCE_DEPTHS = 20_000  # The compiler recurses along `$ref`s, and this bounds its stack.


class SchemaLimits:
    """Refuses the schemas of a request once they would together take too long to compile."""

    def __init__(self) -> None:
        self._values = self._squares = self._references = 0
        self._patterns: set[str] = set()
        self._pairs = 0

    def spend(self, schema: Any, param: str) -> None:
        def check(count: int, limit: int, what: str) -> None:
            if count > limit:
                raise RequestError(f"The schemas in `{param}` have {what.format(limit)}.", param)

        level = [schema]
        depth = widest = merged = 0
        while level:
            depth += 1
            self._values += len(level)
            check(self._values, MAX_VALUES, "over {} values")
            objects = [value for value in level if isinstance(value, Mapping)]
            arrays = [value for value in level if isinstance(value, list | tuple)]
            if objects or arrays:
                check(depth, MAX_DEPTH, "over {} levels of nesting")
            for each in objects:
                names = max(size(each.get("properties")), size(each.get("required")))
                check(names, MAX_PROPERTIES, "an object with over {} properties")
                self._squares += names**2
                widest = max(widest, names)
                merged += _merged_branches(each)
                self._add_patterns(each)
                if "$ref" in each:
                    self._references += depth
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
        self._pairs += math.comb(size(keys), 2)


def _merged_branches(schema: Mapping[str, Any]) -> int:
    """Count the alternatives that each get a copy of the properties beside them."""
    every = schema.get("allOf")
    parts = [schema, *(every if isinstance(every, list) else ())] if intersects(schema) else []
    unions = (part.get(key) for part in parts if isinstance(part, Mapping) for key in UNIONS)
    return sum(map(size, unions))
