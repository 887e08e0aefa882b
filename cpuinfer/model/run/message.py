"""Writes a step's spans as the words that every rank's `ReadMessage` reads."""

from collections.abc import Sequence

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.ops.attention.paging import PREFETCHED_PAGES
from cpuinfer.kernels.ops.step import SPAN_WORDS, Step
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.model.run.batch import NO_TABLE_INDEX, Span, StateGroup
from cpuinfer.model.run.sizing import Limits, pages_for


class StepMessageWriter:
    """Allocates a step's message, and a set of kept tables for each row of logits."""

    def __init__(self, step: Step, limits: Limits, groups: Sequence[StateGroup]) -> None:
        self._limits = limits
        self._recurrent = [group.recurrent for group in groups]
        pages = pages_for(limits.context_length)
        self._room = max(pages, 1 + limits.max_rows)
        # Room for a span of one token in every row, each with the longest tables.
        span = SPAN_WORDS + 1 + len(groups) * (3 + pages)
        self.words = allocate(2 + limits.max_rows * span + PREFETCHED_PAGES, np.int32)
        kept_tables = limits.max_outputs * len(groups) * (1 + self._room)
        kept_table_words = allocate(kept_tables + PREFETCHED_PAGES, np.int32)
        step.set(message=self.words, kept_tables=kept_table_words, table_room=self._room)

    def encode(self, spans: Sequence[Span]) -> list[int]:
        """Return the message. Asserts that no span would make a kernel leave its buffers."""
        limits, recurrent = self._limits, self._recurrent
        words = [len(spans)]
        rows = wanted = 0
        for tokens, position, tables, outputs, table_index, kept in spans:
            count = len(tokens)
            end = position + count
            rows += count
            wanted += outputs
            assert end <= limits.context_length and table_index < limits.max_outputs
            words += (count, position, outputs, len(tables), table_index)
            words.extend(tokens)
            for group, is_recurrent in enumerate(recurrent):
                entries = tables[group]
                assert len(entries) > count if is_recurrent else len(entries) * PAGE_TOKENS >= end
                if table_index != NO_TABLE_INDEX:
                    assert len(entries) <= self._room and len(tables) == len(recurrent)
                    first = 0 if is_recurrent else kept
                    words += (1 + len(entries) - first, first)
                    words.extend(entries[first:])
            if table_index == NO_TABLE_INDEX:
                for entries in tables:
                    words.append(len(entries))
                    words.extend(entries)
        assert rows <= limits.max_rows and wanted <= limits.max_outputs
        return words
