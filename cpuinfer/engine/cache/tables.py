"""What one sequence holds of one group: pages of keys and values, or slots of recurrent state.

Both kinds have the same methods, which `StateCache` calls for every group in turn.
"""

import sys

from cpuinfer.engine.cache.pages import PagePool
from cpuinfer.engine.cache.prefix import Chain
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.sizing import pages_for

_NONE = -1
_SNAPSHOT_INTERVAL = 1024 // PAGE_TOKENS


class PageTable:
    """A sequence's block table: the pages of all its tokens, or those within a sliding window.

    If it is `frugal`, the pages that the window passes are the first to leave the cache, so that a
    long prompt recycles its own. Those that a mark needs stay as long as any other.
    """

    def __init__(self, pool: PagePool, chain: Chain, window: int, frugal: bool) -> None:
        self.pool = pool
        self._chain = chain
        self._behind = pages_for(window - 1) if window else sys.maxsize  # Pages read at a point.
        self._frugal = frugal
        self._pages: list[int] = []
        self._first = 0  # Earlier pages are not held.
        self._published = 0
        # Pages are taken as they are written, so that untouched memory is reached gradually.
        self._promised = 0

    @property
    def held(self) -> list[int]:
        return self._pages[self._first :]

    def points(self, last: int) -> set[int]:
        """Return the points up to `last` from which the cache lets the sequence resume."""
        find, key = self.pool.cache.find, self._chain.key
        points = {0}
        run = 0  # Consecutive cached pages.
        for point in range(1, last + 1):
            run = 0 if find(key(point)) is None else run + 1
            if run >= min(point, self._behind):
                points.add(point)
            elif self._behind >= last:
                break
        return points

    def fits(self, point: int, running: int) -> bool:
        """Whether it can start, leaving each running sequence a page to avoid preemption."""
        revived = sum(page not in self.pool.holders for page in self._cached(point))
        return revived + self._fresh(point) + running <= self.pool.available

    def start(self, point: int) -> None:
        cached = self._cached(point)
        self.pool.share(cached)
        self._first = point - len(cached)
        self._published = point
        self._pages = [_NONE] * self._first + cached
        self._promise(self._fresh(point))

    def reach(self) -> int:
        """Return the most tokens that there could be room for."""
        return (len(self._pages) + self._promised + self.pool.available) * PAGE_TOKENS

    def reserve(self, end: int) -> None:
        while len(self._pages) * PAGE_TOKENS < end:
            self._promise(-min(self._promised, 1))
            self._pages.append(self.pool.take())

    def grow(self, start: int, end: int) -> None:
        self.reserve(end)
        # Offered before they are computed: a step stores all its keys before any span attends.
        self._publish(end)

    def draft_room(self, start: int, running: int) -> int:
        pages = len(self._pages) + self._promised + max(self.pool.available - running, 0)
        return pages * PAGE_TOKENS - start

    def reserve_drafts(self, start: int, end: int) -> None:
        self.reserve(end)

    def entries(self, start: int, end: int) -> list[int]:
        return self._pages

    def commit(self, end: int) -> None:
        self._publish(end)
        while self._first < end // PAGE_TOKENS - self._behind:
            first = self._first
            wanted = any(0 < mark - first <= self._behind for mark in self._chain.marks)
            self.pool.release(self._pages[first], cold=self._frugal and not wanted)
            self._pages[first] = _NONE
            self._first += 1

    def release(self) -> None:
        self._promise(-self._promised)
        # Last page first: a prefix is then evicted from its end, and the rest stays of use.
        for page in reversed(self.held):
            self.pool.release(page)

    def _promise(self, pages: int) -> None:
        self._promised += pages
        self.pool.promised += pages

    def _cached(self, point: int) -> list[int]:
        ends = range(max(point - self._behind, 0) + 1, point + 1)
        pages = (self.pool.cache.find(self._chain.key(end)) for end in ends)
        return [page for page in pages if page is not None]

    def _fresh(self, point: int) -> int:
        """Count the new pages that make a whole window, or room for all tokens."""
        return min(pages_for(len(self._chain.tokens)), max(point, self._behind) + 1) - point

    def _publish(self, end: int) -> None:
        while self._published < end // PAGE_TOKENS and self._chain.keys:
            self.pool.publish(self._chain.key(self._published + 1), self._pages[self._published])
            self._published += 1


class SlotTable:
    """A sequence's recurrent state: a slot that steps update in place, and snapshots.

    A recurrent state cannot be cut back, so a snapshot is taken after each draft token. The cache
    gets one at marks, at intervals, and at an answer's latest point, which may prove its last.
    Those are left out if no slot is available.
    """

    def __init__(self, pool: PagePool, chain: Chain) -> None:
        self.pool = pool
        self._chain = chain
        self._current = _NONE
        self._drafts_start = 0
        self._snapshots: dict[int, int] = {}  # By the number of tokens that led to each.
        self._latest = 0  # The point of the answer's last snapshot.

    @property
    def held(self) -> list[int]:
        return [self._current, *self._snapshots.values()]

    def points(self, last: int) -> set[int]:
        return {0, *(point for point in range(1, last + 1) if self._cached(point) is not None)}

    def fits(self, point: int, running: int) -> bool:
        revived = point > 0 and self._cached(point) not in self.pool.holders
        return 1 + revived + self._spare(running) <= self.pool.available

    def start(self, point: int) -> None:
        if point and (slot := self._cached(point)) is not None:
            self.pool.share([slot])
            self._snapshots[point * PAGE_TOKENS] = slot
        self._current = self.pool.take()

    def reach(self) -> int:
        return sys.maxsize

    def reserve(self, end: int) -> None:
        """Do nothing: one slot has room for any number of tokens."""

    def grow(self, start: int, end: int) -> None:
        self._drafts_start = end
        chain = self._chain
        if not chain.keys:
            return
        for point in range(start // PAGE_TOKENS + 1, end // PAGE_TOKENS + 1):
            latest = point == len(chain.tokens) // PAGE_TOKENS
            wanted = latest or point in chain.marks or point % _SNAPSHOT_INTERVAL == 0
            if wanted and self.pool.available and self._cached(point) is None:
                self._snapshots[point * PAGE_TOKENS] = self.pool.take()

    def draft_room(self, start: int, running: int) -> int:
        # Half at most, since drafts evict cached snapshots.
        return max(self.pool.available - self._spare(running), 0) // 2

    def reserve_drafts(self, start: int, end: int) -> None:
        for position in range(start + 1, end + 1):
            self._snapshots[position] = self.pool.take()

    def entries(self, start: int, end: int) -> list[int]:
        slots = {
            start: self._current if start else _NONE,
            self._drafts_start: self._current,
        } | self._snapshots
        return [slots.get(position, _NONE) for position in range(start, end + 1)]

    def commit(self, end: int) -> None:
        marks = self._chain.marks
        for position, slot in list(self._snapshots.items()):
            point, rest = divmod(position, PAGE_TOKENS)
            if not rest and position <= end and self._chain.keys and slot not in self.pool.cache:
                self._publish(point, slot)
            if position != end:
                self.pool.release(slot, cold=point not in marks and point < max(marks))
                del self._snapshots[position]

    def release(self) -> None:
        for slot in self.held:
            self.pool.release(slot)

    def _cached(self, point: int) -> int | None:
        return self.pool.cache.find(self._chain.key(point))

    def _spare(self, running: int) -> int:
        """Count the slots that are left for the snapshots of running sequences."""
        return min(running, self.pool.size // 4)

    def _publish(self, point: int, slot: int) -> None:
        self.pool.publish(self._chain.key(point), slot)
        if point > max(*self._chain.marks, self._latest):
            if self._latest % _SNAPSHOT_INTERVAL:
                self.pool.forget(self._chain.key(self._latest))
            self._latest = point
