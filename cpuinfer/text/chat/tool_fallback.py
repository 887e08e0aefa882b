"""Writes tools, calls and results into the messages' text where a template would drop them.

Tools go into the first message, and all else is written where it stands, so each turn's prompt
extends the one before.
"""

import json

from cpuinfer.text.calls.formats import HERMES, CallFormat
from cpuinfer.text.calls.writer import write_calls
from cpuinfer.text.chat.capabilities import TemplateCapabilities, Tools
from cpuinfer.text.chat.messages import content_texts
from cpuinfer.text.grammars.keywords import JsonObject

_TOOLS = """You can call these tools:
<tools>
{tools}
</tools>

To call a tool, answer in this form:
{example}"""
_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}
RESULT = "<tool_response>\n{}\n</tool_response>"


class ToolFallback:
    """Rewrites the tools, calls and results that one template would drop.

    `native` is the model's own format for calls, if it has one.
    """

    def __init__(self, capabilities: TemplateCapabilities, native: CallFormat | None) -> None:
        self._capabilities = capabilities
        self._borrows_format = native is None and not (
            capabilities.shows_tools and capabilities.shows_calls
        )
        # The format that calls are written and read in.
        self.call_format = HERMES if self._borrows_format else native

    def apply(self, chat: list[JsonObject], tools: Tools) -> tuple[list[JsonObject], Tools]:
        """Return the messages and tools to give the template."""
        chat = [self._with_calls(message) for message in chat]
        if self._borrows_format or not self._capabilities.shows_results:
            chat = _results_as_user(chat)
        has_system = chat[0]["role"] == "system"
        shown = (
            self._capabilities.shows_tools_with_system
            if has_system
            else self._capabilities.shows_tools
        )
        if not tools or shown:
            return chat, tools
        return self._with_tools(chat, tools), tools if self._capabilities.shows_tools else None

    def _with_calls(self, message: JsonObject) -> JsonObject:
        capabilities = self._capabilities
        shown = (
            capabilities.shows_calls_with_content
            if message["content"]
            else capabilities.shows_calls
        )
        if "tool_calls" not in message or (shown and not self._borrows_format):
            return message
        return self.calls_as_text(message)

    def calls_as_text(self, message: JsonObject) -> JsonObject:
        """Return an assistant's message with its calls written after its text."""
        message = dict(message)
        functions = [call["function"] for call in message.pop("tool_calls")]
        calls = write_calls(self.call_format or HERMES, functions)
        return message | {"content": _joined("\n", _text(message), calls)}

    def _with_tools(self, chat: list[JsonObject], tools: Tools) -> list[JsonObject]:
        description = _TOOLS.format(
            tools="\n".join(json.dumps(t["function"], ensure_ascii=False) for t in tools or ()),
            example=write_calls(self.call_format or HERMES, [_EXAMPLE]),
        )
        first, *rest = chat
        if not self._capabilities.shows_system:
            at = next((i for i, message in enumerate(chat) if message["role"] == "user"), 0)
            described = chat[at] | {"content": _joined("\n\n", description, _text(chat[at]))}
            return [*chat[:at], described, *chat[at + 1 :]]
        if first["role"] == "system":
            return [first | {"content": _joined("\n\n", _text(first), description)}, *rest]
        return [{"role": "system", "content": description}, *chat]


def result_as_user(message: JsonObject) -> JsonObject:
    return {"role": "user", "content": RESULT.format(_text(message))}


def _results_as_user(chat: list[JsonObject]) -> list[JsonObject]:
    """Make one user turn of results and a user's message after them, so that roles alternate."""
    turns: list[JsonObject] = []
    results: list[str] = []
    for message in chat:
        if message["role"] == "tool":
            results.append(RESULT.format(_text(message)))
            continue
        if results and message["role"] == "user":
            message = message | {"content": "\n".join([*results, _text(message)])}
        elif results:
            turns.append({"role": "user", "content": "\n".join(results)})
        turns.append(message)
        results = []
    return [*turns, {"role": "user", "content": "\n".join(results)}] if results else turns


def _text(message: JsonObject) -> str:
    return "\n".join(content_texts(message))


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
