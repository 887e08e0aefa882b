"""The order in which waiting sequences start. Callers take turns."""

from bisect import bisect_left, insort
from itertools import count

from cpuinfer.engine.sequence import Caller, Seq


class Queue:
    """Waiting sequences, by caller: the one with the fewest running, then the longest waiting."""

    def __init__(self) -> None:
        self._callers: list[Caller] = []  # Those with a waiting sequence, in order.
        self._turns = count(1)

    def heads(self, most: int) -> list[Seq]:
        """Return the next sequence of each of the first `most` callers."""
        return [caller.waiting[0] for caller in self._callers[:most]]

    def push(self, seq: Seq) -> None:
        caller = seq.group.caller
        if not caller.waiting:
            caller.turn = caller.turn or next(self._turns)
            insort(self._callers, caller)
        insort(caller.waiting, seq)

    def remove(self, seq: Seq) -> None:
        caller = seq.group.caller
        del caller.waiting[bisect_left(caller.waiting, seq)]
        if not caller.waiting:
            del self._callers[bisect_left(self._callers, caller)]

    def count_running(self, caller: Caller, change: int, served: bool = False) -> None:
        """Change a caller's count of running sequences. If `served`, it goes behind the others."""
        if caller.waiting:
            del self._callers[bisect_left(self._callers, caller)]
        caller.running += change
        if served:
            caller.turn = next(self._turns)
        if caller.waiting:
            insort(self._callers, caller)
