"""Each model family's tool call format, from which both the parser and the grammar follow.

A pattern is words with optional whitespace before each. A word that ends in `?` may be left out;
one that ends in `??` usually is. NAME stands for a tool's name, KEY for an argument's, and ID for
letters and digits.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple


class Word(NamedTuple):
    """One word of a pattern: fixed text around at most one NAME, KEY or ID."""

    before: str
    hole: str
    after: str
    optional: bool
    rare: bool


@cache
def words(pattern: str) -> tuple[Word, ...]:
    found = []
    for word in pattern.split():
        before, *rest = re.split("(NAME|KEY|ID$)", word.rstrip("?"))
        hole, after = rest or ("", "")
        found.append(Word(before, hole, after, word.endswith("?"), word.endswith("??")))
    return tuple(found)


@dataclass(frozen=True)
class Tags:
    """Arguments written as bare text between tags. Only the schema tells a string from a number."""

    key: str  # A pattern.
    end: str
    padding: str = ""  # Around a value.


@dataclass(frozen=True)
class Literals:
    """Arguments written like JSON, but with bare keys, and other quotes and constants."""

    brackets: str
    assign: str
    quote: str = ""  # Around a string that has no escapes. If empty, strings are Python's.
    constants: tuple[str, str, str] = ("true", "false", "null")
    sorts: bool = False  # The model writes keys in alphabetical order.


JSON = Literals("{}", ":")
PYTHON = Literals("()", "=", constants=("True", "False", "None"))


@dataclass(frozen=True)
class CallFormat:
    """A syntax for calls: an opener, calls with a separator between them, and a closer.

    A call is a head, arguments and a tail. With no head, it is one JSON object that holds its name.
    """

    openers: tuple[str, ...] = ()
    head: str = ""  # A pattern, as is the tail.
    arguments: Tags | Literals | None = None  # None is JSON.
    tail: str = ""
    separator: str = ""  # If empty, each call has its own opener.
    closer: str = ""
    listed: bool = False  # The calls are between square brackets.
    bare: bool = False  # At the start of an answer, a call needs no opener.
    parallel: bool = True  # The model was taught to make several calls at once.
    unopened: str = ""  # The start of a head that begins a call even without the opener.
    needs_closer: bool = True  # If not, even the template may leave it out.
    ids: bool = False  # A call's object may end with an `id`.

    @property
    def starts(self) -> tuple[str, ...]:
        """The texts that may begin a call in the middle of an answer."""
        return (*self.openers, self.unopened) if self.unopened else self.openers

    @property
    def markers(self) -> str:
        """All of the format's fixed text, in which to look for special tokens."""
        texts = [*self.openers, self.head, self.tail, self.separator, self.closer]
        if isinstance(self.arguments, Tags):
            texts += [self.arguments.key, self.arguments.end]
        elif self.arguments:
            texts.append(self.arguments.quote)
        return " ".join(texts)


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name.replace(' ', chr(0x2581))}\uff5c>"


HERMES = CallFormat(("<tool_call>",), closer="</tool_call>")
LLAMA3 = CallFormat(("<|python_tag|>",), separator=";", bare=True, parallel=False)
MISTRAL = CallFormat(("[TOOL_CALLS]",), separator=",", listed=True, ids=True)
NEMOTRON = CallFormat(("<TOOLCALL>",), separator=",", closer="</TOOLCALL>", listed=True)
MINISTRAL = CallFormat(("[TOOL_CALLS]",), "NAME [CALL_ID]ID? [ARGS]?")
# Granite 3.1 writes the second opener, though its template has only the first.
GRANITE = CallFormat(("<|tool_call|>", "<tool_call>"), separator=",", listed=True)
QWEN_XML = replace(
    HERMES,
    head="<function=NAME>",
    arguments=Tags("<parameter=KEY>", "</parameter>", padding="\n"),
    tail="</function>",
    unopened="<function=",
)
GLM = replace(
    HERMES, head="NAME", arguments=Tags("<arg_key>KEY</arg_key> <arg_value>", "</arg_value>")
)
GEMMA = CallFormat(
    ("<|tool_call>",),
    "call? :NAME",
    Literals("{}", ":", '<|"|>', sorts=True),
    closer="<tool_call|>",
)
LFM2 = CallFormat(
    ("<|tool_call_start|>",),
    "NAME",
    PYTHON,
    separator=",",
    closer="<|tool_call_end|>",
    listed=True,
)
DEEPSEEK = CallFormat(
    (_deepseek("calls begin") + _deepseek("call begin"),),
    f"NAME {_deepseek('sep')}",
    tail=_deepseek("call end"),
    separator=_deepseek("call begin"),
    closer=_deepseek("calls end"),
)
DEEPSEEK_FENCED = replace(
    DEEPSEEK,
    head=f"function {_deepseek('sep')} NAME ```json",
    tail=f"``` {DEEPSEEK.tail}",
    needs_closer=False,
)
HARMONY = CallFormat(
    ("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", "to=functions."),
    "NAME <|channel|>commentary? <|channel|>analysis?? <|constrain|>? json? code?? <|message|>",
    parallel=False,
)
# For forced calls from a model with no format of its own. It may end after any call, and seldom
# writes a semicolon by chance.
PLAIN = CallFormat(separator=";", bare=True)
