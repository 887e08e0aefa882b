"""The prefix cache, which finds a sequence's state by a hash of the tokens that led to it."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256

from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.images import PromptImages

# Chat templates write up to this many of a prompt's last tokens differently in the next turn.
_REWRITTEN_TOKENS = 8

# Each kind of key hashes its own first byte, so no salt can be made to stand for a prefix.


def root_key(salt: str | None) -> bytes:
    """Return the first key of a hash chain, which requests with an equal salt share."""
    return sha256(b"n" if salt is None else b"s" + salt.encode(errors="surrogatepass")).digest()


def adapted_key(root: bytes, adapter: str) -> bytes:
    """Return the root for the requests that also share the digest of an adapter."""
    return sha256(b"a" + root + adapter.encode()).digest()


def page_key(parent: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    return sha256(b"p" + parent + array("i", tokens).tobytes() + images).digest()


def prompt_keys(
    root: bytes, prompt: Sequence[int], images: PromptImages | None = None
) -> tuple[bytes, ...]:
    """Return the root, then a key for each full page."""
    chain = Chain(prompt, [root], images)
    chain.key(len(prompt) // PAGE_TOKENS)
    return tuple(chain.keys)


class Chain:
    """The hash chain over a sequence's tokens. Point n is the end of their first n pages."""

    def __init__(
        self, tokens: Sequence[int], keys: Iterable[bytes], images: PromptImages | None = None
    ) -> None:
        self.tokens = tokens  # The prompt; its owner appends to it.
        self.keys = list(keys)  # Of the points from 0. Without any, nothing is cached.
        self._image_digests = images.page_digests() if images else {}
        # Where others are likely to resume: a repeat or a follower, and the next turn.
        self.marks = {max(len(tokens) - back, 0) // PAGE_TOKENS for back in (1, _REWRITTEN_TOKENS)}

    def key(self, point: int) -> bytes:
        """Return the key of the page that ends at the point, and of the recurrent state there."""
        keys = self.keys
        while len(keys) <= point:
            end = len(keys) * PAGE_TOKENS
            images = self._image_digests.get(len(keys) - 1, b"")
            keys.append(page_key(keys[-1], self.tokens[end - PAGE_TOKENS : end], images))
        return keys[point]


class PrefixCache:
    """A one-to-one map of keys and pages. Those that no sequence holds are idle, and may go."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # The next to go first.

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def insert(self, key: bytes, page: int) -> None:
        self._pages[key] = page
        self._keys[page] = key

    def remove(self, page: int) -> None:
        del self._pages[self._keys.pop(page)]
        self.idle.pop(page, None)
