"""The events that a parser emits: deltas of content, reasoning and tool calls."""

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
    """A delta of a call's arguments, which are JSON. Only its first has `id` and `name`."""

    index: int
    text: str
    id: str | None = None
    name: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return a whole call as an assistant's message holds it."""
        function = {"name": self.name, "arguments": self.text}
        return {"id": self.id, "type": "function", "function": function}


Event = Text | Reasoning | Call


def continues(event: Event, earlier: Event) -> bool:
    """Return whether `event`, which follows `earlier`, extends the same part of the reply."""
    return type(event) is type(earlier) and not (isinstance(event, Call) and event.name)


def joined(events: Sequence[Event], kind: type[Text | Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))
