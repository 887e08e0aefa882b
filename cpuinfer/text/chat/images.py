"""Takes images through a chat template, and writes their tokens into the prompt.

On the way an image is a mark in its message's text, so whatever joins or moves messages keeps it.
The template gets it as an image part where it knows what to do with one.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress

from cpuinfer.errors import RequestError
from cpuinfer.images.conversation import ConversationImages, ImagePart
from cpuinfer.text.chat.escaping import ESCAPE
from cpuinfer.text.grammars.keywords import JsonObject

_MARK = re.compile(rf"({ESCAPE}i\d+i)")
_TILE = re.compile(rf"{ESCAPE}t(\d+),(\d+)t")
_ROLES_TO_TRY = (("user", "tool", "assistant", "system"), ("user", "tool"), ("user",))


def take_images(chat: list[JsonObject]) -> tuple[list[ImagePart], list[tuple[int, int]]]:
    """Put empty texts in place of images. Return them, and the message and part of each."""
    places = [
        (number, index)
        for number, message in enumerate(chat)
        if isinstance(message["content"], list)
        for index, part in enumerate(message["content"])
        if isinstance(part, ImagePart)
    ]
    parts = [chat[number]["content"][index] for number, index in places]
    for number, index in places:
        chat[number]["content"][index] = ""
    return parts, places


def mark_images(escaped: list[JsonObject], places: list[tuple[int, int]]) -> None:
    for image, (number, index) in enumerate(places):
        escaped[number]["content"][index] = f"{ESCAPE}i{image}i"


def render_images(
    render: Callable[[list[JsonObject]], str], messages: list[JsonObject], marker: str
) -> str:
    """Return a template's output, with each image's mark in place of the template's `marker`."""
    for roles in _ROLES_TO_TRY:
        with_parts, marks = _with_image_parts(messages, roles)
        with suppress(Exception):  # A template is a program, and may raise anything.
            first, *others = render(with_parts).split(marker)
            return first + "".join(mark + text for mark, text in zip(marks, others, strict=True))
    return render(messages)


def _with_image_parts(
    messages: list[JsonObject], roles: Collection[str]
) -> tuple[list[JsonObject], list[str]]:
    changed, marks = [], []
    for message in messages:
        content = message["content"] or ""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        found = [mark for part in parts for mark in _MARK.findall(part.get("text", ""))]
        if found and message["role"] in roles:
            message = message | {"content": [each for part in parts for each in _split(part)]}
            marks += found
        changed.append(message)
    return changed, marks


def _split(part: JsonObject) -> list[JsonObject]:
    if not _MARK.search(part.get("text", "")):
        return [part]
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": text}
        for index, text in enumerate(_MARK.split(part["text"]))
        if text
    ]


def encode_with_images(
    text: str,
    images: ConversationImages,
    encode: Callable[[str], list[int]],
    placeholder: int,
    limit: int | None,
) -> list[int]:
    """Encode rendered text, with a `placeholder` for each row of its images' tiles."""

    def expanded(mark: re.Match[str]) -> str:
        image = int(mark[0][len(ESCAPE) + 1 : -1])
        first, *others = images.texts(image)
        return first + "".join(f"{ESCAPE}t{image},{n}t{after}" for n, after in enumerate(others))

    first, *rest = _TILE.split(_MARK.sub(expanded, text))
    ids = encode(first)
    for image, tile, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        ids += [placeholder] * images.place(int(image), int(tile), len(ids))
        ids += encode(after)
        if limit is not None and len(ids) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens. The prompt is too long: "
                f"it has {len(ids)} tokens by the end of image {int(image) + 1}.",
                "messages",
            )
    return ids
