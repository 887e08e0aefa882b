"""Notices and progress bars, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from rich.console import Console


def console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, highlight=False)


def notice(text: str) -> None:
    sys.stderr.write(text + "\n")
    sys.stderr.flush()


@contextmanager
def progress(
    description: str, total: float, enabled: bool = True, unit: Literal["items", "bytes"] = "items"
) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`. Off a terminal, as under mpirun, a slow job draws a plain bar."""
    if not enabled:
        yield lambda amount: None
    elif sys.stderr.isatty():
        from rich import progress as bars

        count = bars.DownloadColumn() if unit == "bytes" else bars.MofNCompleteColumn()
        title = bars.TextColumn("{task.description}", markup=False)
        columns = (title, bars.BarColumn(), count, bars.TimeRemainingColumn())
        with bars.Progress(*columns, console=console(), transient=True) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        plain = _PlainBar(description, total)
        try:
            yield plain.advance
        finally:
            plain.close()


class _PlainBar:
    """One line that only grows, so that it also reads well in a log file."""

    WIDTH = 40
    QUIET_SECONDS = 0.5

    def __init__(self, description: str, total: float) -> None:
        self._description, self._total = description, total
        self._done, self._drawn = 0.0, 0
        self._shown_from = time.monotonic() + self.QUIET_SECONDS

    def advance(self, amount: float) -> None:
        self._done += amount
        due = min(self.WIDTH, int(self.WIDTH * self._done / (self._total or 1)))
        if due > self._drawn and time.monotonic() >= self._shown_from:
            opening = "" if self._drawn else f"{self._description} ["
            sys.stderr.write(opening + "#" * (due - self._drawn))
            sys.stderr.flush()
            self._drawn = due

    def close(self) -> None:
        if self._drawn:
            notice(" " * (self.WIDTH - self._drawn) + "]")
