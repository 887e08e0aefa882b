"""What `tools`, `tool_choice` and `response_format` ask of a chat reply."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpuinfer.engine.request import Request
from cpuinfer.errors import RequestError
from cpuinfer.text.calls.formats import PLAIN, CallFormat, detect_format
from cpuinfer.text.calls.parser import CallParser
from cpuinfer.text.schema import json_rule, response_grammar, response_rule
from cpuinfer.text.template import ChatTemplate
from cpuinfer.text.tokenizer import Tokenizer

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True)
class ReplyPlan:
    tools: Sequence[Mapping[str, Any]] | None = None  # For the template.
    grammar: str | None = None
    grammar_param: str = "response_format"
    form: CallFormat | None = None
    names: frozenset[str] = frozenset()
    special: Mapping[str, int] = field(default_factory=dict)  # The markers that are special tokens.
    forced: bool = False
    parallel: bool = True

    @property
    def markers(self) -> frozenset[int]:
        """The special tokens whose text the parser must see."""
        return frozenset(self.special.values())

    def parser(self, request: Request, choice: int) -> CallParser:
        """A parser whose call ids depend on the prompt, the given seed and the choice alone."""
        if self.form is None:
            return CallParser()
        prompt = np.array(request.prompt, "<i4").tobytes()
        return CallParser(
            self.form,
            self.names,
            silent=tuple(self.special),
            forced=self.forced,
            parallel=self.parallel,
            salt=prompt + f"{request.params.seed} {choice} ".encode(),
        )


def plan_reply(
    template: ChatTemplate,
    *,
    response_format: Mapping[str, Any] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool = True,
) -> ReplyPlan:
    offered = _parameters(tools)
    mode, chosen = _choose(tool_choice, offered)
    forced = mode in ("required", "named")
    form = detect_format(template.tool_source) or (PLAIN if forced else None)
    if form is None or not chosen:
        return ReplyPlan(tools or None, response_grammar(response_format))

    tokenizer = template.tokenizer
    answer = response_rule(response_format)
    grammar = None
    if forced or answer:
        several = parallel_tool_calls and form.parallel and mode != "named"
        start = "start: calls" if forced else f"start: calls | answer\nanswer: {answer}"
        grammar = "\n".join([start, *_call_rules(form, chosen, several, tokenizer), ""])
    ids = {marker: tokenizer.added.get(marker, -1) for marker in form.markers}
    return ReplyPlan(
        tools,
        grammar,
        "tools" if forced else "response_format",
        form,
        frozenset(chosen),
        {marker: token for marker, token in ids.items() if token in tokenizer.special_ids},
        forced,
        parallel_tool_calls,
    )


def _parameters(tools: Any) -> dict[str, Mapping[str, Any]]:
    """Each tool's name and the schema of its arguments."""
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        raise RequestError(f"`tools` must be a list of at most {MAX_TOOLS} tools.", "tools")
    schemas: dict[str, Mapping[str, Any]] = {}
    for i, tool in enumerate(tools or ()):
        is_function = isinstance(tool, Mapping) and tool.get("type") in ("function", None)
        function = tool.get("function") if is_function else None
        if not isinstance(function, Mapping):
            raise RequestError(f"`tools[{i}]` must be a tool of type `function`.", "tools")
        where = f"tools[{i}].function"
        name, schema = function.get("name"), function.get("parameters")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise RequestError(f"`{where}.name` must be 1 to 256 letters, digits or _-.:/", "tools")
        if name in schemas:
            raise RequestError(f"Two tools are named `{name}`.", "tools")
        if schema is None or schema == {}:
            schema = {"properties": {}}
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise RequestError(f"`{where}.parameters` must be the schema of an object.", "tools")
        schemas[name] = {**schema, "type": "object"}
    return schemas


def _choose(choice: Any, offered: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The mode, and the tools that may be called."""
    if choice is None or choice == "auto":
        return "auto", offered
    if choice == "none":
        return "none", {}
    if choice == "required":
        if not offered:
            raise RequestError(
                "`tool_choice` is required, but there are no `tools`.", "tool_choice"
            )
        return "required", offered
    is_function = isinstance(choice, Mapping) and choice.get("type") in ("function", None)
    function = choice.get("function") if is_function else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        raise RequestError(
            "`tool_choice` must be none, auto, required, or name a function.", "tool_choice"
        )
    if name not in offered:
        raise RequestError(
            f"`tool_choice` names {name[:256]!r}, which is not among the `tools`.", "tool_choice"
        )
    return "named", {name: offered[name]}


def _call_rules(
    form: CallFormat, schemas: dict[str, Any], several: bool, tokenizer: Tokenizer
) -> list[str]:
    """Lark rules for `calls`. Each schema is a document of its own, so its `$ref`s hold."""

    def marker(text: str) -> str:
        token = tokenizer.added.get(text)
        return f"<[{token}]>" if token in tokenizer.special_ids else _literal(text)

    def call(name: str, arguments: str) -> str:
        if form.arguments_marker:
            call_id = f"({marker(form.id_marker)} /[0-9A-Za-z]{{9}}/)?"
            return f"{_literal(name)} {call_id} {marker(form.arguments_marker)} {arguments}"
        head = f'{{"name": "{name}", "{form.arguments_key}":'
        return f'{_literal(head)} " "? {arguments} "}}"'

    def repeated(item: str, separator: str) -> str:
        return f"{item} ({separator} {item})*" if several else item

    if form.bare:
        calls = repeated("call", _literal(form.separator + " "))
    elif form.listed:
        calls = f'{marker(form.opener)} " "? "[" ' + repeated("call", '", "') + ' "]"'
    elif form.closer:
        line = _literal("\n")
        calls = repeated(f"{marker(form.opener)} {line} call {line} {marker(form.closer)}", line)
    else:
        calls = repeated(f"{marker(form.opener)} call", "")
    return [
        f"calls: {calls}",
        "call: " + " | ".join(call(name, f"arguments_{i}") for i, name in enumerate(schemas)),
        *(f"arguments_{i}: {json_rule(s, 'tools')}" for i, s in enumerate(schemas.values())),
    ]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
