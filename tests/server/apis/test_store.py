"""The store of responses, at its real limits."""

from itertools import count

import pytest

from cpuinfer.errors import RequestError
from cpuinfer.server import limits
from cpuinfer.server.apis.context import ClientIdentity
from cpuinfer.server.apis.responses.items import ItemReference, conversation
from cpuinfer.server.apis.responses.store import ResponseStore, StoreView
from cpuinfer.text.output.events import Text

MB = 10**6
_NUMBERS = count()


def keep(view, size=0, previous=None):
    """Store a response whose text has this size, and return its id."""
    number = next(_NUMBERS)
    response = {"id": f"resp_{number}", "output": [{"id": f"msg_{number}_0"}]}
    view.keeper([], previous and view.find(previous))(response, [Text("a" * size)])
    return response["id"]


def kept(store, ids, key=""):
    return [each for each in ids if store.get(each, key)]


def test_among_equals_what_was_used_longest_ago_is_evicted():
    store = ResponseStore()
    view = StoreView(store, ClientIdentity())
    ids = [keep(view) for _ in range(limits.STORE_RESPONSES)]
    view.find(ids[0])
    ids += [keep(view), keep(view)]
    assert kept(store, ids) == [ids[0], *ids[3:]]


@pytest.mark.parametrize(
    "other", [ClientIdentity("b", "10.0.0.1"), ClientIdentity("a", "10.0.0.2")]
)
@pytest.mark.parametrize(("size", "times"), [(0, limits.STORE_RESPONSES + 1), (8 * MB, 20)])
def test_the_key_or_address_that_holds_most_makes_room(other, size, times):
    store = ResponseStore()
    first = keep(StoreView(store, ClientIdentity("a", "10.0.0.1")), size)
    flood = [keep(StoreView(store, other), size) for _ in range(times)]
    assert store.get(first, "a") and store.get(flood[-1], other.key)
    assert not store.get(flood[0], other.key)


def test_large_responses_make_room_for_each_other_when_callers_look_alike():
    store = ResponseStore()
    view = StoreView(store, ClientIdentity())
    small = [keep(view, size) for size in (0, 20000, MB) for _ in range(10)]
    large = [keep(view, 8 * MB) for _ in range(40)]
    assert kept(store, small) == small
    assert kept(store, large) == large[-15:]


def test_a_long_conversation_makes_room_for_itself():
    store = ResponseStore()
    view = StoreView(store, ClientIdentity())
    other, turns = keep(view, 3 * MB), [keep(view, 3 * MB)]
    for _ in range(60):
        turns.append(keep(view, 3 * MB, turns[-1]))
    assert store.get(other, "") and store.get(turns[-1], "")
    assert len(kept(store, turns)) * 3 * MB <= limits.STORE_BYTES


def test_a_store_full_of_small_responses_still_takes_a_large_conversation():
    store = ResponseStore()
    view = StoreView(store, ClientIdentity())
    for _ in range(limits.STORE_RESPONSES):
        keep(view)
    large = keep(view, MB)
    for _ in range(1000):
        keep(view)
    assert view.find(large).conversation()[-1]["content"] == "a" * MB


def test_references_cannot_multiply_a_stored_text():
    view = StoreView(ResponseStore(), ClientIdentity())
    item_id = keep(view, 100000).replace("resp", "msg") + "_0"
    with pytest.raises(RequestError, match="at most 8388608 bytes"):
        conversation([ItemReference(type="item_reference", id=item_id)] * 100, view)
