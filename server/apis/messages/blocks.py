"""The turns of Messages and their content blocks, and the Chat Completions messages for them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import model_validator

from cpuinfer.server.apis.body import Body, option
from cpuinfer.server.apis.parts import (
    FILE,
    Content,
    assistant_message,
    by_type,
    image,
    message,
    refuse_media,
    text_as,
)
from cpuinfer.server.apis.unsupported import MESSAGE_FIELDS, NeutralValues
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Call, Event, Reasoning, Text


class TextBlock(Body):
    type: Literal["text"]
    text: str

    def as_part(self) -> Event:
        return Text(self.text)

    def as_content(self) -> list[Content]:
        return [self.text]


class ImageSource(Body):
    data: str | None = option("In base64.")
    url: str | None = None


class ImageBlock(Body):
    type: Literal["image"]
    source: ImageSource | None = None

    def as_content(self) -> list[Content]:
        return [image(self.source.data or self.source.url if self.source else None)]


_Text = Annotated[TextBlock, by_type(TextBlock)]
TextBlocks = Annotated[list[_Text], FAIL_FAST, text_as(_Text, "text")]
_TextOrImage = Annotated[TextBlock | ImageBlock, by_type(TextBlock, ImageBlock)]


class TextSource(Body):
    type: Literal["text"]
    data: str


class ContentSource(Body):
    type: Literal["content"]
    content: Annotated[list[_TextOrImage], FAIL_FAST, text_as(_TextOrImage, "text")]


class FileSource(Body):
    type: Literal["base64", "url", "file"]


class DocumentBlock(Body):
    type: Literal["document"]
    source: Annotated[
        TextSource | ContentSource | FileSource, by_type(TextSource, ContentSource, FileSource)
    ]
    title: str | None = None
    context: str | None = None

    def as_content(self) -> list[Content]:
        heading = _heading(Document=self.title, Context=self.context)
        match self.source:
            case TextSource():
                return [*heading, self.source.data]
            case ContentSource():
                return [*heading, *_content(self.source.content)]
            case FileSource():
                return [*heading, FILE]


class SearchResultBlock(Body):
    type: Literal["search_result"]
    source: str
    title: str
    content: TextBlocks

    def as_content(self) -> list[Content]:
        return [*_heading(Title=self.title, Source=self.source), *_content(self.content)]


class ToolReferenceBlock(Body):
    """A tool that the client's search has found. Its definition is among the request's `tools`."""

    type: Literal["tool_reference"]
    tool_name: str

    def as_content(self) -> list[Content]:
        return [f"The tool {self.tool_name} is available."]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def as_part(self) -> Event:
        return Reasoning(self.thinking)


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def as_part(self) -> Event:
        return Call(0, json.dumps(self.input), self.id, self.name)


class HostedSearchBlock(Body):
    """A search that Anthropic ran in an earlier turn. Its pages are encrypted, so it is skipped."""

    type: Literal["server_tool_use", "web_search_tool_result", "tool_search_tool_result"]

    def as_part(self) -> Event:
        return Text("")


_Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
_ResultPart = Annotated[_Readable, by_type(*get_args(_Readable))]


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_ResultPart], FAIL_FAST, text_as(_ResultPart, "text")] | None = None
    is_error: bool | None = option("Puts `Error: ` before the content.")

    def as_message(self) -> Json:
        content = _content(self.content or ()) or [""]
        if self.is_error:  # No template has a place for it.
            first = content.pop(0) if isinstance(content[0], str) else ""
            content.insert(0, f"Error: {first}")
        return message("tool", content, tool_call_id=self.tool_use_id)


_AnyBlock = _Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock | HostedSearchBlock
_Block = Annotated[_AnyBlock, by_type(*get_args(_AnyBlock))]
_BLOCKS_OF = {
    "system": TextBlock,
    "user": _Readable | ToolResultBlock,
    "assistant": TextBlock | ThinkingBlock | ToolUseBlock | HostedSearchBlock,
}


class Turn(Body):
    UNSUPPORTED: ClassVar[NeutralValues] = {**MESSAGE_FIELDS, "output_config": ({},)}

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], FAIL_FAST, text_as(_Block, "text")]
    clear_at: Literal["next_user_message", "never"] | None = option("When it leaves the prompt.")

    @model_validator(mode="after")
    def _blocks_suit_role(self) -> Self:
        for block in self.content:
            if not isinstance(block, _BLOCKS_OF[self.role]):
                raise ValueError(f"the role {self.role} cannot have a {block.type} block")
        return self


def chat_messages(role: str, blocks: list[Any]) -> Iterator[Json]:
    """Write the blocks of one turn as messages."""
    if role == "assistant":
        yield assistant_message([block.as_part() for block in blocks])
        return
    # Templates want the results straight after their calls.
    yield from (block.as_message() for block in blocks if isinstance(block, ToolResultBlock))
    others = [block for block in blocks if not isinstance(block, ToolResultBlock)]
    if others or not blocks:
        yield message(role, _content(others))


def refuse_media_in_question(turns: Sequence[Turn], takes_images: bool) -> None:
    """Refuse media that the model cannot take, if the user has sent them since the last answer."""
    for index in reversed(range(len(turns))):
        if turns[index].role == "assistant":
            return
        for place, block in enumerate(turns[index].content):
            if isinstance(block, _Readable):
                path = f"messages[{index}].content[{place}]"
                refuse_media(block.as_content(), path, block.type, "messages", takes_images)


def _content(blocks: Iterable[_Readable]) -> list[Content]:
    return [content for block in blocks for content in block.as_content()]


def _heading(**lines: str | None) -> list[Content]:
    return [f"{name}: {text}" for name, text in lines.items() if text]
