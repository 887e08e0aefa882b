"""Finished responses, kept in memory so that a conversation can go on from them."""

import secrets
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import pydantic_core

from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.server import limits
from cpuinfer.server.apis.context import ClientIdentity
from cpuinfer.server.apis.parts import assistant_message
from cpuinfer.server.apis.responses.shares import Shares
from cpuinfer.server.wire import Json, parse_object, to_json
from cpuinfer.text.output.events import Call, Event, Reasoning, Text

Keep = Callable[[Json, Sequence[Event]], None]  # Takes a response, and the parts of its output.

_PREFIXES = {Text: "msg", Reasoning: "rs", Call: "fc"}
_LONG_CONVERSATION_SHARE = 16  # A conversation is long once it holds a sixteenth of the store.


def new_id() -> str:
    """Make an unguessable id. Among clients with one key or none, it is the only secret."""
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


def check_repeated(fields: Json) -> None:
    """Refuse a request whose fields, which its stored response repeats, are too large to keep."""
    sizes = {name: len(to_json(value)) for name, value in fields.items()}
    if sum(sizes.values()) > limits.STORED_CONVERSATION_BYTES:
        largest = max(sizes, key=lambda name: sizes[name])
        raise RequestError(
            f"A stored response may repeat at most {limits.STORED_CONVERSATION_BYTES} bytes of its "
            f"request; shorten `{largest}`, or set store false.",
            largest,
        )


@dataclass(frozen=True)
class StoredResponse:
    """A response with its whole conversation, so that it outlives the responses before it."""

    reply: bytes
    messages: bytes  # Without the instructions.
    output: dict[str, Event]  # By item id.
    identity: ClientIdentity
    conversation_id: str  # The id of the conversation's first response.

    @property
    def size(self) -> int:
        """The bytes that it counts for. The minimum bounds the number of responses."""
        output = sum(sys.getsizeof(part.text) for part in self.output.values())
        minimum = limits.STORE_BYTES // limits.STORE_RESPONSES
        return max(len(self.reply) + len(self.messages) + output, minimum)

    def conversation(self) -> list[Json]:
        """Return the messages up to the end of this response."""
        earlier = parse_object(self.messages, "stored conversation")["messages"]
        return [*earlier, assistant_message([*self.output.values()])]


class ResponseStore:
    """All clients' responses, in bounded memory. Any thread may use it.

    When it is full, eviction picks the API key that holds most, then that key's largest client
    address, then that address's largest group. A group is the long conversations, or the responses
    of one size to a power of two. Groups part clients that share an address, as behind a proxy.
    """

    def __init__(self) -> None:
        self._stored: dict[str, StoredResponse] = {}
        self._shares = Shares()
        self._paths: dict[str, tuple[Hashable, ...]] = {}  # Each response's place in the shares.
        self._conversation_sizes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def get(self, response_id: str, key: str) -> StoredResponse | None:
        """Return the response if it is stored under this API key, and mark it as used."""
        with self._lock:
            stored = self._stored.get(response_id)
            if stored is None or stored.identity.key != key:
                return None
            self._shares.touch(self._paths[response_id], response_id)
            return stored

    def add(self, response_id: str, stored: StoredResponse) -> None:
        size = stored.size
        with self._lock:
            while self._stored and self._shares.size + size > limits.STORE_BYTES:
                self._remove(self._shares.next_to_evict())
            held = self._conversation_sizes[stored.conversation_id]
            is_long = held * _LONG_CONVERSATION_SHARE >= limits.STORE_BYTES
            group = "long conversations" if is_long else size.bit_length()
            self._stored[response_id] = stored
            self._paths[response_id] = (stored.identity.key, stored.identity.address, group)
            self._shares.add(self._paths[response_id], response_id, size)
            self._conversation_sizes[stored.conversation_id] += size

    def discard(self, response_id: str) -> None:
        with self._lock:
            if response_id in self._stored:
                self._remove(response_id)

    def _remove(self, response_id: str) -> None:
        stored = self._stored.pop(response_id)
        self._shares.remove(self._paths.pop(response_id), response_id, stored.size)
        self._conversation_sizes[stored.conversation_id] -= stored.size
        if not self._conversation_sizes[stored.conversation_id]:
            del self._conversation_sizes[stored.conversation_id]


class StoreView:
    """The store as one client sees it. Another key's response is missing, like an unknown one."""

    def __init__(self, store: ResponseStore, identity: ClientIdentity) -> None:
        self._store = store
        self._identity = identity

    def keeper(self, messages: Sequence[Json], previous: StoredResponse | None = None) -> Keep:
        """Return a function that stores the response to `messages`. Too many are refused now."""
        messages_json = pydantic_core.to_json({"messages": messages})
        check_size(len(messages_json))
        conversation_id = previous.conversation_id if previous else None

        def keep(response: Json, parts: Sequence[Event]) -> None:
            output = {
                item["id"]: part for item, part in zip(response["output"], parts, strict=True)
            }
            first_id = conversation_id or response["id"]
            stored = StoredResponse(
                to_json(response), messages_json, output, self._identity, first_id
            )
            self._store.add(response["id"], stored)

        return keep

    def find(self, response_id: str, param: str | None = None) -> StoredResponse:
        if stored := self._store.get(response_id, self._identity.key):
            return stored
        raise _missing("response", response_id, param)

    def item(self, item_id: str) -> Event:
        response_id = f"resp_{item_id.partition('_')[2].partition('_')[0]}"
        stored = self._store.get(response_id, self._identity.key)
        if stored is None or item_id not in stored.output:
            raise _missing("item", item_id, "input")
        return stored.output[item_id]

    def delete(self, response_id: str) -> None:
        self.find(response_id)
        self._store.discard(response_id)


def _missing(what: str, name: str, param: str | None) -> RequestError:
    return RequestError(
        f"The {what} {name!r:.80} is not stored. Only the latest are, until the server stops.",
        param,
        ErrorKind.NOT_FOUND,
    )
