"""Finds by trial which forms of message a chat template takes, and fits messages to them."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Flag, auto
from typing import Any

from cpuinfer.text.chat.messages import content_texts
from cpuinfer.text.grammars.keywords import JsonObject

Tools = Sequence[Mapping[str, Any]] | None
# Gives a template's output for messages and tools, or None if it refuses them.
Trial = Callable[[list[JsonObject], Tools], str | None]


class Requirement(Flag):
    """A form that a template needs, without which it fails or silently leaves something out."""

    TOOLS_LIST = auto()  # Even an empty one.
    DESCRIPTIONS = auto()  # Every tool has a description.
    TEXT_ARGUMENTS = auto()
    OBJECT_ARGUMENTS = auto()  # Even for a call that was cut short.
    NULL_BESIDE_CALLS = auto()
    CALL_TYPE = auto()
    SHORT_IDS = auto()
    ONE_CALL = auto()  # A message holds at most one call.
    THINKING_FIELD = auto()
    THINKING_PART = auto()
    REASONING_OR_CONTENT = auto()  # A message with calls has only one of the two.
    SOME_CONTENT = auto()


def _message(role: str, content: Any = "", **more: Any) -> JsonObject:
    return {"role": role, "content": content, **more}


_FUNCTION = {"name": "qf", "parameters": {"type": "object", "properties": {}}}


def trial_tool(name: str) -> JsonObject:
    return {"type": "function", "function": _FUNCTION | {"name": name, "description": "Q"}}


def trial_call(call_id: str | None, arguments: Any) -> JsonObject:
    return {"id": call_id, "type": "function", "function": {"name": "qf", "arguments": arguments}}


def _tool_round(*arguments: Any, ids: str = "12345678", **more: Any) -> list[JsonObject]:
    """Return a question, calls with these arguments, and their results."""
    calls = [trial_call(f"{ids}{i}", each) for i, each in enumerate(arguments)]
    results = [_message("tool", "Q", tool_call_id=call["id"], name="qf") for call in calls]
    return [_USER, _message("assistant", tool_calls=calls, **more), *results]


# Words that no template has of its own. A trial succeeds if the prompt shows them.
_A, _B = "qzxa", "qzxb"
_USER = _message("user", "Q")
_SYSTEM = _message("system", "Q")
_ANSWER = _message("assistant", "Q")
TRIAL_TOOLS = [trial_tool("qf")]
_REASONING = {"reasoning": _A, "reasoning_content": _A}
_THINKING = (Requirement.THINKING_FIELD, Requirement.THINKING_PART)
_UNTYPED_CALL = {"id": "123456780", "function": {"name": "qf", "arguments": {"k": _A}}}
_CALLING = (
    Requirement.TEXT_ARGUMENTS,
    Requirement.NULL_BESIDE_CALLS,
    Requirement.TEXT_ARGUMENTS | Requirement.NULL_BESIDE_CALLS,
)
# A conversation, what its prompt must show, and the requirements to try if it does not.
_TRIALS: Sequence[tuple[list[JsonObject], Sequence[str], Sequence[Requirement]]] = (
    (_tool_round({"k": _A}), [_A], _CALLING),
    (_tool_round({"k": _A}, ids="call_1234567890"), [_A], [Requirement.SHORT_IDS]),
    (
        [_USER, _message("assistant", tool_calls=[_UNTYPED_CALL]), _tool_round({})[-1]],
        [_A],
        [Requirement.CALL_TYPE],
    ),
    (_tool_round({"k": _A}, {"k": _B}), [_A, _B], [Requirement.ONE_CALL]),
    (_tool_round('{"k": '), [], [Requirement.OBJECT_ARGUMENTS]),
    (_tool_round({}, **_REASONING), [_A], _THINKING),
    ([_USER, _message("assistant", "Q", **_REASONING)], [_A], _THINKING),
    (_tool_round({}, content="Q", **_REASONING), [], [Requirement.REASONING_OR_CONTENT]),
    ([_USER, _message("assistant"), _USER], [], [Requirement.SOME_CONTENT]),
)
# A conversation around one message of each role.
_AROUND = {
    "user": ([], []),
    "system": ([], [_USER]),
    "assistant": ([_USER], [_USER]),
    "tool": (_tool_round({})[:2], []),
}


class TemplateCapabilities:
    """Fits normalised messages to one template, and changes only what it could not take."""

    def __init__(self, render: Callable[[list[JsonObject], Tools, JsonObject], str]) -> None:
        self._render = render
        self._requirements = Requirement(0)
        self._needs_parts: set[str] = set()  # Roles whose content cannot be a string,
        self._takes_parts: set[str] = set()  # and those for which it may be several parts.
        self._try([_USER], None, [], [Requirement.TOOLS_LIST])
        for role in _AROUND:
            self._try_content(role)
        self._try(
            [_USER], [{"type": "function", "function": _FUNCTION}], [], [Requirement.DESCRIPTIONS]
        )
        for chat, words, requirements in _TRIALS:
            self._try(chat, TRIAL_TOOLS, words, requirements)
        self.one_call = Requirement.ONE_CALL in self._requirements
        named = [trial_tool(_A)]
        self.shows_tools = self._shows([_USER], named, [_A])
        self.shows_tools_with_system = self._shows([_SYSTEM, _USER], named, [_A])
        self.shows_system = self._shows([_message("system", _A), _USER], None, [_A])
        self.shows_calls = self._shows(_tool_round({"k": _A}), TRIAL_TOOLS, [_A])
        self.shows_calls_with_content = self._shows(
            _tool_round({"k": _A}, content="Q"), TRIAL_TOOLS, [_A]
        )
        question, call, result = _tool_round({})
        answered = [question, call if self.shows_calls else _ANSWER, result | {"content": _A}]
        self.shows_results = self._shows(answered, TRIAL_TOOLS, [_A])
        # What stands between a question and its answer.
        self.before_answer = (self.prompt([_message("user", _A)], None) or "").partition(_A)[2]

    def sample_prompts(self) -> tuple[str, str]:
        """Return what the template writes around plain turns, and around calls and results."""

        def sample(*chats: list[JsonObject]) -> str:
            return "".join(
                self.prompt(chat, None, enable_thinking=False, add_generation_prompt=opens) or ""
                for chat in chats
                for opens in (True, False)
            )

        plain = sample([_SYSTEM, _USER], [_USER, _ANSWER], [_USER, _ANSWER, _USER])
        return plain, sample(_tool_round({}), [*_tool_round({}), _ANSWER], _tool_round({}, {}))

    def tools(self, tools: Tools) -> Tools:
        if not tools:
            return [] if Requirement.TOOLS_LIST in self._requirements else None
        if Requirement.DESCRIPTIONS not in self._requirements:
            return tools
        described = ({"description": tool["function"].get("description") or ""} for tool in tools)
        return [
            {**tool, "function": {**tool["function"], **more}}
            for tool, more in zip(tools, described, strict=True)
        ]

    def messages(self, chat: list[JsonObject]) -> list[JsonObject]:
        if Requirement.ONE_CALL in self._requirements:
            chat = list(_one_call_each(chat))
        return [self._fit_message(dict(message)) for message in chat]

    def _fit_message(self, message: JsonObject) -> JsonObject:
        requirements = self._requirements
        role, content = message["role"], message["content"]
        calls = message.get("tool_calls")
        reasoning = message.get("reasoning")
        if calls:
            message["tool_calls"] = [self._fit_call(dict(call)) for call in calls]
        if role == "tool" and Requirement.SHORT_IDS in requirements:
            message["tool_call_id"] = _short_id(message.get("tool_call_id"))

        texts = content_texts(message)
        if role not in self._takes_parts:
            content = "\n".join(texts)
            texts = [content]
        if reasoning and Requirement.THINKING_FIELD in requirements:
            message["thinking"] = reasoning
            if calls and content and Requirement.REASONING_OR_CONTENT in requirements:
                message["thinking"], content = "\n".join([reasoning, *texts]), ""
        parts = [{"type": "text", "text": text} for text in texts]
        if reasoning and Requirement.THINKING_PART in requirements and role in self._takes_parts:
            content = [{"type": "thinking", "thinking": reasoning}, *parts]
        elif calls and not content and Requirement.NULL_BESIDE_CALLS in requirements:
            content = None
        elif role in self._needs_parts or not isinstance(content, str):
            content = parts
        elif (
            role == "assistant"
            and not (calls or content)
            and Requirement.SOME_CONTENT in requirements
        ):
            content = " "
        return message | {"content": content}

    def _fit_call(self, call: JsonObject) -> JsonObject:
        arguments = call["function"]["arguments"]
        if Requirement.OBJECT_ARGUMENTS in self._requirements and not isinstance(arguments, dict):
            arguments = {}
        if self._requirements & (Requirement.TEXT_ARGUMENTS | Requirement.CALL_TYPE):
            call["type"] = "function"
        if Requirement.TEXT_ARGUMENTS in self._requirements and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        if Requirement.SHORT_IDS in self._requirements:
            call["id"] = _short_id(call.get("id"))
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _try_content(self, role: str) -> None:
        def prompt(content: Any) -> str:
            before, after = _AROUND[role]
            message = _message(role, content, tool_call_id="123456780")
            return (
                self.prompt([*before, message, *after], TRIAL_TOOLS if role == "tool" else None)
                or ""
            )

        if _A not in prompt(_A):
            self._needs_parts.add(role)
            if _A not in prompt(_A):
                self._needs_parts.remove(role)
        joined = prompt([_A, _B])
        self._takes_parts.add(role)
        apart = prompt([_A, _B])
        # A template that knows no parts may print them as they are.
        if _A not in apart or _B not in apart or apart.count("type") > joined.count("type"):
            self._takes_parts.remove(role)

    def _try(
        self,
        chat: list[JsonObject],
        tools: Tools,
        words: Sequence[str],
        requirements: Sequence[Requirement],
    ) -> None:
        known = self._requirements
        for requirement in (Requirement(0), *requirements):
            self._requirements = known | requirement
            if self._shows(chat, tools, words):
                return
        self._requirements = known

    def _shows(self, chat: list[JsonObject], tools: Tools, words: Sequence[str]) -> bool:
        prompt = self.prompt(chat, tools)
        if prompt is None or '"type": "thinking"' in prompt.replace("'", '"'):
            return False  # It does not know such a part, and prints it as it is.
        return all(word in prompt for word in words)

    def prompt(self, chat: list[JsonObject], tools: Tools, **variables: Any) -> str | None:
        """Return the template's output for a trial, or None if it refuses."""
        try:
            return self._render(self.messages(chat), self.tools(tools), variables)
        except Exception:  # A template is a program, and may raise anything.
            return None


def _short_id(call_id: str | None) -> str:
    if call_id and len(call_id) == 9:
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def _one_call_each(chat: list[JsonObject]) -> Iterator[JsonObject]:
    """Split parallel calls into messages, as if each had waited for the previous one's result."""
    waiting: list[JsonObject] = []
    for message in chat:
        if message["role"] == "tool":
            yield message
            if waiting:
                yield waiting.pop()
            continue
        yield from reversed(waiting)
        calls = message.get("tool_calls", [])
        yield message | {"tool_calls": calls[:1]} if calls else message
        waiting = [_message("assistant", tool_calls=[call]) for call in reversed(calls[1:])]
    yield from reversed(waiting)
