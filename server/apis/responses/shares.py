"""The accounts of who holds how much of the store, which decide what is evicted next."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class Shares:
    """A tree of holders, with the bytes under each. A path leads from its root to a response."""

    def __init__(self) -> None:
        self.size = 0
        self._children: dict[Hashable, Shares] = {}
        self._responses: OrderedDict[str, None] = OrderedDict()  # Least recently used first.

    def add(self, path: Sequence[Hashable], response_id: str, size: int) -> None:
        self.size += size
        if path:
            self._children.setdefault(path[0], Shares()).add(path[1:], response_id, size)
        else:
            self._responses[response_id] = None

    def remove(self, path: Sequence[Hashable], response_id: str, size: int) -> None:
        self.size -= size
        if not path:
            del self._responses[response_id]
            return
        child = self._children[path[0]]
        child.remove(path[1:], response_id, size)
        if not child.size:
            del self._children[path[0]]

    def touch(self, path: Sequence[Hashable], response_id: str) -> None:
        if path:
            self._children[path[0]].touch(path[1:], response_id)
        else:
            self._responses.move_to_end(response_id)

    def next_to_evict(self) -> str:
        """Return the least recently used response under the largest holder at each level."""
        if self._children:
            return max(self._children.values(), key=lambda child: child.size).next_to_evict()
        return next(iter(self._responses))
