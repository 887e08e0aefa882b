"""The order in which waiting choices start. Parties take turns."""

from bisect import bisect_left, insort
from itertools import count

from cpuinfer.engine.sequence import Caller, Seq


class Queue:
    """The party with the fewest running choices is first, and of those the longest waiting."""

    def __init__(self) -> None:
        self._callers: list[Caller] = []  # Those with a waiting choice, in order.
        self._turns = count(1)

    def heads(self, most: int) -> list[Seq]:
        """The next choice of each of the first parties."""
        return [caller.waiting[0] for caller in self._callers[:most]]

    def push(self, choice: Seq) -> None:
        caller = choice.job.caller
        if not caller.waiting:
            caller.turn = caller.turn or next(self._turns)
            insort(self._callers, caller)
        insort(caller.waiting, choice)

    def remove(self, choice: Seq) -> None:
        caller = choice.job.caller
        del caller.waiting[bisect_left(caller.waiting, choice)]
        if not caller.waiting:
            del self._callers[bisect_left(self._callers, caller)]

    def count_running(self, caller: Caller, change: int, served: bool = False) -> None:
        """A party that has had a choice `served` goes behind the others."""
        if caller.waiting:
            del self._callers[bisect_left(self._callers, caller)]
        caller.running += change
        if served:
            caller.turn = next(self._turns)
        if caller.waiting:
            insort(self._callers, caller)
