"""Runs a lane's batch a short stretch of time at a go, so that streams go on in between."""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from cpuinfer.kernels.runtime.slicing import PARTS
from cpuinfer.model.run.batch import Span
from cpuinfer.model.run.lane import Inputs
from cpuinfer.model.run.runner import Runner

_SLICE_FLOPS = 2e8  # No operation is cut into smaller slices.
_FIRST_FLOPS_PER_SECOND = 2e10  # Until a turn has been timed.
_DECAY = 0.9  # Of earlier turns' weight in the measured speed.


class TimedLane:
    def __init__(self, runner: Runner, number: int) -> None:
        self.lane = runner.lanes[number]
        self._runner = runner
        self._number = number
        self._position = 0
        self._unsent: tuple[Sequence[Span], Inputs] = (), {}
        # The batch's estimated flops before each operation, and after the last.
        self._flops_before = [0.0]
        self._timed_seconds = 0.001
        self._timed_flops = self._timed_seconds * _FIRST_FLOPS_PER_SECOND

    @property
    def may_begin(self) -> bool:
        """Whether no operation is half done. Attention would carry its counts into a new batch."""
        return self._position % PARTS == 0

    def begin(self, spans: Sequence[Span], inputs: Inputs | None = None) -> None:
        rows = sum(len(span.tokens) for span in spans)
        self._flops_before = [0.0, *accumulate(self.lane.work(len(spans), rows))]
        self._unsent = spans, inputs or {}
        self._position = 0

    def run(self, seconds: float, abandoned: bool = False) -> bool:
        """Work for about this long, and say whether the batch is done.

        One that is `abandoned` goes no further than the end of its operation.
        """
        first = self._position
        stop = self._stop_after(seconds * self._timed_flops / self._timed_seconds)
        if abandoned:
            stop = min(stop, first - first % PARTS + PARTS)
        (spans, inputs), self._unsent = self._unsent, ((), {})
        started = time.perf_counter()
        self._runner.run_part(self._number, spans, first, stop, inputs)
        self._timed_seconds = _DECAY * self._timed_seconds + time.perf_counter() - started
        self._timed_flops = _DECAY * self._timed_flops + self._flops(stop) - self._flops(first)
        self._position = stop
        return stop == self.lane.end

    def _flops(self, position: int) -> float:
        """Estimate the batch's flops up to a position."""
        operation, part = divmod(position, PARTS)
        ends = self._flops_before[operation : operation + 2]
        return ends[0] + (ends[-1] - ends[0]) * part / PARTS

    def _stop_after(self, flops: float) -> int:
        """Return the position after this much more work, moved on to the end of a slice."""
        before = self._flops_before
        target = self._flops(self._position) + flops
        if target >= before[-1]:
            return self.lane.end
        operation = bisect_right(before, target) - 1
        work = before[operation + 1] - before[operation]
        part = max(
            int(PARTS * (target - before[operation]) / work), self._position - operation * PARTS
        )
        slice_parts = math.ceil(PARTS * _SLICE_FLOPS / work)
        return operation * PARTS + min(PARTS, (part // slice_parts + 1) * slice_parts)
