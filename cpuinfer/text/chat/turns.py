"""Fits the order of a conversation's messages to a chat template that would refuse or drop some.

Whether a message may follow another is found by trial, once for each pair of kinds. A message is
fitted by what comes before it, so each turn's prompt extends the one before.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, partial

from cpuinfer.text.chat.capabilities import TRIAL_TOOLS, Trial, trial_call, trial_tool
from cpuinfer.text.chat.messages import content_texts
from cpuinfer.text.chat.tool_fallback import ToolFallback, result_as_user
from cpuinfer.text.grammars.keywords import JsonObject


class _Kind(Enum):
    """A kind of message. Its value stands for it in the trials' conversations."""

    START = ""  # There is no message yet.
    SYSTEM = "S"
    USER = "U"
    ANSWER = "A"
    CALLS = "C"
    RESULT = "R"


# For trials: what leads up to a message of each kind, and what follows one. B is text beside calls.
_LEADS_TO = {"": "", "S": "", "U": "U", "A": "UA", "C": "UC", "R": "UCR"}
_FOLLOWS = {"": "UAU", "S": "UAU", "U": "AU", "A": "U", "C": "RAU", "R": "AU"}
_UNCALLED = "qztool"
_TOOLS = [*TRIAL_TOOLS, trial_tool(_UNCALLED)]
_OPENING = (_Kind.START, _Kind.SYSTEM)
# If the second may not follow the first, its text is added to the first's. After a result, that
# keeps the reasoning of the calls so far, which many templates drop at a new user message.
_JOINED = {
    (_Kind.SYSTEM, _Kind.SYSTEM),
    (_Kind.USER, _Kind.SYSTEM),
    (_Kind.USER, _Kind.USER),
    (_Kind.RESULT, _Kind.SYSTEM),
    (_Kind.RESULT, _Kind.USER),
    (_Kind.ANSWER, _Kind.ANSWER),
}
_EMPTY_USER = {"role": "user", "content": ""}


class TurnFitter:
    """Joins, splits or relabels only those messages that one template would not show."""

    def __init__(self, render: Trial, fallback: ToolFallback) -> None:
        self._render = render
        self._fallback = fallback
        self._shows = cache(self._try)

    def fit(self, chat: list[JsonObject], has_tools: bool) -> list[JsonObject]:
        shows = partial(self._shows, has_tools=has_tools)
        if not shows("UAU"):  # The template is not one for conversations.
            return chat
        kinds = [_kind(message) for message in chat]
        # Mistral Nemo's template shows the system message only if the last one is the user's.
        last = next((kind for kind in reversed(kinds) if kind is not _Kind.SYSTEM), _Kind.USER)
        ending = _LEADS_TO[last.value]
        takes_system = shows("S" + ending) or not shows(ending)

        turns = _Turns(shows, self._fallback, takes_system, has_user=_Kind.USER in kinds)
        last_answer = max((i for i, kind in enumerate(kinds) if kind is _Kind.ANSWER), default=-1)
        for i, message in enumerate(chat):
            turns.add(message, answered=i < last_answer)
        return turns.finish()

    def _try(self, trial: str, has_tools: bool) -> bool:
        """Return whether the template shows every message of a conversation, and of its turns."""
        for end in range(1, len(trial) + 1):
            is_turn = "U" in trial[:end] and trial[end - 1] in "SUR"
            is_waiting = trial[end:].startswith("R")
            if end == len(trial) or (is_turn and not is_waiting):
                chat, words = _trial_conversation(trial[:end])
                if has_tools:
                    words.append(_UNCALLED)
                prompt = self._render(chat, _TOOLS if has_tools else None)
                if prompt is None or not all(word in prompt for word in words):
                    return False
        return True


class _Turns:
    """One conversation, fitted message by message."""

    def __init__(
        self,
        shows: Callable[[str], bool],
        fallback: ToolFallback,
        takes_system: bool,
        has_user: bool,
    ) -> None:
        self._shows = shows
        self._fallback = fallback
        self._takes_system = takes_system
        self._has_user = has_user
        self._groups: list[list[JsonObject]] = []  # Each is joined into one message at the end.
        self._previous = _Kind.START  # Later system messages do not count.
        self._lead = ""  # What trials begin with: "S", once there is a system message.
        self._has_calls = False

    def add(self, message: JsonObject, answered: bool = False) -> None:
        """Add a message. It is `answered` if an assistant's message without calls comes later."""
        kind = _kind(message)
        previous = self._previous
        if kind is _Kind.CALLS and any(content_texts(message)) and not self._shows_text(answered):
            self._add_text_and_calls(message)
        elif self._may_follow(kind):
            self._append(message)
        elif (previous, kind) in _JOINED:
            self._join(message)
        elif kind is _Kind.SYSTEM:
            self.add(message | {"role": "user"})
        elif previous in _OPENING and kind is not _Kind.USER:
            self._append(_EMPTY_USER)
            self.add(message, answered)
        elif kind is _Kind.RESULT:
            self.add(result_as_user(message))
        elif previous is _Kind.CALLS:  # No result has come.
            self._write_last_calls_as_text()
            self.add(message, answered)
        elif (previous, kind) != (_Kind.ANSWER, _Kind.CALLS):
            self._append(message)
        elif self._shows_text(answered):
            self._join(message)
        else:
            self._join(self._fallback.calls_as_text(message))

    def finish(self) -> list[JsonObject]:
        if self._previous is _Kind.SYSTEM and not self._shows("S"):
            self._append(_EMPTY_USER)
        if self._previous is _Kind.CALLS and not self._shows(self._lead + "UC"):
            self._write_last_calls_as_text()
        return [_joined(group) for group in self._groups]

    def _may_follow(self, kind: _Kind) -> bool:
        if kind is _Kind.SYSTEM and not self._takes_system:
            return False
        needs_user = self._previous in _OPENING and not self._has_user
        if (
            needs_user
            and kind not in (_Kind.SYSTEM, _Kind.USER)
            and not self._shows(self._lead + "A")
        ):
            return False
        previous = self._previous.value
        # A later system message leaves the turn as it was.
        follows = _FOLLOWS[previous if kind is _Kind.SYSTEM else kind.value]
        between = "S" if self._ends_with_later_system() else ""
        return self._shows(self._lead + _LEADS_TO[previous] + between + kind.value + follows)

    def _ends_with_later_system(self) -> bool:
        return self._previous not in _OPENING and self._groups[-1][0]["role"] == "system"

    def _shows_text(self, answered: bool) -> bool:
        """Return whether text beside calls is shown.

        gpt-oss drops it once there is an answer, and DeepSeek V3 after the first calls.
        """
        before = "UCR" if self._has_calls else "U"
        return self._shows(self._lead + before + ("BRAU" if answered else "BRCR"))

    def _write_last_calls_as_text(self) -> None:
        group = next(each for each in reversed(self._groups) if "tool_calls" in each[-1])
        group[-1] = self._fallback.calls_as_text(group[-1])
        self._previous = _Kind.ANSWER

    def _add_text_and_calls(self, message: JsonObject) -> None:
        if self._shows(self._lead + "UACRAU"):
            text = dict(message)
            calls = {"role": "assistant", "content": "", "tool_calls": text.pop("tool_calls")}
            self.add(text)
            self.add(calls)
        else:
            self.add(self._fallback.calls_as_text(message))

    def _append(self, message: JsonObject) -> None:
        kind = _kind(message)
        if kind is _Kind.SYSTEM:
            self._lead = "S"
        if kind is not _Kind.SYSTEM or not self._groups:
            self._previous = kind
        self._has_calls |= kind is _Kind.CALLS
        self._groups.append([message])

    def _join(self, message: JsonObject) -> None:
        """Join a message, and any system messages just before it, to the previous turn."""
        later = [message]
        while self._ends_with_later_system():
            later = self._groups.pop() + later
        self._groups[-1] += later
        if "tool_calls" in message:
            self._previous = _Kind.CALLS
            self._has_calls = True


def _kind(message: JsonObject) -> _Kind:
    if message["role"] == "assistant":
        return _Kind.CALLS if "tool_calls" in message else _Kind.ANSWER
    return {"system": _Kind.SYSTEM, "user": _Kind.USER, "tool": _Kind.RESULT}[message["role"]]


def _joined(messages: Sequence[JsonObject]) -> JsonObject:
    """Return the first message with the text, reasoning and calls of all."""
    if len(messages) == 1:
        return messages[0]
    texts = (text for message in messages for text in content_texts(message))
    joined = messages[0] | {"content": "\n\n".join(filter(None, texts))}
    reasoning = "\n\n".join(each["reasoning"] for each in messages if "reasoning" in each)
    if reasoning:
        joined |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if "tool_calls" in messages[-1]:
        joined["tool_calls"] = messages[-1]["tool_calls"]
    return joined


def _trial_conversation(trial: str) -> tuple[list[JsonObject], list[str]]:
    """Return the messages for the letters of `trial`, and the words that a prompt must show."""
    roles = {"S": "system", "U": "user", "R": "tool"}
    chat: list[JsonObject] = []
    words = []
    for i, letter in enumerate(trial):
        message: JsonObject = {"role": roles.get(letter, "assistant"), "content": ""}
        if letter != "C":
            message["content"] = f"qz{i}x"
            words.append(f"qz{i}x")
        if letter in "BC":
            results = len(trial[i + 1 :]) - len(trial[i + 1 :].lstrip("R"))
            answered_at = range(i + 1, i + 1 + max(results, 1))
            message["tool_calls"] = [
                trial_call(f"{at:09}", {"k": f"qz{at}y"}) for at in answered_at
            ]
            words += [f"qz{at}y" for at in answered_at]
        if letter == "R":
            message["tool_call_id"] = f"{i:09}"
        chat.append(message)
    return chat, words
