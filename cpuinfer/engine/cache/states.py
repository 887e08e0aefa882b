"""A sequence's state in all of a model's groups, behind one interface."""

from collections.abc import Sequence

from cpuinfer.engine.cache.pages import PagePool
from cpuinfer.engine.cache.prefix import Chain
from cpuinfer.engine.cache.tables import PageTable, SlotTable
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.batch import NO_TABLE_INDEX, Span, StateGroup


class State:
    """The pages and slots of a running sequence, filled by its first `computed` tokens."""

    def __init__(
        self, tables: Sequence[PageTable | SlotTable], point: int, free_table_indices: list[int]
    ) -> None:
        self.tables = tables
        # Most steps stay within a page, and then only these tables have anything to do.
        self._slot_tables = [table for table in tables if isinstance(table, SlotTable)]
        self.computed = self._matched = point * PAGE_TOKENS
        self._free_table_indices = free_table_indices
        self._table_index = NO_TABLE_INDEX

    def start(self) -> None:
        """Hold what was matched, and room for all tokens or a whole window."""
        for table in self.tables:
            table.start(self.computed // PAGE_TOKENS)
        if self._free_table_indices:
            self._table_index = self._free_table_indices.pop()

    def reserve(self, tokens: int = 1) -> bool:
        """Hold room for the next tokens. Returns False if there is none."""
        if tokens == 1 and self.computed % PAGE_TOKENS:
            return True
        if self.reach() < self.computed + tokens:
            return False
        for table in self.tables:
            table.reserve(self.computed + tokens)
        return True

    def reach(self) -> int:
        """Return the most tokens that there could be room for."""
        return min(table.reach() for table in self.tables)

    def grow(self, end: int) -> int:
        """Take room up to at most `end`, and return where the next step must end."""
        start = self.computed
        same_page = start % PAGE_TOKENS and end // PAGE_TOKENS == start // PAGE_TOKENS
        if not same_page:
            end = min(end, self.reach())
        for table in self._slot_tables if same_page else self.tables:
            table.grow(start, end)
        return end

    def draft_room(self, start: int, running: int) -> int:
        """Count the draft tokens that fit after `start`, in room that nobody is about to need."""
        return min(table.draft_room(start, running) for table in self.tables)

    def reserve_drafts(self, start: int, end: int) -> None:
        """Hold room for draft tokens, such that any number of them can be committed."""
        for table in self.tables:
            table.reserve_drafts(start, end)

    def span(self, tokens: Sequence[int], start: int, outputs: int) -> Span:
        """Return the runner's input for these tokens. The first span sends whole tables."""
        tables = [table.entries(start, start + len(tokens)) for table in self.tables]
        kept = start // PAGE_TOKENS if start > self._matched else 0
        return Span(tokens, start, tables, outputs, self._table_index, kept)

    def reserve_head(self, end: int, running: int) -> bool:
        """Hold pages for a draft head's keys, in room that nobody is about to need."""
        paged = [table for table in self.tables if isinstance(table, PageTable)]
        if any(table.draft_room(end, running) < 0 for table in paged):
            return False
        for table in paged:
            table.reserve(end)
        return True

    def head_span(self, tokens: Sequence[int], start: int, outputs: int) -> Span:
        """Return a draft head's input for these tokens. It touches no recurrent state."""
        end, no_slots = start + len(tokens), [-1] * (len(tokens) + 1)
        tables = [
            table.entries(start, end) if isinstance(table, PageTable) else no_slots
            for table in self.tables
        ]
        return Span(tokens, start, tables, outputs)

    def commit(self, end: int) -> None:
        """Keep what the first `end` tokens left, and drop the draft tokens behind them."""
        same_page = end // PAGE_TOKENS == self.computed // PAGE_TOKENS
        self.computed = end
        for table in self._slot_tables if same_page else self.tables:
            table.commit(end)

    def release(self) -> None:
        for table in self.tables:
            table.release()
        if self._table_index != NO_TABLE_INDEX:
            self._free_table_indices.append(self._table_index)


class StateCache:
    """A pool for each group, cut down to `pages` of context.

    Past `idle_pages` that no sequence holds, cached pages are evicted before new ones are touched.
    A state takes one of the runner's `table_indices` while any is free.
    """

    def __init__(
        self, groups: Sequence[StateGroup], pages: int, idle_pages: int, table_indices: int
    ) -> None:
        self.pages = pages
        self._table_indices = table_indices
        self._free_table_indices = list(reversed(range(table_indices)))
        self._groups = groups
        # A group that keeps all pages shows where prompts part, so windows need not keep the rest.
        self._frugal = any(not (group.window or group.recurrent) for group in groups)
        self.pools = [
            PagePool(group.size, group.size)
            if group.recurrent
            else PagePool(min(group.size, pages), idle_pages)
            for group in groups
        ]

    @property
    def pages_used(self) -> int:
        """The share of the fullest group that is in use, scaled to `pages`."""
        return max(-((pool.available - pool.size) * self.pages // pool.size) for pool in self.pools)

    def clear(self) -> None:
        """Forget everything. States that were started must be dropped, not released."""
        self.pools = [PagePool(pool.size, pool.idle_limit) for pool in self.pools]
        self._free_table_indices = list(reversed(range(self._table_indices)))

    def match(self, chain: Chain, reusable: int, running: int) -> State | None:
        """Find the longest cached prefix within `reusable` tokens. None means no room to go on.

        The state holds nothing until it is started, which must come before any other change.
        """
        tables = [
            SlotTable(pool, chain)
            if group.recurrent
            else PageTable(pool, chain, group.window, self._frugal)
            for group, pool in zip(self._groups, self.pools, strict=True)
        ]
        points = [table.points(reusable // PAGE_TOKENS if chain.keys else 0) for table in tables]
        point = max(set.intersection(*points))
        if not all(table.fits(point, running) for table in tables):
            return None
        # Where some group could have gone on, prompts part: the next one shall find all it needs.
        chain.marks |= {point, max(map(max, points))}
        return State(tables, point, self._free_table_indices)
