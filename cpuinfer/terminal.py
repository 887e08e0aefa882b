"""Notices and progress bars, on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from tqdm import tqdm

_QUIET_SECONDS = 0.5  # A job that is over by then draws nothing.


def notice(text: str) -> None:
    sys.stderr.write(text + "\n")
    sys.stderr.flush()


class Bar(tqdm):
    """A progress bar. Off a terminal, where ranks under mpirun write, it is drawn seldom."""

    monitor_interval = 0  # No thread of its own, and no lock between processes.
    _lock = threading.RLock()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        live = sys.stderr.isatty()
        options |= {"leave": not live, "mininterval": 0.1 if live else 2, "miniters": 0}
        super().__init__(*arguments, **options | {"disable": bool(options.get("disable"))})


@contextmanager
def progress(
    description: str,
    total: float | None,
    enabled: bool = True,
    unit: Literal["items", "bytes"] = "items",
) -> Iterator[Callable[[float], Any]]:
    """Show a progress bar, and yield its `advance(amount)`. Without a total, it only counts."""
    units = {"unit": "B", "unit_scale": True} if unit == "bytes" else {"unit": ""}
    with Bar(
        desc=description, total=total, disable=not enabled, delay=_QUIET_SECONDS, **units
    ) as bar:
        yield bar.update
