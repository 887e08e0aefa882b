"""Ends a code completion where it leaves its block, as llama.cpp's `n_indent` does."""

from collections.abc import Iterable

from cpuinfer.text.output.stops import Match, StopStrings


class StopAtDedent(StopStrings):
    """Matches stop strings, and any new line with fewer than `indent` leading spaces or tabs.

    An empty line is such a line. A state joins that of the stop strings with a `column`: 1 at the
    start of a line, one more for each blank, and 0 once the line is known to stay.
    """

    def __init__(self, stops: Iterable[str], indent: int) -> None:
        super().__init__(stops)
        self._columns = indent + 1

    def scan(self, state: int, text: str) -> tuple[int, Match | None]:
        strings_state, column = divmod(state, self._columns)
        strings_state, match = super().scan(strings_state, text)
        for position, char in enumerate(text):
            if column and char not in " \t":
                start = position - (column - 1)
                if match is None or start < match.start:
                    match = Match(start, "")
                column = 0
            if char == "\n":
                column = 1
            elif column:
                column = (column + 1) % self._columns
        return strings_state * self._columns + column, match

    def undecided(self, state: int) -> int:
        strings_state, column = divmod(state, self._columns)
        return max(super().undecided(strings_state), column - 1)
