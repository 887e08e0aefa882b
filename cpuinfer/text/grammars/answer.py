"""The grammar of a whole answer: perhaps a thought, and then content or calls."""

from cpuinfer.text.calls.formats import CallFormat
from cpuinfer.text.chat.tools import ReplyOptions
from cpuinfer.text.grammars.calls import CallRules
from cpuinfer.text.grammars.compiler import Grammar
from cpuinfer.text.grammars.lark import ANY, Lark, literal, regex, without
from cpuinfer.text.output.parser import Expected
from cpuinfer.text.output.reasoning import ReasoningFormat, Start
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

_NEWLINES = r"/\n{1,2}/?"


def answer_grammar(
    options: ReplyOptions, expected: Expected, tokenizer: Tokenizer | None, start: Start
) -> Grammar:
    calls, thoughts = expected.calls, expected.thoughts
    shaped_by = None if expected.forced else options.content_param
    lark = Lark(shaped_by or "tools", tokenizer)
    answers = []
    if calls and (expected.forced or shaped_by):
        answers.append(_call_rules(lark, calls, expected, only_strict=False).calls())
    elif calls:
        answers.append(_text_and_calls(lark, calls, expected))
    if shaped_by:
        headers = thoughts.headers if thoughts else ()
        header = f"{lark.either(map(lark.pattern, headers))}?" if headers else ""
        answers.append(f"{header} {_content(lark, options, shaped_by)}")
    thought = _thought(lark, thoughts, start) if thoughts and start != "after" else ""
    return lark.grammar(f"{thought} {lark.either(answers)}")


def _thought(lark: Lark, form: ReasoningFormat, start: Start) -> str:
    text, close = lark.terminal(without([form.closer])), form.closer + form.resume
    if start == "inside":
        return f"{lark.ended(text, close)} {_NEWLINES}"
    if lark.special_tokens(form.opener):
        whole = f"{_NEWLINES} {lark.text(form.opener)} {lark.ended(text, close)}"
    else:
        whole = lark.ended(f"{_NEWLINES} {literal(form.opener)} {text}", close)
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


def _call_rules(lark: Lark, form: CallFormat, expected: Expected, only_strict: bool) -> CallRules:
    schemas = {}
    for name, function in expected.functions.items():
        given = function.arguments if function.strict or not only_strict else {"type": "object"}
        schemas[name] = lark.schema(given, bool(function.strict), f"The tool `{name}`", "tools")
    return CallRules(lark, form, schemas, expected.parallel and form.parallel)


def _text_and_calls(lark: Lark, form: CallFormat, expected: Expected) -> str:
    """Free text, in which a call that has begun must be finished well."""
    rules, thoughts = _call_rules(lark, form, expected, only_strict=True), expected.thoughts
    starts = [rules.bare_starts()] if form.bare else []
    starts += [rf"/\s*/ {literal(thoughts.opener)}"] if thoughts else []
    text = lark.terminal(without(form.openers) + "".join(f" & ~({s} {ANY})" for s in starts))
    frame = lark.special_tokens(" ".join(thoughts.frame)) if thoughts else []
    framed = f"({text} {lark.either(frame)})*" if frame else ""
    opened = lark.either(lark.ended(text, opener) for opener in form.openers)
    call = lark.rule(f"{framed} {opened} {rules.group}")
    if rules.several:
        return f"{call}* {framed} {text}"
    return f"{call} | {framed} {text}" + (f" | {rules.bare_calls()}" if form.bare else "")
