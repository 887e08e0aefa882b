"""Finished responses, kept in memory so that a conversation can go on from them."""

import secrets
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pydantic_core

from cpuinfer.errors import Kind, RequestError
from cpuinfer.server import limits
from cpuinfer.server.apis.parts import assistant_message
from cpuinfer.server.wire import Json, parse_object, to_json
from cpuinfer.text.events import Call, Event, Reasoning, Text

Keep = Callable[[Json, Sequence[Event]], None]  # Takes a response, and the parts of its output.

_PREFIXES = {Text: "msg", Reasoning: "rs", Call: "fc"}


def new_id() -> str:
    """It cannot be guessed, which is all that keeps one client from another's responses."""
    return f"resp_{secrets.token_hex(16)}"


def item_id(response_id: str, index: int, part: Event) -> str:
    return f"{_PREFIXES[type(part)]}{response_id.removeprefix('resp')}_{index}"


def check_size(size: int) -> None:
    if size > limits.STORED_CONVERSATION_BYTES:
        raise RequestError(
            f"A stored conversation may have at most {limits.STORED_CONVERSATION_BYTES} bytes; "
            "send all its items, with store false.",
            "input",
        )


@dataclass(frozen=True)
class Stored:
    """It holds its whole conversation, and so outlives the responses before it."""

    reply: bytes
    asked: bytes  # The messages, without the instructions.
    output: dict[str, Event]  # By item id.

    @cached_property
    def size(self) -> int:
        output = sum(sys.getsizeof(part.text) for part in self.output.values())
        return len(self.reply) + len(self.asked) + output


class Store:
    """What was used longest ago makes room. Any thread may use it."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def keeper(self, messages: Sequence[Json]) -> Keep:
        """For the response to `messages`. Too many are refused now, before it is generated."""
        asked = pydantic_core.to_json({"messages": messages})
        check_size(len(asked))

        def keep(response: Json, parts: Sequence[Event]) -> None:
            output = {
                item["id"]: part for item, part in zip(response["output"], parts, strict=True)
            }
            self._add(response["id"], Stored(to_json(response), asked, output))

        return keep

    def find(self, response_id: str, param: str | None = None) -> Stored:
        with self._lock:
            if response_id not in self._stored:
                raise _missing("response", response_id, param)
            self._stored.move_to_end(response_id)
            return self._stored[response_id]

    def conversation(self, response_id: str) -> list[Json]:
        """Up to the end of this response."""
        stored = self.find(response_id, "previous_response_id")
        asked = parse_object(stored.asked, "stored conversation")["messages"]
        return [*asked, assistant_message([*stored.output.values()])]

    def item(self, item_id: str) -> Event:
        response_id = f"resp_{item_id.partition('_')[2].partition('_')[0]}"
        with self._lock:
            if response_id not in self._stored or item_id not in self.find(response_id).output:
                raise _missing("item", item_id, "input")
            return self._stored[response_id].output[item_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._size -= self.find(response_id).size
            del self._stored[response_id]

    def _add(self, response_id: str, stored: Stored) -> None:
        with self._lock:
            self._stored[response_id] = stored
            self._size += stored.size
            while self._size > limits.STORE_BYTES or len(self._stored) > limits.STORE_RESPONSES:
                self.delete(next(iter(self._stored)))


def _missing(what: str, name: str, param: str | None) -> RequestError:
    return RequestError(
        f"The {what} {name!r:.80} is not stored. Only the latest are, until the server stops.",
        param,
        Kind.NOT_FOUND,
    )
