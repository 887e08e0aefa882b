"""Finding any number of stop strings in a growing text, at a constant cost a character."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple


class Match(NamedTuple):
    start: int  # In the text just scanned; negative if it began earlier.
    text: str


class StopStrings:
    """An Aho-Corasick automaton. It never changes: each reader keeps its own state, from 0."""

    def __init__(self, stops: str | Iterable[str] = ()) -> None:
        self._next: list[dict[str, int]] = [{}]
        self._depth = [0]
        self._longest = [""]  # The longest stop string that ends at each state.
        for stop in [stops] if isinstance(stops, str) else stops:
            state = 0
            for letter in stop:
                if letter not in self._next[state]:
                    self._next[state][letter] = len(self._next)
                    self._next.append({})
                    self._depth.append(self._depth[state] + 1)
                    self._longest.append("")
                state = self._next[state][letter]
            self._longest[state] = stop

        self._fallback = [0] * len(self._next)
        waiting = deque(self._next[0].values())
        while waiting:
            state = waiting.popleft()
            self._longest[state] = self._longest[state] or self._longest[self._fallback[state]]
            for letter, child in self._next[state].items():
                self._fallback[child] = self._step(self._fallback[state], letter)
                waiting.append(child)

    def scan(self, state: int, text: str) -> tuple[int, Match | None]:
        """The state after `text`, and of the matches that end in it, the one that starts first."""
        first = None
        if self._next[0]:
            for end, letter in enumerate(text, 1):
                state = self._step(state, letter)
                stop = self._longest[state]
                if stop and (first is None or end - len(stop) < first.start):
                    first = Match(end - len(stop), stop)
        return state, first

    def undecided(self, state: int) -> int:
        """How many of the last characters may be the start of a stop string."""
        return self._depth[state]

    def _step(self, state: int, letter: str) -> int:
        while state and letter not in self._next[state]:
            state = self._fallback[state]
        return self._next[state].get(letter, 0)
