"""Detection of the formats in which a model writes reasoning and tool calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cpuinfer.text.calls import formats
from cpuinfer.text.calls.formats import CallFormat
from cpuinfer.text.output import reasoning
from cpuinfer.text.output.reasoning import ReasoningFormat
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

# Each format, its names in vLLM, and the texts that together identify it. The first match wins.
_CALL_FORMATS = (
    (formats.HARMONY, "openai", ("<|channel|>", "functions.")),
    (formats.GEMMA, "gemma4", ("<|tool_call>",)),
    (formats.LFM2, "lfm2", ("<|tool_call_start|>",)),
    (formats.DEEPSEEK_FENCED, "deepseek_v3", (formats.DEEPSEEK.separator, "```json")),
    (formats.DEEPSEEK, "deepseek_v31", (formats.DEEPSEEK.separator,)),
    (formats.MINISTRAL, "mistral", ("[TOOL_CALLS]", "[ARGS]")),
    (formats.MISTRAL, "mistral", ("[TOOL_CALLS]",)),
    (formats.QWEN_XML, "qwen3_coder qwen3_xml", ("<tool_call>", "<function=")),
    (formats.GLM, "glm45 glm47", ("<tool_call>", "<arg_key>")),
    (formats.HERMES, "hermes granite4", ("<tool_call>",)),
    (formats.NEMOTRON, "nemotron_json", ("<TOOLCALL>",)),
    (formats.LLAMA3, "llama3_json", ("<|start_header_id|>ipython",)),
    (formats.LLAMA3, "llama4_json", ("<|python_tag|>",)),
    (formats.GRANITE, "granite", ("<|tool_call|>", "<|start_of_role|>")),
)
_REASONING_FORMATS = (
    (reasoning.HARMONY_REASONING, "openai_gptoss", ("<|channel|>", "analysis")),
    (reasoning.GEMMA_REASONING, "gemma4", ("<channel|>",)),
    (reasoning.MISTRAL_REASONING, "mistral", ("[THINK]",)),
    (reasoning.GRANITE_REASONING, "granite", ("Here is my thought process:",)),
    (reasoning.THINK_RESPONSE, "granite", ("<think>", "<response>")),
    (reasoning.THINK, "qwen3 deepseek_r1 deepseek_v3 glm45", ("</think>",)),
    (reasoning.THINK, "nemotron_v3 olmo3", ("<think>",)),
)


@dataclass(frozen=True)
class OutputFormat:
    calls: CallFormat | None
    reasoning: ReasoningFormat | None
    notices: tuple[str, ...]


def find_output_format(
    tokenizer: Tokenizer,
    source: str,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
) -> OutputFormat:
    """Detect the formats from a template's `source` and the tokenizer's `response_template`.

    A parser that is named overrules them.
    """
    declared = tokenizer.config.get("response_template")
    evidence = source + json.dumps(declared, ensure_ascii=False).replace("\\\\", "")
    notices = []

    def choose(table: tuple[Any, ...], flag: str, name: str | None, found: Any = None) -> Any:
        named = [row for row in table if name in row[1].split()]
        if name not in (None, "auto") and not named:
            notices.append(f"{flag} {name} is not known; the format is taken from the template")
        fitting = (row for row in named or table if all(sign in evidence for sign in row[2]))
        if named:
            return next(fitting, named[0])[0]
        return found or next(fitting, [None])[0]

    calls = choose(_CALL_FORMATS, "--tool-call-parser", tool_call_parser)
    if calls is None and formats.LFM2.openers[0] in tokenizer.added:
        calls = formats.LFM2  # Many of LFM2's templates write no calls.
    reasoning_format = choose(
        _REASONING_FORMATS, "--reasoning-parser", reasoning_parser, _declared(declared)
    )
    return OutputFormat(calls, reasoning_format, tuple(notices))


def _declared(response_template: Any) -> ReasoningFormat | None:
    """Return a `response_template`'s reasoning format, if its markers are plain text.

    Whitespace in their patterns is ignored.
    """
    fields = response_template.get("fields") if isinstance(response_template, Mapping) else None
    for name in ("thinking", "reasoning", "reasoning_content"):
        field = fields.get(name) if isinstance(fields, Mapping) else None
        if isinstance(field, Mapping):
            opener, closer = _marker(field, "open"), _marker(field, "close")
            known = (row[0] for row in _REASONING_FORMATS)
            matching = (each for each in known if each.recurs and each.opener == opener)
            if opener and closer:
                return next(matching, ReasoningFormat(opener, closer))
    return None


def _marker(field: Mapping[str, Any], key: str) -> str:
    given = field.get(key)
    if isinstance(pattern := field.get(f"{key}_pattern"), str):
        pattern = re.sub(r"\\[sn][*+?]?", "", pattern)
        if re.fullmatch(r"(\\\W|[^\\.^$*+?()[{|])+", pattern):
            given = pattern.replace("\\", "")
    first = given[0] if isinstance(given, list) and given else given
    return first.strip() if isinstance(first, str) else ""
