"""A builder of grammars in llguidance's variant of Lark.

Its lexer is greedy and never goes back. So free text and the plain marker that ends it are one
terminal, or the text would swallow the start of the marker.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.text.calls.formats import words
from cpuinfer.text.grammars.compiler import Grammar
from cpuinfer.text.grammars.limits import SchemaLimits
from cpuinfer.text.grammars.schema import Schema
from cpuinfer.text.tokenizer.tokenizer import Tokenizer, check_unicode

MAX_CHARACTERS = 1_000_000
MAX_GBNF_RULES = 500  # Converting them takes quadratic time.
# Between two JSON tokens: a space, or a line break and its indentation.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"
GAP = f"/{_WHITESPACE}/?"
ANY = "/(?s:.*)/"


class Lark:
    """Builds one grammar; its methods return expressions.

    Without a tokenizer, no text is a special token.
    """

    def __init__(self, param: str, tokenizer: Tokenizer | None = None) -> None:
        self._param = param
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._subjects: dict[int, str] = {}
        self._given: list[dict[str, str]] = []
        self._checked: list[Schema] = []
        self._characters = 0
        self._as_sent, self._compiled = SchemaLimits(), SchemaLimits()

    def grammar(self, start: str) -> Grammar:
        source = "\n".join([*self._lines, f"start: {start}", ""])
        check_unicode(source, self._param)
        if self._given:
            source = json.dumps({"grammars": [{"lark_grammar": source}, *self._given]})
        checks: tuple[Grammar, ...] = ()
        if self._checked:
            as_json = Lark(self._param)
            rules = [as_json.json(schema, schema.root) for schema in self._checked]
            checks = (as_json.grammar(as_json.either(rules)),)
        return Grammar(source, self._param, {} if self._given else self._subjects, checks)

    def check(self, schema: Schema) -> None:
        """Refuse this grammar if `schema` could not be enforced on JSON."""
        self._checked.append(schema)

    def rule(self, body: str, name: str = "", prefix: str = "rule") -> str:
        """Define a rule once, and return its name. Give a `name` if it refers to itself."""
        is_new = bool(name) or (prefix, body) not in self._names
        self._characters += len(body) if is_new else len(body) // 8  # A repeat took work too.
        if self._characters > MAX_CHARACTERS:
            raise RequestError(
                f"The grammar for `{self._param}` has over {MAX_CHARACTERS} characters.",
                self._param,
            )
        if is_new:
            self._names[prefix, body] = name or f"{prefix}_{len(self._lines)}"
            self._lines.append(f"{self._names[prefix, body]}: {body}")
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(f"({body})", prefix="TEXT")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def text(self, text: str) -> str:
        """Match fixed text, whose special tokens must be generated as those tokens."""
        return " ".join(map(_part, self._split(text))) or '""'

    def special_tokens(self, text: str) -> list[str]:
        return [_part(part) for part in self._split(text) if isinstance(part, int)]

    def ended(self, terminal: str, end: str) -> str:
        """Match `terminal`, which cannot hold `end`, and then `end`."""
        first, *rest = self._split(end)
        if isinstance(first, str):
            return " ".join([self.terminal(f"{terminal} {literal(first)}"), *map(_part, rest)])
        return f"{self.terminal(terminal)} {self.text(end)}"

    def pattern(self, pattern: str, filling: str = "") -> str:
        """Match a `CallFormat`'s pattern, with the expression `filling` as its NAME or KEY."""
        parts = []
        for word in words(pattern):
            hole = "/[0-9A-Za-z]{1,16}/" if word.hole == "ID" else filling if word.hole else ""
            before, after = (map(_part, self._split(text)) for text in (word.before, word.after))
            said = " ".join([GAP, *before, hole, *after])
            parts.append(f"({said})?" if word.optional else said)
        return " ".join(parts)

    def schema(self, given: Mapping[str, Any], strict: bool, subject: str, param: str) -> Schema:
        self._as_sent.spend(given, param)
        return Schema(given, strict, subject, param)

    def json(self, schema: Schema, part: Any) -> str:
        """Match the JSON texts that we generate for a part of `schema`."""
        options = {"lenient": not schema.strict, "coerce_one_of": not schema.strict}
        document = schema.document(part)
        if part is not schema.root:
            self._compiled.spend(document, schema.param)
        document = document | {"x-guidance": options | {"whitespace_pattern": _WHITESPACE}}
        text = json.dumps(document, ensure_ascii=False)
        check_unicode(text, schema.param)
        name = self.rule(f"%json {text}")
        self._subjects.setdefault(int(name.removeprefix("rule_")) + 1, schema.subject)
        return name

    def given(self, grammar: str) -> str:
        """Match a user's own grammar, in GBNF or Lark."""
        from llguidance.gbnf_to_lark import any_to_lark

        check_unicode(grammar, self._param)
        if grammar.count("::=") > MAX_GBNF_RULES:
            raise RequestError(
                f"`{self._param}.grammar` has over {MAX_GBNF_RULES} rules of GBNF.", self._param
            )
        try:
            grammar = any_to_lark(grammar)
        except Exception as error:  # The converter raises nothing narrower.
            cause = " ".join(str(error).split())[:300]
            raise RequestError(
                f"`{self._param}.grammar` is neither Lark with a `start` rule, nor GBNF: {cause}",
                self._param,
            ) from None
        for inline in re.finditer(r"%json\s*", grammar):
            with suppress(json.JSONDecodeError, RecursionError):
                schema, _ = json.JSONDecoder().raw_decode(grammar, inline.end())
                self._as_sent.spend(schema, self._param)
        self._given.append({"name": "given", "lark_grammar": grammar})
        return "@given"

    def _split(self, text: str) -> Sequence[str | int]:
        return self._tokenizer.split(text) if self._tokenizer else [text]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    from llguidance._lib import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def without(markers: Iterable[str]) -> str:
    """Return the body of a terminal for any text that has none of `markers`."""
    return f"{ANY} & ~({ANY} ({' | '.join(map(literal, markers))}) {ANY})"


def _part(part: str | int) -> str:
    return literal(part) if isinstance(part, str) else f"<[{part}]>"
