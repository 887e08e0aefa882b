"""Work stealing: how threads share the tasks of one operation after another.

Tasks are numbered on and on through all operations. The calling thread publishes an operation's
numbers. Each thread has a range of them, which it claims one at a time, and then it claims from the
others' ranges. The operation ends when its tasks are done, so a thread that has lost its core holds
up nobody unless it holds a task. Counters only grow, so a late thread finds nothing to claim, and
it reads what to run only after a claim.
"""

import numpy as np
from llvmlite import ir
from numba import types

from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Entry
from cpuinfer.kernels.runtime.threads import (
    FUTEX_WAIT,
    FUTEX_WAKE,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    back_off,
    futex,
    now,
    restore_rounding,
    standard_rounding,
)
from cpuinfer.kernels.simd.native import (
    BYTES,
    I64,
    Bytes,
    Longs,
    Struct,
    call_address,
    helper,
    present,
    primitive,
)

_IDLE_NANOSECONDS = 2_000_000  # Longer than the gap between two steps.
_APART = 16  # Words between counters, as a core fetches two cache lines at once.
_END, _FIRST, _RUN, _ARGUMENTS = range(4)


class TaskRanges(Struct):
    """The memory through which a pool's threads share tasks."""

    current: Longs  # The operation's last number plus one, its first, its `run` and arguments.
    claimed: Longs  # [threads][_APART]: the numbers in a thread's range below this are taken.
    done: Longs  # [threads][_APART]: how many tasks a thread has ever done.
    sleepers: Longs
    wakeups: Longs  # Changes whenever sleepers should look again.
    closed: Longs
    threads: int
    split: int  # What operations are told that `threads` is.
    # If any, it moves on by a record an operation: its tasks, the time to count them, their times.
    log: Longs = None


def make_task_ranges(threads: int) -> TaskRanges:
    current, sleepers, wakeups, closed = allocate((4, _APART), np.int64)
    claimed, done = allocate((2, threads, _APART), np.int64)
    return TaskRanges(
        current=current, claimed=claimed, done=done, sleepers=sleepers, wakeups=wakeups,
        closed=closed, threads=threads, split=threads,
    )  # fmt: skip


def run_plan(ranges: TaskRanges, entries: Entry, count: int, scratch: Bytes, profile: bool) -> None:
    """Run `count` operations in order, with the help of the threads in `worker_loop`."""
    mode = standard_rounding()
    timed = profile or present(ranges.log)
    for index in range(count):
        entry = entries + index
        start = now() if timed else 0
        tasks = count_tasks(entry.tasks, entry.arguments, ranges.split)
        if present(ranges.log):
            ranges.log[0], ranges.log[1] = tasks, now() - start
        if tasks == 1:
            _run_timed(ranges, entry.run, entry.arguments, 0, scratch)
        elif tasks > 1:
            _share(ranges, entry, tasks, scratch)
        if present(ranges.log):
            ranges.log = ranges.log + (2 + tasks)
        if profile:
            entry.nanoseconds += now() - start
    restore_rounding(mode)


def worker_loop(ranges: TaskRanges, thread: int, scratch: Bytes) -> None:
    standard_rounding()
    seen, waits, idle_since = 0, 0, now()
    while not atomic_load(ranges.closed):
        end = atomic_load(ranges.current + _END)
        if end != seen:
            _claim_tasks(ranges, thread, end, scratch)
            seen, waits, idle_since = end, 0, now()
        elif now() - idle_since < _IDLE_NANOSECONDS:
            waits = back_off(waits)
        else:
            wakeups = atomic_load(ranges.wakeups)
            atomic_add(ranges.sleepers, 1)
            if atomic_load(ranges.current + _END) == seen and not atomic_load(ranges.closed):
                futex(ranges.wakeups, FUTEX_WAIT, wakeups & 0xFFFFFFFF)
            waits, idle_since = 0, now()


def close(ranges: TaskRanges) -> None:
    atomic_swap(ranges.closed, 1)
    _wake(ranges)


@helper
def _share(ranges: TaskRanges, entry: Entry, tasks: int, scratch: Bytes) -> None:
    current, first = ranges.current, ranges.current[_END]
    current[_FIRST], current[_RUN], current[_ARGUMENTS] = first, entry.run, entry.arguments
    atomic_swap(current + _END, first + tasks)
    if atomic_load(ranges.sleepers) > 0 and atomic_swap(ranges.sleepers, 0) > 0:
        _wake(ranges)
    _claim_tasks(ranges, 0, first + tasks, scratch)
    waits = 0
    while _all_done(ranges) < first + tasks:
        waits = back_off(waits)


@helper
def _claim_tasks(ranges: TaskRanges, thread: int, end: int, scratch: Bytes) -> None:
    """Run what is left of the operation that ends at `end`. If it is over, `first` is past that."""
    current, threads = ranges.current, ranges.threads
    first = atomic_load(current + _FIRST)
    if first >= end:
        return
    share, longer = divmod(end - first, threads)
    owners = min(threads, end - first)
    owner = thread % owners
    for _ in range(owners):
        start = first + owner * share + min(owner, longer)
        stop = start + share + int(owner < longer)
        claimed = ranges.claimed + owner * _APART
        done = 0
        before = atomic_load(claimed)
        while before < stop:
            number = max(before, start)
            if atomic_replace(claimed, before, number + 1):
                _run_timed(ranges, current[_RUN], current[_ARGUMENTS], number - first, scratch)
                done += 1
            before = atomic_load(claimed)
        if done:
            atomic_add(ranges.done + thread * _APART, done)
        if atomic_load(current + _END) != end:
            return
        owner = owner + 1 if owner + 1 < owners else 0


@helper
def _run_timed(ranges: TaskRanges, run: int, arguments: int, task: int, scratch: Bytes) -> None:
    start = now() if present(ranges.log) else 0
    _run_task(run, arguments, task, scratch)
    if present(ranges.log):
        ranges.log[2 + task] = now() - start


@helper
def _all_done(ranges: TaskRanges) -> int:
    done = 0
    for thread in range(ranges.threads):
        done += atomic_load(ranges.done + thread * _APART)
    return done


@helper
def _wake(ranges: TaskRanges) -> None:
    atomic_add(ranges.wakeups, 1)
    futex(ranges.wakeups, FUTEX_WAKE, ranges.threads)


@primitive(types.int64, types.int64, types.int64, types.int64)
def count_tasks(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> ir.Value:
    return call_address(builder, function, I64, *arguments)


@primitive(types.void, types.int64, types.int64, types.int64, BYTES)
def _run_task(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> None:
    call_address(builder, function, ir.VoidType(), *arguments)
