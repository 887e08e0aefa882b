"""The pieces of an answer: of its text, its thoughts and its calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """More of a call's arguments, which are JSON. Only a call's first event has `id` and `name`."""

    index: int
    text: str
    id: str | None = None
    name: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """A whole call, as an assistant's message holds it."""
        function = {"name": self.name, "arguments": self.text}
        return {"id": self.id, "type": "function", "function": function}


Event = Text | Reasoning | Call


def continues(event: Event, earlier: Event) -> bool:
    """Whether `event` is more of the part that `earlier` belongs to, given that it comes next."""
    return type(event) is type(earlier) and not (isinstance(event, Call) and event.name)


def joined(events: Sequence[Event], kind: type[Text | Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))
