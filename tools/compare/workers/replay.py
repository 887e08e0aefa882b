"""Plays timed arrivals to an engine that is stepped in this process."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def replay(
    arrivals: Sequence[Sequence[Any]],
    add: Callable[[int, int, int], None],
    step: Callable[[], Iterable[int]],
    clock: Any = time,
) -> list[list[float]]:
    """For each (seconds, prompt length, output length), the times at which its tokens came.

    `add` takes a request's index and its two lengths; `step` gives an index for each new token.
    Times count from the start, so a request that arrives during a step is charged for the wait.
    """
    times: list[list[float]] = [[] for _ in arrivals]
    waiting, owed, start = deque(enumerate(arrivals)), 0, clock.perf_counter()
    while waiting or owed:
        if not owed:
            clock.sleep(max(0, waiting[0][1][0] - (clock.perf_counter() - start)))
        while waiting and waiting[0][1][0] <= clock.perf_counter() - start:
            index, (_, prompt, output) = waiting.popleft()
            add(index, prompt, output)
            owed += output
        if owed:
            indices = list(step())
            now = clock.perf_counter() - start
            for index in indices:
                times[index].append(now)
            owed -= len(indices)
    return times
