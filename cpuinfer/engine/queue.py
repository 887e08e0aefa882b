"""The order in which waiting choices start. Parties take turns."""

from bisect import bisect_left, insort
from itertools import count

from cpuinfer.engine.sequence import Choice, Party


class Queue:
    """The party with the fewest running choices is first, and of those the longest waiting."""

    def __init__(self) -> None:
        self._parties: list[Party] = []  # Those with a waiting choice, in order.
        self._turns = count(1)

    def heads(self, most: int) -> list[Choice]:
        """The next choice of each of the first parties."""
        return [party.waiting[0] for party in self._parties[:most]]

    def push(self, choice: Choice) -> None:
        party = choice.job.party
        if not party.waiting:
            party.turn = party.turn or next(self._turns)
            insort(self._parties, party)
        insort(party.waiting, choice)

    def remove(self, choice: Choice) -> None:
        party = choice.job.party
        del party.waiting[bisect_left(party.waiting, choice)]
        if not party.waiting:
            del self._parties[bisect_left(self._parties, party)]

    def count_running(self, party: Party, change: int, served: bool = False) -> None:
        """A party that has had a choice `served` goes behind the others."""
        if party.waiting:
            del self._parties[bisect_left(self._parties, party)]
        party.running += change
        if served:
            party.turn = next(self._turns)
        if party.waiting:
            insort(self._parties, party)
