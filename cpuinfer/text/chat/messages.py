"""Checks OpenAI chat messages, and puts them into one plain form."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictStr, model_validator

from cpuinfer.errors import RequestError
from cpuinfer.images.conversation import ImagePart
from cpuinfer.sampling_params import expects
from cpuinfer.text.chat.validation import FAIL_FAST, RequestFields

MAX_MESSAGES = 10_000
_NotContinued = Annotated[Literal[False] | None, expects("false; use `continue_final_message`")]


class TextPart(RequestFields):
    type: Literal["text"]
    text: StrictStr


class RefusalPart(RequestFields):
    type: Literal["refusal"]
    text: StrictStr = Field(alias="refusal")


class MediaPart(RequestFields):
    """An image, sound or file. A model that cannot take it gets a note in its place."""

    type: Literal[
        "image_url", "image", "input_image", "image_pil", "input_audio", "audio_url", "audio",
        "video_url", "video", "file", "input_file",
    ]  # fmt: skip

    image_url: Annotated[Any, Field(description='A data: URL, or {"url": that}.')] = None
    # Where transformers' and vLLM's messages have an image in Python.
    image: Any = None
    url: Any = None
    image_pil: Any = None

    @property
    def kind(self) -> str:
        return self.type.removeprefix("input_").partition("_")[0]

    @property
    def source(self) -> object:
        given = (self.image_url, self.image, self.url, self.image_pil)
        source = next((each for each in given if each is not None), None)
        return source.get("url") if isinstance(source, Mapping) else source


def media_note(kind: str, takes_images: bool = False) -> str:
    return f"[{kind} left out: this model reads only text{' and images' if takes_images else ''}]"


class CalledFunction(RequestFields):
    name: StrictStr
    arguments: Annotated[StrictStr | dict[str, Any] | None, expects("JSON text or an object")] = (
        None
    )


class MessageCall(RequestFields):
    id: StrictStr | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(RequestFields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        StrictStr
        | Annotated[list[TextPart | RefusalPart | MediaPart | StrictStr], FAIL_FAST]
        | None,
        expects('a string or a list of parts, such as {"type": "text", "text": ...}'),
    ] = None
    refusal: StrictStr | None = None
    reasoning: StrictStr | None = None
    reasoning_content: StrictStr | None = None
    name: StrictStr | None = None
    tool_call_id: StrictStr | None = None
    tool_calls: Annotated[list[MessageCall], FAIL_FAST] | None = None
    thinking: StrictStr | None = None
    images: Annotated[list[Any] | None, expects("a list")] = None
    prefix: _NotContinued = None
    partial: _NotContinued = None
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("must have `content`")
        return self


class _Conversation(RequestFields):
    messages: Annotated[list[Message], FAIL_FAST]


def normalise(
    messages: Sequence[Mapping[str, Any]], takes_images: bool = False
) -> list[dict[str, Any]]:
    """Return copies without null fields, whose `content` is a string or a list of strings.

    If the model `takes_images`, a list may also have `ImagePart`s.
    Templates print keys in the sender's order, unknown ones too, so those are kept.
    """
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise RequestError(
            f"`messages` must be a list of at least one message and at most {MAX_MESSAGES}.",
            "messages",
        )
    checked = _Conversation.checked(messages=messages).messages
    _refuse_media_in_question(checked, takes_images)
    return [
        _normalised(sent, message, f"messages[{index}]", takes_images)
        for index, (sent, message) in enumerate(zip(messages, checked, strict=True))
    ]


def _refuse_media_in_question(messages: list[Message], takes_images: bool) -> None:
    """Refuse media in a last user message that has no answer yet, since that asks about them."""
    for index, message in reversed(list(enumerate(messages))):
        if message.role == "assistant":
            return
        if message.role == "user":
            parts = message.content if isinstance(message.content, list) else []
            faults = [
                f"content: has a part of type {part.type!r}"
                for part in parts
                if isinstance(part, MediaPart) and not (takes_images and part.kind == "image")
            ]
            if message.images and not takes_images:
                faults.append("images: not empty")
            if faults:
                served = "text and images are" if takes_images else "text is"
                error = f"messages[{index}].{faults[0]}; only {served} served"
                raise RequestError(error, "messages")
            return


def _normalised(
    sent: Mapping[str, Any], checked: Message, path: str, takes_images: bool
) -> dict[str, Any]:
    message = {key: value for key, value in dict(sent).items() if value is not None}
    if checked.role == "developer":
        message["role"] = "system"
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            {**call, "function": _with_parsed_arguments(call["function"])} for call in calls
        ]
    if reasoning := checked.reasoning_content or checked.reasoning or checked.thinking:
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    content = checked.content or checked.refusal or ""
    if isinstance(content, str) and not checked.images:
        return message | {"content": content}
    parts = [content] if isinstance(content, str) else content
    texts = [_part(part, f"{path}.content[{i}]", takes_images) for i, part in enumerate(parts)]
    if checked.images:  # As Ollama sends them.
        del message["images"]
        images = [ImagePart(each, f"{path}.images[{i}]") for i, each in enumerate(checked.images)]
        texts = [*images, *texts] if takes_images else [*texts, media_note("image")]
    return message | {"content": texts}


def _part(
    part: TextPart | RefusalPart | MediaPart | str, path: str, takes_images: bool
) -> str | ImagePart:
    if not isinstance(part, MediaPart):
        return part if isinstance(part, str) else part.text
    if part.kind != "image" or not takes_images:
        return media_note(part.kind, takes_images)
    # Other APIs' images have this type, and are elsewhere in their requests.
    return ImagePart(part.source, None if part.type == "input_image" else path)


def _with_parsed_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments, which templates write with `tojson`. Invalid JSON stays text."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments)
            json.dumps(parsed, ensure_ascii=False).encode()  # Fails for half a surrogate pair.
            arguments = parsed
    return {**function, "arguments": arguments}


def content_texts(message: Mapping[str, Any]) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else content
