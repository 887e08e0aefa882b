"""A gather between ranks that can read each other's rows: they meet, fetch, and meet again."""

from cpuinfer.kernels.runtime.plan import Operation, Rows, ceil_div, row, row_tasks, task_rows
from cpuinfer.kernels.runtime.threads import atomic_add, atomic_load, back_off
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, Longs, copy

_TASK_COLUMNS = 4096  # Threads share even one row, if it is wide.


class Meet(Operation):
    """Count this rank's arrival, and wait for that of the first `ranks` ranks.

    The atomics order all that a rank's threads did before it arrived before all that a rank which
    has waited for it does next.
    """

    arrived: Longs
    arrivals: Longs  # [rank][spacing]; each rank's `arrived`
    spacing: int
    ranks: int
    progress: Longs  # A counter that is odd during the wait.

    def tasks(self, threads: int) -> int:
        return 1

    def run(self, task: int, scratch: Bytes) -> None:
        earlier, waits = atomic_add(self.arrived, 1), 0
        atomic_add(self.progress, 1)
        for rank in range(self.ranks):
            while atomic_load(self.arrivals + rank * self.spacing) <= earlier:
                waits = back_off(waits)
        atomic_add(self.progress, 1)


class Fetch(Operation):
    """Copy the other ranks' columns from their rows."""

    x: Rows
    sources: Floats  # [rank][spacing]; each rank's `x.data`
    spacing: int
    bounds: Ints  # [ranks + 1] columns
    rank: int
    ranks: int  # 0 if this rank needs nothing.

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x) * ceil_div(self.x.width, _TASK_COLUMNS) if self.ranks else 0

    def run(self, task: int, scratch: Bytes) -> None:
        pieces = ceil_div(self.x.width, _TASK_COLUMNS)
        first = task % pieces * _TASK_COLUMNS
        for rank in range(self.ranks):
            start = max(self.bounds[rank], first)
            width = min(self.bounds[rank + 1], first + _TASK_COLUMNS) - start
            if rank != self.rank and width > 0:
                source = self.sources + rank * self.spacing + start
                for index in task_rows(self.x, task // pieces):
                    copy(row(self.x, index) + start, source + index * self.x.stride, width)
