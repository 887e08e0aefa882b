"""Input items, and the conversation that they make."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import model_validator

from cpuinfer.server.apis.body import Body, option
from cpuinfer.server.apis.parts import (
    AUDIO,
    FILE,
    Content,
    assistant_message,
    by_type,
    image,
    message,
    refuse_media,
    text_as,
)
from cpuinfer.server.apis.responses.store import StoreView, check_size
from cpuinfer.server.apis.responses.tools import (
    TOOL_SEARCH,
    Tool,
    Tools,
    free_text_arguments,
    function_name,
    offered_tools,
)
from cpuinfer.server.apis.unsupported import MESSAGE_FIELDS, NeutralValues
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Call, Event, Reasoning, Text


class ItemText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def as_content(self) -> Content:
        return self.text


class ItemRefusal(Body):
    type: Literal["refusal"]
    refusal: str

    def as_content(self) -> Content:
        return self.refusal


class ItemMedia(Body):
    type: Literal["input_image", "input_audio", "input_file"]
    image_url: str | None = option("A data: URL.")

    def as_content(self) -> Content:
        if self.type == "input_image":
            return image(self.image_url)
        return AUDIO if self.type == "input_audio" else FILE


_Text = Annotated[ItemText | ItemRefusal, by_type(ItemText, ItemRefusal)]
_Texts = Annotated[list[_Text], FAIL_FAST, text_as(_Text, "text")]
_Part = Annotated[ItemText | ItemRefusal | ItemMedia, by_type(ItemText, ItemRefusal, ItemMedia)]
_Content = Annotated[list[_Part], FAIL_FAST, text_as(_Part, "text")]


class MessageItem(Body):
    UNSUPPORTED: ClassVar[NeutralValues] = MESSAGE_FIELDS

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    @model_validator(mode="after")
    def _assistant_has_only_text(self) -> Self:
        if self.role == "assistant" and any(isinstance(p, ItemMedia) for p in self.content):
            raise ValueError("the role assistant can have only text")
        return self


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: _Texts | None = None
    summary: _Texts | None = None


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(Body):
    UNSUPPORTED: ClassVar[NeutralValues] = MESSAGE_FIELDS

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


class ToolSearchItem(Body):
    type: Literal["tool_search_call"]
    call_id: str | None = None  # A hosted search has none.
    arguments: Json


class AddedToolsItem(Body):
    """Tools that a search has found, or that the developer adds during a conversation."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: Tools


class WebSearchItem(Body):
    """A search that OpenAI ran in an earlier turn. It is skipped, as its tool is."""

    type: Literal["web_search_call"]


_AnyItem = (
    MessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | CallOutputItem
    | ToolSearchItem
    | AddedToolsItem
    | WebSearchItem
    | ItemReference
)
Item = Annotated[_AnyItem, by_type(*get_args(_AnyItem))]


def added_tools(items: Iterable[Item]) -> list[Tool]:
    return [tool for item in items if isinstance(item, AddedToolsItem) for tool in item.tools]


def refuse_media_in_question(items: Sequence[Item], takes_images: bool) -> None:
    """Refuse media in the last user message, unless it has been answered."""
    for index in reversed(range(len(items))):
        item = items[index]
        if not isinstance(item, MessageItem) or item.role == "assistant":
            return
        if item.role == "user":
            for place, part in enumerate(item.content):
                path = f"input[{index}].content[{place}]"
                refuse_media([part.as_content()], path, part.type, "input", takes_images)
            return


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


def with_instructions(instructions: Sequence[str], messages: Sequence[Json]) -> list[Json]:
    """Join the instructions and the leading system messages into one."""
    leading = [*takewhile(lambda each: each["role"] in ("system", "developer"), messages)]
    system: list[Content] = [*instructions]
    for content in (each["content"] for each in leading):
        system += [content] if isinstance(content, str) else [p.get("text", p) for p in content]
    return [*([message("system", system)] if system else []), *messages[len(leading) :]]


def _entries(items: Iterable[Item], store: StoreView) -> Iterator[Json | Event]:
    """Yield a message for each item, or else a part of the assistant's message."""
    referred = 0
    for item in items:
        match item:
            case MessageItem(role="assistant"):
                yield Text("".join(_texts(item.content)))
            case MessageItem():
                yield message(item.role, _content(item.content))
            case ReasoningItem():
                yield Reasoning("\n\n".join(_texts(item.content or item.summary or [])))
            case CallItem():
                name = function_name(item.namespace, item.name)
                yield Call(0, item.arguments, item.call_id, name)
            case CustomCallItem():
                name = function_name(item.namespace, item.name)
                yield Call(0, free_text_arguments(item.input), item.call_id, name)
            case ToolSearchItem(call_id=str(call_id)):
                yield Call(0, json.dumps(item.arguments), call_id, TOOL_SEARCH)
            case AddedToolsItem(call_id=str(call_id)):
                names = ", ".join(each.function.name for each in offered_tools(item.tools))
                yield message("tool", [f"Tools found: {names or 'none'}."], tool_call_id=call_id)
            case CallOutputItem():
                yield message("tool", _content(item.output), tool_call_id=item.call_id)
            case ItemReference():
                part = store.item(item.id)
                referred += len(part.text)
                check_size(referred)
                yield part


def _content(parts: Iterable[_Part]) -> list[Content]:
    return [part.as_content() for part in parts]


def _texts(parts: Iterable[_Part]) -> list[str]:
    return [each for each in _content(parts) if isinstance(each, str)]
