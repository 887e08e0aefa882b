"""Sizes the chunks of prompts so that running streams keep their pace."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence

_STRETCH = 5.0  # A step with chunks is to take this many times as long as one without.
_MEMORY = 0.5  # The weight that earlier steps keep at each new one.
_RISE = 1.2  # The usual time falls at once and rises by this factor, since delays only ever add.


class Throttle:
    """Learns step times, to give prompts a share of a step. `cost` is `Runner.cost`.

    The time of a unit of cost includes its share of reading the weights, so from step to step
    chunks settle at the size that takes the time aimed at, whatever the model's roofline.
    """

    def __init__(self, cost: Callable[[int, int], float]) -> None:
        self.cost = cost
        self._usual_seconds = 0.0  # Of the last step that only decoded,
        self._usual_streams: list[int] = []  # and its positions.
        self._seconds = self._total_cost = 0.0  # Fading sums over the other steps.

    def allowance(self, streams: Sequence[int], decoding: bool) -> float:
        """Return the cost that chunks of prompts may add beside streams at these positions.

        Zero, if the usual time has to be measured first; that takes a step that is `decoding`.
        """
        if not streams:
            return math.inf
        decode_cost = self._decode_cost(streams)
        usual_cost = self._decode_cost(self._usual_streams)
        if decoding and not 0 < usual_cost <= 2 * decode_cost:
            return 0.0
        usual = decode_cost
        if self._seconds and usual_cost:
            seconds = self._usual_seconds * min(decode_cost / usual_cost, 1)
            usual = max(decode_cost, seconds * self._total_cost / self._seconds)
        return _STRETCH * usual - decode_cost

    def seconds(self, position: int, tokens: int) -> float:
        """Estimate a chunk's time. Until one has been timed, it is infinite."""
        if not self._seconds:
            return math.inf
        return self.cost(position, tokens) * self._seconds / self._total_cost

    def tokens_within(self, allowance: float, position: int, most: int) -> int:
        """Count the tokens that the allowance buys: at least one, so that any prompt advances."""
        sizes = range(2, most + 1)
        return 1 + bisect_right(sizes, allowance, key=lambda size: self.cost(position, size))

    def observe(self, spans: Sequence[tuple[int, int]], seconds: float) -> None:
        """Note a step, as each span's position and tokens without drafts."""
        streams = [position for position, tokens in spans if tokens == 1]
        if len(streams) < len(spans):
            chunks = sum(self.cost(position, tokens) for position, tokens in spans if tokens > 1)
            self._seconds = _MEMORY * self._seconds + seconds
            self._total_cost = _MEMORY * self._total_cost + self._decode_cost(streams) + chunks
        else:
            self._usual_seconds = min(seconds, _RISE * self._usual_seconds or seconds)
            self._usual_streams = streams

    def _decode_cost(self, positions: Sequence[int]) -> float:
        return len(positions) * self.cost(sum(positions) // len(positions), 1) if positions else 0.0
