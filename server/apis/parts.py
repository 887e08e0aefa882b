"""Code that Responses and Messages share. Their answer is a list of reasoning, texts and calls."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

import pydantic_core
from pydantic import BaseModel, BeforeValidator, WrapValidator, field_validator

from cpuinfer.errors import RequestError
from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.hosted import HostedTool, is_hosted_tool
from cpuinfer.server.apis.reasoning import ReasoningBody, ReasoningOptions
from cpuinfer.server.apis.sampling import SamplingBody
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.wire import Json, event
from cpuinfer.text.chat.tools import ToolFunction
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Call, Event, Reasoning, Text, continues, joined

Events = Iterable[Json]  # Of a stream. Each has its name as its `type`.


# A piece of a message: text, or a part of Chat Completions that stands for media.
Content = str | Json
AUDIO: Json = {"type": "input_audio"}
FILE: Json = {"type": "file"}


def by_type(*kinds: type[BaseModel], hosted: type[HostedTool] | None = None) -> WrapValidator:
    """Read an object as the kind that has its `type`; without a `type`, as the first kind.

    Any other type is refused by name, unless it is a hosted tool and there is a kind for those.
    """
    named = {name: k for k in kinds for name in get_args(k.model_fields["type"].annotation)}
    default = next(iter(named))

    def validate(sent: Any, _: object) -> BaseModel:
        if not isinstance(sent, dict):
            raise ValueError("must be an object")
        name = sent.get("type") or default
        kind = named.get(name) if isinstance(name, str) else None
        if kind is None and is_hosted_tool(sent):
            kind = hosted
        if kind is None:
            raise ValueError(f"the type {name!r:.64} is not served here, only {', '.join(named)}")
        return kind.model_validate(sent | {"type": name})

    return WrapValidator(validate)


def text_as(item: Any, field: str, **others: str) -> BeforeValidator:
    """Let a string stand for a list of one `item`, which has it as its `field`."""
    return BeforeValidator(
        lambda sent: [{field: sent, **others}] if isinstance(sent, str) else sent,
        json_schema_input_type=str | Annotated[list[item], FAIL_FAST],
    )


def message(role: str, content: Sequence[Content], **more: str) -> Json:
    """Build a message in the form of Chat Completions."""
    if len(content) <= 1 and all(isinstance(each, str) for each in content):
        return {"role": role, **more, "content": content[0] if content else ""}
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return {"role": role, **more, "content": parts}


def image(url: str | None) -> Json:
    return {"type": "input_image", "image_url": url}


def refuse_media(
    content: Sequence[Content], path: str, sent_type: str, param: str, takes_images: bool
) -> None:
    """Refuse media in the last user message. Anywhere else, the model gets a note instead."""
    media = {each["type"] for each in content if isinstance(each, dict)}
    if media - ({"input_image"} if takes_images else set()):
        read = "text and images" if takes_images else "text"
        message = f"{path}: the type {sent_type!r} has media, and this model reads only {read}."
        raise RequestError(message, param)


def parse_arguments(arguments: str, cut: bool | Literal["trailing-strings"]) -> Json | None:
    """Parse a call's arguments, or those so far if it was `cut` short. Malformed ones give None."""
    try:
        parsed = pydantic_core.from_json(arguments or "{}", allow_inf_nan=False, allow_partial=cut)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def assistant_message(parts: Sequence[Event]) -> Json:
    """Build the message that Chat Completions would have given for these parts."""
    return {
        "role": "assistant",
        "content": joined(parts, Text),
        "reasoning": joined(parts, Reasoning) or None,
        "tool_calls": [part.as_dict() for part in parts if isinstance(part, Call)] or None,
    }


def chat_tools(tools: Iterable[ToolFunction]) -> list[Json] | None:
    """Write tools in the form of Chat Completions."""
    written = []
    for tool in tools:
        function = {name: value for name, value in tool if name in ToolFunction.model_fields}
        function = {name: value for name, value in function.items() if value is not None}
        written.append({"type": "function", "function": function})
    return written or None


class PartsBody(SamplingBody, ReasoningBody):
    n: Literal[1] | None = None
    n_cmpl: Literal[1] | None = None

    @field_validator("reasoning")
    @classmethod
    def _keeps_reasoning(cls, reasoning: ReasoningOptions | None) -> ReasoningOptions | None:
        if reasoning and reasoning.exclude:
            raise ValueError("exclude is supported only in Chat Completions")
        return reasoning


class PartsWriter(Writer):
    """Streams each part as its opening, its pieces and its closing. There is always a part."""

    def __init__(self, context: Context, body: PartsBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self.answer = self.answers[0]
        self.model = context.model_name
        self._fingerprint = context.model.fingerprint
        self._index = -1
        self._open: list[Event] = []  # The pieces of the part at `_index`.

    @abstractmethod
    def opened(self, index: int, part: Event) -> Events: ...

    @abstractmethod
    def grown(self, index: int, piece: Event) -> Events: ...

    @abstractmethod
    def closed(self, index: int, part: Event) -> Events: ...

    @property
    def parts(self) -> list[Event]:
        return self.answer.parts or [Text("")]

    def extra_fields(self) -> Json:
        """Return the fields that this server adds to a reply."""
        written: Json = {"system_fingerprint": self._fingerprint, "seed": self.generation.seed}
        if self.with_ids:
            written["prompt_token_ids"] = self.generation.prompts[0].request.prompt
            written["token_ids"] = self.answer.token_ids.tolist()
        return written

    def framed(self, events: Events) -> bytes:
        return b"".join([event(each, each["type"]) for each in events])

    def write(self, delta: Delta) -> bytes:
        return self.framed(self.events(delta))

    def events(self, delta: Delta) -> Events:
        pieces = delta.events
        if delta.finish and not pieces and not self._open:
            pieces = [Text("")]
        for piece in pieces:
            if not (self._open and continues(piece, self._open[0])):
                yield from self._close()
                self._index += 1
                yield from self.opened(self._index, replace(piece, text=""))
            self._open.append(piece)
            if piece.text:
                yield from self.grown(self._index, piece)
        self.answer.add(delta)  # Only now, so that `closed` sees a finish for the last part alone.
        if delta.finish:
            yield from self._close()

    def _close(self) -> Events:
        if pieces := self._open:
            self._open = []
            text = "".join(piece.text for piece in pieces)
            yield from self.closed(self._index, replace(pieces[0], text=text))
