"""Decides how many drafted rows a step can afford, from the step times of this machine."""

import math
from collections.abc import Sequence

# Row counts at which a step's arithmetic takes as long as reading the weights. Under the smallest,
# a near-certain draft still pays for a lone stream, so a wrong estimate is measured again.
_KNEES = (1.5, 2.0, 2.6, 3.4, 4.4, 5.7, 7.5, 10.0, 14.0, 20.0, 32.0)
_FIRST_KNEE = 3.4
_MEMORY = 0.97  # The weight that earlier evidence keeps at each new piece.
_OUTLIER = 0.3  # Larger errors, in logs, count for less: another program may have delayed the step.
_REPEATS = 12  # Steps of one size, after which another is tried.
_MARGIN = 0.05  # Tokens that a row must bring beyond its cost.
_CERTAIN = 0.9  # Where a row needs a better chance than this, the step is bound by arithmetic.


def _cost(rows: int, knee: float) -> float:
    """Estimate a step's time in readings of the weights, by a roofline with a rounded corner."""
    return math.cbrt(1 + (rows / knee) ** 3)


class Pacer:
    """Finds the knee that best explains the ratios between the times of neighbouring steps.

    Ratios, unlike times, stay put as contexts grow and as other programs come and go.
    """

    def __init__(self) -> None:
        self.knee = _FIRST_KNEE
        self._errors = [0.02 * abs(math.log(knee / _FIRST_KNEE)) for knee in _KNEES]
        self._last = (0, 0, 0.0)  # Sequences, rows, seconds.
        self._unit = 0.0  # Seconds in a unit of cost.
        self._rows = 0
        self._repeats = 0  # Steps in a row with the same number of rows.

    def begin(self, rows: int) -> bool:
        """Start on a step with this many rows of its own. False if no draft could pay."""
        self._rows = rows
        return (_cost(rows + 1, self.knee) / _cost(rows, self.knee) - 1) * rows < _CERTAIN

    def rows_that_pay(self, chances: Sequence[float]) -> int:
        """Count how many of these draft tokens, likeliest first, give the most tokens a second."""
        count = self._best(chances, 0.0)[1]
        # Steps of one size say nothing about the knee, so now and then a draft is cut short.
        stuck = self._repeats >= _REPEATS and self._rows + count == self._last[1]
        return count // 2 if stuck else count

    def speed(self, chances: Sequence[float], seconds: float) -> float:
        """Return the best tokens per unit of cost with these drafts, which take `seconds`."""
        return self._best(sorted(chances, reverse=True), seconds / (self._unit or math.inf))[0]

    def observe(self, sequences: int, rows: int, seconds: float) -> None:
        """Note a step. `sequences` is 0 if it held part of a prompt, which costs less a row."""
        last_sequences, last_rows, last_seconds = self._last
        self._last = (sequences, rows, seconds)
        self._repeats = self._repeats + 1 if rows == last_rows else 0
        if not sequences:
            return
        unit = seconds / _cost(rows, self.knee)
        self._unit += 0.1 * (min(unit, 2 * self._unit) - self._unit) if self._unit else unit
        if sequences == last_sequences and rows != last_rows and seconds and last_seconds:
            for index, knee in enumerate(_KNEES):
                error = math.log(
                    seconds / last_seconds * _cost(last_rows, knee) / _cost(rows, knee)
                )
                self._errors[index] = _MEMORY * self._errors[index] + _loss(error)
            self.knee = min(zip(self._errors, _KNEES, strict=True))[1]

    def _best(self, chances: Sequence[float], overhead: float) -> tuple[float, int]:
        tokens = float(self._rows)
        best = (tokens / (_cost(self._rows, self.knee) + overhead), 0)
        for count, chance in enumerate(chances, 1):
            tokens += chance - _MARGIN
            best = max(best, (tokens / (_cost(self._rows + count, self.knee) + overhead), count))
        return best


def _loss(error: float) -> float:
    return math.log1p(abs(error) / _OUTLIER) * _OUTLIER
