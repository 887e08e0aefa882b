"""Hands out one group's pages, and counts who holds them. A recurrent slot is a page here."""

from collections.abc import Iterable

from cpuinfer.engine.cache.prefix import PrefixCache


class PagePool:
    """One group's pages, each of which is held, idle in the cache, free, or never touched.

    Only touched pages cost memory or bookkeeping. A new one is touched only while fewer than
    `idle_limit` are idle, so at most `idle_limit` more are touched than were ever held at once.
    """

    def __init__(self, size: int, idle_limit: int) -> None:
        self.size = size
        self.idle_limit = idle_limit
        self.cache = PrefixCache()
        self.holders: dict[int, int] = {}
        self.free: list[int] = []
        self.promised = 0  # Pages that sequences may count on, and have not taken yet.
        self.touched = 0  # Pages from here on have never been handed out.

    @property
    def available(self) -> int:
        return self.size - len(self.holders) - self.promised

    def take(self) -> int:
        """Take a page to write in. One must be available, or have been promised."""
        idle = self.cache.idle
        if self.free:
            page = self.free.pop()
        elif idle and (len(idle) >= self.idle_limit or self.touched == self.size):
            page = next(iter(idle))
            self.cache.remove(page)
        else:
            assert self.touched < self.size
            page = self.touched
            self.touched += 1
        self.holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        """Hold pages that the cache has."""
        for page in pages:
            self.holders[page] = self.holders.get(page, 0) + 1
            self.cache.idle.pop(page, None)

    def release(self, page: int, cold: bool = False) -> None:
        """Drop one hold on a page. Eviction is LRU, but a `cold` page goes before all others."""
        if self.holders[page] > 1:
            self.holders[page] -= 1
            return
        del self.holders[page]
        if page in self.cache:
            self.cache.idle[page] = None
            self.cache.idle.move_to_end(page, last=not cold)
        else:
            self.free.append(page)

    def publish(self, key: bytes, page: int) -> None:
        """Offer a held page to the cache. It replaces an equal one, unless that is held too."""
        self.forget(key)
        if self.cache.find(key) is None:
            self.cache.insert(key, page)

    def forget(self, key: bytes) -> None:
        """Free the key's page, if it has one that is idle."""
        page = self.cache.find(key)
        if page is not None and page not in self.holders:
            self.cache.remove(page)
            self.free.append(page)
