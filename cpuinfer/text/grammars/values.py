"""Grammars for arguments that are not JSON. A value that has no simple rule is written as JSON."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from cpuinfer.text.calls.formats import PYTHON, Literals, Tags
from cpuinfer.text.grammars.compiler import compile_error
from cpuinfer.text.grammars.keywords import JsonObject, json_type, keywords, value_types
from cpuinfer.text.grammars.lark import ANY, GAP, Lark, literal, regex, without
from cpuinfer.text.grammars.schema import FORMATS, Schema

_DEPTH = 12  # Deeper values are JSON.
_IDENTIFIER = "/[0-9A-Za-z_.-]{1,64}/"
_BARE_KEY = r"""[^\x00-\x20S][^\x00-\x1fS]{0,63}""".replace("S", r""":,=<>(){}\[\]"'`""")
_DATE = (
    r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9]\d(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[a-z\d]([a-z\d-]{0,38}[a-z\d])?(\.[a-z\d]([a-z\d-]{0,38}[a-z\d])?){0,5}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"(H:){7}H|((H:){0,2}H)?::((H:){0,3}H)?".replace("H", r"[\da-fA-F]{1,4}"),
    "uri": r"[a-z][a-z\d+.-]*:U+(#U*)?".replace("U", r"([\w.~!$&'()*+,;=:@/?-]|%[\dA-Fa-f]{2})"),
    "uuid": r"H{8}(-H{4}){3}-H{12}".replace("H", r"[\da-fA-F]"),
}
# Python's strings, in which Q stands for the quote. An argument's string may hold that quote
# unescaped, as some templates write it, wherever no comma or parenthesis follows it.
_CHAR = r"[^Q\\]|\\(?s:.)"
_COUNTED_CHAR = r"""[^Q\\]|\\[bfnrt'"\\/]|\\u[0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}"""
_ARGUMENT_TEXT = rf"({_CHAR}|(Q\s*)+([^Q\\\s,)]|\\(?s:.)))*(Q\s*)*"
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_ANYTHING = {"type": list(_TYPES)}
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_OF_STRINGS = {"type", "minLength", "maxLength", "pattern", "format"}
_OF_ARRAYS = {"type", "items", "minItems", "maxItems"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}


class ValueRules:
    """Builds the rules for one tool's arguments, as tags or as literals."""

    def __init__(self, lark: Lark, schema: Schema, number: int) -> None:
        self._lark = lark
        self._schema = schema
        self._prefix = f"value_{number}"
        self._named: dict[tuple[int, bool], str] = {}
        if schema.strict:
            lark.check(schema)

    def tagged(self, tags: Tags) -> str:
        def pair(name: str, part: Any) -> str:
            values = (self._tagged_value(tags, each) for each in self._options(part))
            key = self._lark.pattern(tags.key, literal(name) if name else regex(_BARE_KEY))
            return f"{key} {self._lark.either(values)}"

        return self._lark.either(self._pairs(each, pair, "", False) for each in self._objects())

    def literals(self, style: Literals) -> str:
        return self._lark.either(
            self._keyed(style, each, style.brackets, style.assign, 0) for each in self._objects()
        )

    def _objects(self) -> Iterator[JsonObject]:
        for option in self._options(self._schema.root):
            self._leave_out(keywords(option) - _OF_OBJECTS)
            yield option

    def _options(self, part: Any) -> list[JsonObject]:
        """Return the alternatives of a part, each of at most one type."""
        found = []
        waiting = [part]
        seen = set()
        for each in waiting:
            each = self._schema.resolve(each)
            if id(each) in seen or each is False:
                continue
            seen.add(id(each))
            each = each if isinstance(each, dict) else {}
            union = each.get("anyOf") or each.get("oneOf")
            if (
                isinstance(union, list)
                and len(keywords(each) - {"type"}) == 1
                and self._splits(each, union)
            ):
                waiting += union
            elif isinstance(each.get("type"), list):
                rules = {keyword: each[keyword] for keyword in sorted(keywords(each))}
                found += [rules | {"type": kind} for kind in _TYPES if kind in each["type"]]
            else:
                found.append(each)
        return found or [{"enum": []}]

    def _splits(self, part: JsonObject, union: list[Any]) -> bool:
        """Return whether a union may be read by branches, without the `type` beside it."""
        root = self._schema.root
        if not self._schema.strict or "type" not in part or part is self._schema.resolve(root):
            return True
        allowed = value_types(root, {"type": part["type"]})
        branch_types = (value_types(root, branch) for branch in union)
        return all(types and types <= allowed for types in branch_types)

    def _leave_out(self, unenforced: set[str]) -> None:
        for keyword in sorted(unenforced):
            self._schema.unenforceable(keyword)

    def _tagged_value(self, tags: Tags, part: JsonObject) -> str:
        lark = self._lark
        types = value_types(self._schema.root, part)
        padding = literal(tags.padding)
        end = tags.padding + tags.end
        if constants := _constants(part):
            self._leave_out(_beside_constants(part))
            texts = [text for value in constants for text in _spellings(value)]
            return lark.ended(f"{padding} ({' | '.join(map(literal, texts))})", end)
        if "string" not in types and keywords(part):
            spellings = [lark.json(self._schema, part)]
            if part.get("type") in ("array", "object"):  # Some templates print them as Python does.
                spellings.append(self._option(PYTHON, part, 2))
            return f"{padding} {lark.either(spellings)} {lark.text(end)}"
        is_string = part.get("type") == "string"
        self._leave_out(keywords(part) & _COMBINING if is_string else keywords(part))
        return lark.ended(f"{padding} {self._text(part, without([tags.end]))}", end)

    def _literal(self, style: Literals, part: Any, depth: int) -> str:
        part = self._schema.resolve(part)
        if depth > _DEPTH:
            return self._lark.json(self._schema, part)
        if not isinstance(part, dict) or not keywords(part):
            part = _ANYTHING
        if part.get("type") in ("string", "integer", "number", "boolean"):  # It cannot recur.
            return self._lark.rule(self._option(style, part, depth))
        key = (id(part), depth == 1)  # An argument's string differs from a nested one.
        if key not in self._named:
            name = self._named[key] = f"{self._prefix}_{len(self._named)}"
            options = [self._option(style, each, depth) for each in self._options(part)]
            self._lark.rule(" | ".join(options), name)
        return self._named[key]

    def _option(self, style: Literals, part: JsonObject, depth: int) -> str:
        lark = self._lark
        kind, rules = part.get("type"), keywords(part)
        constants = _constants(part)
        if constants and (style.quote or not _beside_constants(part)):
            self._leave_out(_beside_constants(part))
            return lark.either(
                text for value in constants for text in self._constant(style, value, depth)
            )
        if kind == "string" and rules <= _OF_STRINGS:
            if style.quote:
                text = lark.ended(self._text(part, without([style.quote])), style.quote)
                return f"{lark.text(style.quote)} {text}"
            return self._python_string(part, depth)
        least, most = part.get("minItems", 0), part.get("maxItems")
        counted = type(least) is int and (most is None or (type(most) is int and most > least))
        if kind == "array" and rules <= _OF_ARRAYS and counted and _is_one(part.get("items")):
            item = self._literal(style, part.get("items"), depth + 1)
            count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            gap = "" if style.quote else GAP
            more = "" if most == 1 else f'("," {GAP} {item}){count}'
            return f'"[" {gap} ({item} {more}){"" if least else "?"} {gap} "]"'
        # `_pairs` has room for listed properties or for others, but not for both.
        is_mixed = bool(part.get("properties")) and part.get("additionalProperties") is not False
        if kind == "object" and rules <= _OF_OBJECTS and (style.quote or not is_mixed):
            return self._keyed(style, part, "{}", ":", depth)
        return lark.json(self._schema, part)

    def _python_string(self, part: JsonObject, depth: int) -> str:
        lark, rules = self._lark, keywords(part)
        if rules & {"pattern", "format"}:  # They speak of characters, so nothing is escaped.
            spellings = [lark.json(self._schema, part)]
            if not compile_error(f"start: {_search(str(part.get('pattern', '')))}"):
                plain = self._text(part, without(["'", "\\"]))
                spellings.append(lark.terminal(f'"\'" {plain} "\'"'))
            return lark.either(spellings)
        if rules & {"minLength", "maxLength"}:
            body = f"({_COUNTED_CHAR}){{{part.get('minLength', 0)},{part.get('maxLength', '')}}}"
        else:
            body = _ARGUMENT_TEXT if depth == 1 else f"({_CHAR})*"
        return lark.either(
            lark.terminal(
                f"{regex(f'Q{body}Q'.replace('Q', quote))} & ~({literal(quote * 3)} {ANY})"
            )
            for quote in "'\""
        )

    def _constant(self, style: Literals, value: Any, depth: int) -> Iterator[str]:
        if isinstance(value, str) and style.quote and style.quote not in value:
            quote = self._lark.text(style.quote)
            yield f"{quote} {self._lark.ended(literal(value), style.quote)}"
        elif value is None or isinstance(value, bool):
            yield from map(literal, _spellings(value))
        else:
            yield literal(json.dumps(value, ensure_ascii=False))
            if isinstance(value, str) or not style.quote:
                yield literal(repr(value))
            if isinstance(value, str) and not style.quote and re.fullmatch(r"\w[\w '\"]*", value):
                for quote in "'\"":
                    yield literal(quote + value.replace(quote, "\\" + quote) + quote)
                    if depth == 1:
                        yield literal(quote + value + quote)

    def _keyed(
        self, style: Literals, part: JsonObject, brackets: str, assign: str, depth: int
    ) -> str:
        def pair(name: str, value: Any) -> str:
            if is_dict:
                string = {"const": name} if name else {"type": "string"}
                key = self._option(style, string, depth + 1)
            elif style.quote:
                is_bare = re.fullmatch(_BARE_KEY, name) and name == name.strip()
                key = literal(name if is_bare else literal(name)) if name else regex(_BARE_KEY)
            else:
                is_bare = re.fullmatch(r"[\w$.-]+", name) is not None
                key = literal(name if is_bare else literal(name)) if name else _IDENTIFIER
            return f"{key} {literal(assign)} {gap} {self._literal(style, value, depth + 1)}"

        is_dict = depth > 0 and not style.quote  # Python's, or JSON's.
        gap = GAP if is_dict else ""
        pairs = self._pairs(part, pair, f'"," {GAP}', style.sorts)
        return f"{literal(brackets[0])} {gap} {pairs} {gap} {literal(brackets[1])}"

    def _pairs(
        self, part: JsonObject, pair: Callable[[str, Any], str], comma: str, sorts: bool
    ) -> str:
        """Return a rule for an object's properties, in order. An empty name asks `pair` for any."""
        lark = self._lark
        others = part.get("additionalProperties", True)
        listed, required = part.get("properties"), part.get("required")
        required = list(map(str, required)) if isinstance(required, list) else []
        values = dict(listed) if isinstance(listed, dict) else {}
        values |= {name: others for name in required if name not in values}
        first = later = '""'  # What may follow when nothing is written yet, and when something is.
        if not values and others is not False:
            one = lark.rule(pair("", others))
            return f"({one} ({comma} {one})*)?"
        for name in reversed(sorted(values, key=str.lower) if sorts else list(values)):
            if values[name] is not False:
                one = lark.rule(pair(name, values[name]))
                if name in required:
                    first = lark.rule(f"{one} {later}")
                    later = lark.rule(f"({comma} {one}) {later}")
                else:
                    first = lark.rule(f"{one} {later} | {first}")
                    later = lark.rule(f"({comma} {one})? {later}")
            elif name in required:
                self._schema.unenforceable("required", f"{name[:64]!r} is also forbidden")
        return first

    def _text(self, part: JsonObject, within: str) -> str:
        """Return a terminal for a string's characters, without its quotes."""
        rules = [self._lark.terminal(within)]
        if keywords(part) & {"minLength", "maxLength"}:
            rules.append(regex(f"(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})"))
        if part.get("format") in FORMATS:
            rules.append(regex(_FORMATS[part["format"]]))
        if "pattern" in part:
            search = _search(str(part["pattern"]))
            if cause := compile_error(f"start: {search}"):
                self._schema.unenforceable("pattern", cause)
            else:
                rules.append(search)
        return self._lark.terminal(" & ".join(rules))


def _search(pattern: str) -> str:
    """Return an expression for the texts in which a schema's `pattern` is found."""
    starts = pattern.startswith("^")
    ends = pattern.endswith("$") and not pattern.endswith("\\$")
    unanchored = pattern.removesuffix("$") if ends else pattern
    inner = regex(unanchored.removeprefix("^").replace("$|^", "|"))
    return f"({'' if starts else ANY} {inner} {'' if ends else ANY})"


def _constants(part: JsonObject) -> list[Any]:
    """Return all the values of a part that has few."""
    values = [part["const"]] if "const" in part else part.get("enum")
    kind = part.get("type")
    if not isinstance(values, list):
        return [True, False] if kind == "boolean" else [None] if kind == "null" else []
    kinds = ("integer", "number") if kind == "number" else (kind,)
    return [value for value in values if kind is None or json_type(value) in kinds]


def _beside_constants(part: JsonObject) -> set[str]:
    """Return the keywords that may rule out some of a part's `_constants`."""
    if part.get("type") in ("null", "boolean"):
        return keywords(part) & _COMBINING
    return keywords(part) - {"type", "enum", "const"}


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    spelled = json.dumps(value, ensure_ascii=False)
    return [spelled, repr(value)] if value is None or isinstance(value, bool) else [spelled]


def _is_one(items: Any) -> bool:
    return items is None or items is True or isinstance(items, dict)
