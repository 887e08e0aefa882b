"""Finds full KV pages again by the tokens that led to them."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256

# Each kind of key hashes its own first byte, so no salt can be made to stand for a prefix.


def root_key(salt: str | None) -> bytes:
    """The start of a chain that requests with an equal salt share."""
    return sha256(b"n" if salt is None else b"s" + salt.encode(errors="surrogatepass")).digest()


def private_key(number: int) -> bytes:
    """The start of a chain that only the choices of one request share."""
    return sha256(b"r%d" % number).digest()


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return sha256(b"p" + parent + array("i", tokens).tobytes()).digest()


class PrefixCache:
    """A one-to-one map of keys and pages. Those that no sequence holds are idle, and may go."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of `keys` that is here."""
        pages = []
        for key in keys:
            page = self._pages.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def insert(self, key: bytes, page: int) -> None:
        """Offer a full page. If its key is taken, it stays its sequence's own."""
        if key not in self._pages:
            self._pages[key] = page
            self._keys[page] = key

    def evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        return page
