"""A matcher for any number of stop strings, at a constant cost for each character."""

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
            for char in stop:
                if char not in self._next[state]:
                    self._next[state][char] = len(self._next)
                    self._next.append({})
                    self._depth.append(self._depth[state] + 1)
                    self._longest.append("")
                state = self._next[state][char]
            self._longest[state] = stop

        self._fallback = [0] * len(self._next)
        queue = deque(self._next[0].values())
        while queue:
            state = queue.popleft()
            self._longest[state] = self._longest[state] or self._longest[self._fallback[state]]
            for char, child in self._next[state].items():
                self._fallback[child] = self._step(self._fallback[state], char)
                queue.append(child)

    def scan(self, state: int, text: str) -> tuple[int, Match | None]:
        """Return the state after `text`, and the first to start of the matches that end in it."""
        first = None
        if self._next[0]:
            for end, char in enumerate(text, 1):
                state = self._step(state, char)
                stop = self._longest[state]
                if stop and (first is None or end - len(stop) < first.start):
                    first = Match(end - len(stop), stop)
        return state, first

    def undecided(self, state: int) -> int:
        """Return how many of the last characters may be the start of a stop string."""
        return self._depth[state]

    def _step(self, state: int, char: str) -> int:
        while state and char not in self._next[state]:
            state = self._fallback[state]
        return self._next[state].get(char, 0)
