"""Medians and ratios over runs of one model on one machine."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from .engines import is_peer
from .latency import is_latency
from .results import Run

Row = tuple[str, str]  # An engine and a dtype.


class Summary:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, threads = runs, runs[0].threads
        self.title = f"{runs[0].model} on {runs[0].cpu}, {threads} thread{'s' * (threads > 1)}"
        self._values: dict[tuple[Row, str], dict[tuple[int, int], float]] = defaultdict(dict)
        for number, run in enumerate(runs):
            for sample in run.samples:
                row = (sample.engine, sample.dtype)
                self._values[row, sample.cell][number, sample.turn] = sample.value
        rows = list(dict.fromkeys(row for row, _ in self._values))
        self.dtypes = list(dict.fromkeys(dtype for _, dtype in rows))
        self.rows = sorted(rows, key=lambda row: (self.dtypes.index(row[1]), is_peer(row[0])))
        self.cells = list(dict.fromkeys(cell for _, cell in self._values))

    def values(self, row: Row, cell: str) -> list[float]:
        return list(self._values.get((row, cell), {}).values())

    def fastest_peer(self, dtype: str, cell: str) -> Row | None:
        """By its median. The best of each round would be a peer that only noise has made."""
        peers = [r for r in self.rows if r[1] == dtype and is_peer(r[0]) and self.values(r, cell)]
        best = min if is_latency(cell) else max
        return best(peers, key=lambda row: median(self.values(row, cell)), default=None)

    def ratios(self, row: Row, other: Row | None, cell: str) -> list[float]:
        """How many times faster `row` was than `other`, in each turn that they shared."""
        if other is None:
            return []
        ours, theirs = self._values.get((row, cell), {}), self._values.get((other, cell), {})
        power = -1 if is_latency(cell) else 1
        return [(value / theirs[turn]) ** power for turn, value in ours.items() if turn in theirs]


def summaries(runs: Sequence[Run]) -> list[Summary]:
    """Runs are pooled only if they measured the same thing."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.model, run.cpu, run.threads, run.workload].append(run)
    return [Summary(group) for group in groups.values()]
