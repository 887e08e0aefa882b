"""Replays the work stealing of the thread pool, on any number of threads."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple


class Charges(NamedTuple):
    """What threads pay to work together, in nanoseconds. These are assumed, not measured."""

    claim: float  # Of a task in a thread's own range.
    steal: float  # Of one in another's.
    look: float  # At a range in which nothing is left.
    barrier: float  # To publish an operation, and to learn that it is done.

    @classmethod
    def of(cls, threads: int) -> "Charges":
        return cls(claim=30, steal=300, look=20, barrier=500 * math.log2(threads))


def replay(tasks: Sequence[float], threads: int, charges: Charges) -> float:
    """Return the duration of an operation, given the durations of its tasks."""
    if len(tasks) < 2:
        return sum(tasks)
    share, longer = divmod(len(tasks), threads)
    owners = min(threads, len(tasks))
    bounds = [owner * share + min(owner, longer) for owner in range(owners + 1)]
    unclaimed = bounds[:-1]
    end = 0.0
    free = [(0.0, thread, 0) for thread in range(threads)]  # When, who, and the ranges it has left.
    while free:
        time, thread, passed = heapq.heappop(free)
        owner = (thread + passed) % owners
        if passed == owners:
            end = max(end, time) if thread == 0 else end  # Only the walker's looking is waited for.
        elif unclaimed[owner] == bounds[owner + 1]:
            heapq.heappush(free, (time + charges.look, thread, passed + 1))
        else:
            time += tasks[unclaimed[owner]] + (charges.claim if owner == thread else charges.steal)
            unclaimed[owner] += 1
            end = max(end, time)
            heapq.heappush(free, (time, thread, passed))
    return end + charges.barrier
