"""The grammar of a whole answer: optional reasoning, and then content or calls."""

from cpuinfer.text.calls.formats import CallFormat
from cpuinfer.text.chat.tools import ReplyOptions
from cpuinfer.text.grammars.calls import CallRules
from cpuinfer.text.grammars.compiler import Grammar
from cpuinfer.text.grammars.lark import ANY, Lark, literal, regex, without
from cpuinfer.text.output.parser import ExpectedReply
from cpuinfer.text.output.reasoning import PromptEnd, ReasoningFormat
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

_NEWLINES = r"/\n{1,2}/?"


def answer_grammar(
    options: ReplyOptions, expected: ExpectedReply, tokenizer: Tokenizer | None, start: PromptEnd
) -> Grammar:
    calls, reasoning = expected.calls, expected.reasoning
    shaped_by = None if expected.forced else options.content_param
    lark = Lark(shaped_by or options.names["tools"], tokenizer)
    answers = []
    if calls and (expected.forced or shaped_by):
        answers.append(_call_rules(lark, calls, expected, only_strict=False).calls())
    elif calls:
        answers.append(_text_and_calls(lark, calls, expected))
    if shaped_by:
        headers = reasoning.headers if reasoning else ()
        header = f"{lark.either(map(lark.pattern, headers))}?" if headers else ""
        answers.append(f"{header} {_content(lark, options, shaped_by)}")
    before = _reasoning(lark, reasoning, start) if reasoning and start != "after" else ""
    return lark.grammar(f"{before} {lark.either(answers)}")


def _reasoning(lark: Lark, reasoning: ReasoningFormat, start: PromptEnd) -> str:
    text = lark.terminal(without([reasoning.closer]))
    close = reasoning.closer + reasoning.resume
    if start == "inside":
        return f"{lark.ended(text, close)} {_NEWLINES}"
    if lark.special_tokens(reasoning.opener):
        whole = f"{_NEWLINES} {lark.text(reasoning.opener)} {lark.ended(text, close)}"
    else:
        whole = lark.ended(f"{_NEWLINES} {literal(reasoning.opener)} {text}", close)
    return f"({whole} {_NEWLINES})?"


def _content(lark: Lark, options: ReplyOptions, param: str) -> str:
    asked = options.structured_outputs
    if asked and asked.regex is not None:
        return regex(asked.regex)
    if asked and asked.choice:
        return lark.terminal(" | ".join(map(literal, asked.choice)))
    if asked and asked.grammar is not None:
        return lark.given(asked.grammar)
    schema = lark.schema(*options.content_schema(), f"`{param}`", param)
    return lark.json(schema, schema.root)


def _call_rules(
    lark: Lark, call_format: CallFormat, expected: ExpectedReply, only_strict: bool
) -> CallRules:
    schemas = {}
    for name, function in expected.functions.items():
        given = function.arguments if function.strict or not only_strict else {"type": "object"}
        schemas[name] = lark.schema(given, bool(function.strict), f"The tool `{name}`", "tools")
    return CallRules(lark, call_format, schemas, expected.parallel and call_format.parallel)


def _text_and_calls(lark: Lark, call_format: CallFormat, expected: ExpectedReply) -> str:
    """Return a rule for free text, in which a call that has begun must be valid."""
    rules = _call_rules(lark, call_format, expected, only_strict=True)
    reasoning = expected.reasoning
    starts = [rules.bare_starts()] if call_format.bare else []
    starts += [rf"/\s*/ {literal(reasoning.opener)}"] if reasoning else []
    text = lark.terminal(without(call_format.starts) + "".join(f" & ~({s} {ANY})" for s in starts))
    frame = lark.special_tokens(" ".join(reasoning.frame)) if reasoning else []
    framed = f"({text} {lark.either(frame)})*" if frame else ""
    opened = lark.either(lark.ended(text, opener) for opener in call_format.openers)
    call = lark.rule(f"{framed} {opened} {rules.group}")
    if call_format.unopened:
        unopened = f"{lark.ended(text, call_format.unopened)} {rules.unopened_call()}"
        call = lark.either([call, unopened])
    if rules.several:
        return f"{call}* {framed} {text}"
    return f"{call} | {framed} {text}" + (f" | {rules.bare_calls()}" if call_format.bare else "")
