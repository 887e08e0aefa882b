"""The grammar of a format's calls. What tools share is written once, so many cost little."""

from collections.abc import Mapping

from cpuinfer.text.calls.formats import CallFormat, Tags
from cpuinfer.text.calls.reader import ARGUMENT_KEYS
from cpuinfer.text.grammars.lark import GAP, Lark, literal
from cpuinfer.text.grammars.schema import Schema
from cpuinfer.text.grammars.values import ValueRules

# Until a call names its tool, every tool is in play. With more than these, the name comes early.
_FEW_TOOLS = 32
_SPACE = r"/\s*/"


def _quoted(text: str) -> str:
    """Return an expression for `text` as a JSON string."""
    return literal(literal(text))


_KEY = f"({' | '.join(map(_quoted, ARGUMENT_KEYS))})"


class CallRules:
    """Builds expressions for calls to the tools in `schemas`, `several` at once or only one."""

    def __init__(
        self, lark: Lark, call_format: CallFormat, schemas: Mapping[str, Schema], several: bool
    ) -> None:
        self._lark = lark
        self._format = call_format
        self.several = several
        self._arguments = {
            name: self._arguments_rule(schema, number)
            for number, (name, schema) in enumerate(schemas.items())
        }
        call = lark.rule(self._headed_call() if call_format.head else self._object_call())
        if several and call_format.separator:
            separator = (
                f"{GAP} {lark.text(call_format.separator)}" if call_format.openers else '"; "'
            )
            call = f"{call} ({separator} {call})*"
        if call_format.listed:
            call = f'{GAP} "[" {call} {GAP} "]"'
        self._closer = f"{GAP} {lark.text(call_format.closer)}" if call_format.closer else ""
        closer = self._closer if call_format.needs_closer else f"({self._closer})?"
        self.group = lark.rule(f"{call} {closer}".rstrip())  # What follows an opener.

    def unopened_call(self) -> str:
        """Return an expression for the rest of a call that began with its format's `unopened`."""
        return f"{self._from_head_name()} ({self._closer})?"

    def calls(self) -> str:
        """Return an expression for an answer of nothing but calls."""
        lark, call_format = self._lark, self._format
        if not call_format.openers:
            return self.group
        opener = f"({GAP} {lark.either(map(lark.text, call_format.openers))})"
        if call_format.bare:
            opener += "?"
        group = f"{opener} {self.group}"
        if not self.several or call_format.separator:
            return group
        blank_line = '"\\n\\n"?' if isinstance(call_format.arguments, Tags) else ""  # As in LFM3.
        return f"{group} ({blank_line} {group})*"

    def bare_starts(self) -> str:
        """Return, for use in a terminal, the starts that make an answer a call with no opener."""
        few = len(self._arguments) <= _FEW_TOOLS
        names = f"{_SPACE} ({' | '.join(map(_quoted, self._arguments))})" if few else ""
        return f'({_before_name(_SPACE)} {names} | {_SPACE} "{{" {_SPACE} {_KEY})'

    def bare_calls(self) -> str:
        """Return calls with no opener. Each starts with one terminal, so text cannot swallow it."""
        lark = self._lark
        start = _before_name(_SPACE)
        if len(self._arguments) > _FEW_TOOLS:
            return f"{lark.terminal(start)} {self._from_name()}"
        return lark.either(
            f"{lark.terminal(f'{start} {_SPACE} {_quoted(name)}')} {self._after_name(arguments)}"
            for name, arguments in self._arguments.items()
        )

    def _headed_call(self) -> str:
        before, _ = self._lark.pattern(self._format.head, "\0").split("\0")
        return f"{before} {self._from_head_name()}"

    def _from_head_name(self) -> str:
        lark, call_format = self._lark, self._format
        _, after = lark.pattern(call_format.head, "\0").split("\0")
        after = lark.rule(f'"" {after} {GAP if call_format.arguments is None else ""}')
        named = (f"{literal(name)} {after} {rule}" for name, rule in self._arguments.items())
        return f"{lark.either(named)} {lark.pattern(call_format.tail)}"

    def _object_call(self) -> str:
        tools = self._arguments.items()
        if not self._format.openers:  # The model has no format of its own to allow for.
            heads = ((f'{{"name": "{name}", "arguments":', rule) for name, rule in tools)
            return " | ".join(f'{literal(head)} " "? {rule} "}}"' for head, rule in heads)
        call = f"{_before_name(GAP)} {self._from_name()}"
        if len(tools) > _FEW_TOOLS:
            return call
        key = self._lark.rule(f'"," {GAP} {_quoted("name")} ":" {GAP}')
        named_last = self._lark.either(f"{rule} {key} {_quoted(name)}" for name, rule in tools)
        return f'{call} | {GAP} "{{" {GAP} {_KEY} ":" {GAP} {named_last} {GAP} "}}"'

    def _from_name(self) -> str:
        named = (f"{_quoted(n)} {self._after_name(rule)}" for n, rule in self._arguments.items())
        return f"{GAP} {self._lark.either(named)}"

    def _after_name(self, arguments: str) -> str:
        key = f'"," {GAP} {_KEY} ":" {GAP}'
        end = f'{GAP} "}}"'
        if self._format.ids:
            end = f'("," {GAP} {_quoted("id")} ":" {GAP} /"[0-9A-Za-z]{{1,16}}"/)? {end}'
        return f"{self._lark.rule(key)} {arguments} {self._lark.rule(end)}"

    def _arguments_rule(self, schema: Schema, number: int) -> str:
        style = self._format.arguments
        values = ValueRules(self._lark, schema, number)
        if style is None:
            return self._lark.json(schema, schema.root)
        return values.tagged(style) if isinstance(style, Tags) else values.literals(style)


def _before_name(gap: str) -> str:
    kind = f'({_quoted("type")} ":" {gap} {_quoted("function")} "," {gap})?'
    return f'{gap} "{{" {gap} {kind} {_quoted("name")} ":"'
