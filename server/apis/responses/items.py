"""Input items, and the conversation that they make."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Annotated, ClassVar, Literal

from cpuinfer.server.apis.body import Body
from cpuinfer.server.apis.parts import assistant_message, by_type, message, text_as
from cpuinfer.server.apis.responses.store import StoreView, check_size
from cpuinfer.server.apis.unsupported import MESSAGE_FIELDS, NeutralValues
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Call, Event, Reasoning, Text


class ItemText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ItemRefusal(Body):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


_Part = Annotated[ItemText | ItemRefusal, by_type(ItemText, ItemRefusal)]
_Content = Annotated[list[_Part], FAIL_FAST, text_as(_Part, "text")]


class MessageItem(Body):
    UNSUPPORTED: ClassVar[NeutralValues] = MESSAGE_FIELDS

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: _Content | None = None
    summary: _Content | None = None


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Body):
    UNSUPPORTED: ClassVar[NeutralValues] = MESSAGE_FIELDS

    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem | ItemReference,
    by_type(MessageItem, ReasoningItem, CallItem, CallOutputItem, ItemReference),
]


def conversation(items: Iterable[Item], store: StoreView) -> list[Json]:
    """Turn items into messages. Adjacent reasoning, text and calls are one; two texts are two."""
    turns: list[Json | list[Event]] = []
    for entry in _entries(items, store):
        last = turns[-1] if turns else None
        if isinstance(entry, dict):
            turns.append(entry)
        elif isinstance(last, list) and not (
            isinstance(entry, Text) and isinstance(last[-1], Text)
        ):
            last.append(entry)
        else:
            turns.append([entry])
    return [turn if isinstance(turn, dict) else assistant_message(turn) for turn in turns]


def instructed(instructions: str | None, messages: Sequence[Json]) -> list[Json]:
    """Join the instructions and the leading system messages: many templates take only one."""
    leading = [*takewhile(lambda each: each["role"] in ("system", "developer"), messages)]
    texts = [instructions] if instructions else []
    for content in (each["content"] for each in leading):
        texts += [content] if isinstance(content, str) else [part["text"] for part in content]
    return [*([message("system", texts)] if texts else []), *messages[len(leading) :]]


def _entries(items: Iterable[Item], store: StoreView) -> Iterator[Json | Event]:
    """Yield a message for each item, or else a part of the assistant's message."""
    referred = 0
    for item in items:
        match item:
            case MessageItem(role="assistant"):
                yield Text("".join(_texts(item.content)))
            case MessageItem():
                yield message(item.role, _texts(item.content))
            case ReasoningItem():
                yield Reasoning("\n\n".join(_texts(item.content or item.summary or [])))
            case CallItem():
                yield Call(0, item.arguments, item.call_id, item.name)
            case CallOutputItem():
                yield message("tool", _texts(item.output), tool_call_id=item.call_id)
            case ItemReference():
                part = store.item(item.id)
                referred += len(part.text)
                check_size(referred)
                yield part


def _texts(content: Iterable[_Part]) -> list[str]:
    return [part.text for part in content]
