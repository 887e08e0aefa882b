"""The grammar of a format's calls."""

from collections.abc import Mapping

from cpuinfer.text.calls.formats import CallFormat, Tags
from cpuinfer.text.calls.reader import ARGUMENT_KEYS
from cpuinfer.text.calls.values import Values
from cpuinfer.text.lark import GAP, Lark, literal
from cpuinfer.text.schema import Schema

# Arguments before the name keep every tool's schema in play, which only a few can afford.
_MOST_FOR_EITHER_ORDER = 16
_KEY = "(" + " | ".join(literal(f'"{key}"') for key in ARGUMENT_KEYS) + ")"
_NAME = literal('"name"')
_SPACE = r"/\s*/"


class CallRules:
    """Expressions for calls to the tools in `schemas`, `several` at once or only one."""

    def __init__(
        self, lark: Lark, form: CallFormat, schemas: Mapping[str, Schema], several: bool
    ) -> None:
        self._lark, self._form = lark, form
        self.several = several
        self._arguments = {
            name: self._arguments_rule(schema, number)
            for number, (name, schema) in enumerate(schemas.items())
        }
        call = lark.either(map(self._call, schemas))
        if several and form.separator:
            separator = f"{GAP} {lark.text(form.separator)}" if form.openers else '"; "'
            call = f"{call} ({separator} {call})*"
        if form.listed:
            call = f'{GAP} "[" {call} {GAP} "]"'
        # What follows an opener.
        self.group = lark.rule(f"{call} {GAP} {lark.text(form.closer)}" if form.closer else call)

    def calls(self) -> str:
        """An answer of nothing but calls."""
        lark, form = self._lark, self._form
        if not form.openers:
            return self.group
        opener = lark.either(map(lark.text, form.openers))
        group = f"{GAP} {opener}{'?' * form.bare} {self.group}"
        return f"({group})+" if self.several and not form.separator else group

    def bare_starts(self) -> str:
        """Within a terminal: the starts of an answer that make it a call without an opener."""
        names = " | ".join(literal(literal(name)) for name in self._arguments)
        return f'({_named(f"({names})", _SPACE)} | {_SPACE} "{{" {_SPACE} {_KEY})'

    def bare_calls(self) -> str:
        """Those calls, each with its start as one terminal, which free text cannot swallow."""
        lark = self._lark
        return lark.either(
            f"{lark.terminal(_named(literal(literal(name)), GAP))} {_rest(arguments)}"
            for name, arguments in self._arguments.items()
        )

    def _call(self, name: str) -> str:
        lark, form, arguments = self._lark, self._form, self._arguments[name]
        if form.head:
            gap = GAP if form.arguments is None else ""
            return f"{lark.pattern(form.head, name)} {gap} {arguments} {lark.pattern(form.tail)}"
        if not form.openers:  # The model has no habits to make room for.
            head = literal(f'{{"name": "{name}", "arguments":')
            return f'{head} " "? {arguments} "}}"'
        quoted = literal(literal(name))
        call = f"{_named(quoted, GAP)} {_rest(arguments)}"
        if len(self._arguments) > _MOST_FOR_EITHER_ORDER:
            return call
        first = f'{GAP} "{{" {GAP} {_KEY} ":" {GAP} {arguments}'
        return f'{call} | {first} "," {GAP} {_NAME} ":" {GAP} {quoted} {GAP} "}}"'

    def _arguments_rule(self, schema: Schema, number: int) -> str:
        style, values = self._form.arguments, Values(self._lark, schema, number)
        if style is None:
            return self._lark.json(schema, schema.root)
        return values.tagged(style) if isinstance(style, Tags) else values.literals(style)


def _named(name: str, gap: str) -> str:
    """An object up to its name."""
    kind = f'({literal(literal("type"))} ":" {gap} {literal(literal("function"))} "," {gap})?'
    return f'{gap} "{{" {gap} {kind} {_NAME} ":" {gap} {name}'


def _rest(arguments: str) -> str:
    return f'"," {GAP} {_KEY} ":" {GAP} {arguments} {GAP} "}}"'
