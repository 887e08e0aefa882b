"""Decides which adapter each of a plan's slots holds."""

from collections.abc import Callable, Collection, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from cpuinfer.kernels.matmul.lora import NO_ADAPTER
from cpuinfer.model.adapter_plan import ADAPTERS
from cpuinfer.model.run.batch import Span
from cpuinfer.model.weights.adapter import Adapter


class AdapterSlots:
    """An adapter is loaded when a step first needs it, and stays until nothing refers to it."""

    def __init__(self, count: int, load: Callable[[int, Adapter | None], object]) -> None:
        self._all = set(range(count)) - {NO_ADAPTER}
        self._load = load
        self._slots: WeakKeyDictionary[Adapter, int] = WeakKeyDictionary()
        self._filled: set[int] = set()

    def inputs(
        self, spans: Sequence[Span], adapters: Sequence[Adapter | None]
    ) -> dict[str, np.ndarray]:
        """Return a step's inputs, given each span's adapter."""
        if len(self._slots) < len(self._filled):
            for slot in self._filled - set(self._slots.values()):
                self._load(slot, None)
                self._filled.remove(slot)
        if not any(adapters):
            return {}
        slots = [self._slot(each, adapters) if each else NO_ADAPTER for each in adapters]
        lengths = [len(span.tokens) for span in spans]
        return {ADAPTERS: np.repeat(np.array(slots, np.int32), lengths)}

    def _slot(self, adapter: Adapter, in_use: Collection[Adapter | None]) -> int:
        if adapter not in self._slots:
            if not self._all - set(self._slots.values()):
                del self._slots[next(each for each in self._slots if each not in in_use)]
            slot = min(self._all - set(self._slots.values()))
            self._load(slot, adapter)
            self._filled.add(slot)
            self._slots[adapter] = slot
        return self._slots[adapter]
