"""Hands out KV pages, and counts who holds them."""

from collections.abc import Sequence

from cpuinfer.engine.cache.prefix import PrefixCache


class PagePool:
    """Every page is in exactly one state: held, idle in the cache, free, or never touched.

    Only touched pages cost memory or bookkeeping. A new one is touched only while fewer than
    `idle_limit` are idle, so at most `idle_limit` more are touched than were ever held at once.
    """

    def __init__(self, size: int, idle_limit: int) -> None:
        self.size = size
        self.idle_limit = idle_limit
        self.cache = PrefixCache()
        self.holders: dict[int, int] = {}
        self.free: list[int] = []
        self.touched = 0  # Pages from here on have never been handed out.

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def take(self) -> int:
        """A page to write in. One must be available."""
        idle = len(self.cache.idle)
        if self.free:
            page = self.free.pop()
        elif idle and (idle >= self.idle_limit or self.touched == self.size):
            page = self.cache.evict()
        else:
            assert self.touched < self.size
            page = self.touched
            self.touched += 1
        self.holders[page] = 1
        return page

    def share(self, pages: Sequence[int]) -> None:
        """Hold pages that the cache matched."""
        for page in pages:
            self.holders[page] = self.holders.get(page, 0) + 1
            self.cache.idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: a prefix is then evicted from its end, and the rest stays of use.
        for page in reversed(pages):
            if self.holders[page] > 1:
                self.holders[page] -= 1
                continue
            del self.holders[page]
            if page in self.cache:
                self.cache.idle[page] = None
            else:
                self.free.append(page)
