"""How threads share the tasks of one operation after another.

Tasks are numbered on and on through all operations. The walking thread publishes an operation's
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
    notice: Longs  # The operation's last number plus one, its first, its `run` and its arguments.
    claimed: Longs  # [threads][_APART]: the numbers in a thread's range below this are taken.
    done: Longs  # [threads][_APART]: how many tasks a thread has ever done.
    sleepers: Longs
    alarm: Longs  # Changes whenever sleepers should look again.
    closed: Longs
    threads: int
    split: int  # What operations are told that `threads` is.
    # If any, it moves on by a record an operation: its tasks, the time to count them, their times.
    log: Longs = None


def make_board(threads: int) -> TaskRanges:
    notice, sleepers, alarm, closed = allocate((4, _APART), np.int64)
    claimed, done = allocate((2, threads, _APART), np.int64)
    return TaskRanges(
        notice=notice, claimed=claimed, done=done, sleepers=sleepers, alarm=alarm, closed=closed,
        threads=threads, split=threads,
    )  # fmt: skip


def walk(board: TaskRanges, entries: Entry, count: int, scratch: Bytes, profile: bool) -> None:
    mode, timed = standard_rounding(), profile or present(board.log)
    for index in range(count):
        entry = entries + index
        start = now() if timed else 0
        tasks = count_tasks(entry.tasks, entry.arguments, board.split)
        if present(board.log):
            board.log[0], board.log[1] = tasks, now() - start
        if tasks == 1:
            _do(board, entry.run, entry.arguments, 0, scratch)
        elif tasks > 1:
            _share(board, entry, tasks, scratch)
        if present(board.log):
            board.log = board.log + (2 + tasks)
        if profile:
            entry.nanoseconds += now() - start
    restore_rounding(mode)


def work(board: TaskRanges, thread: int, scratch: Bytes) -> None:
    standard_rounding()
    seen, waits, idle_since = 0, 0, now()
    while not atomic_load(board.closed):
        end = atomic_load(board.notice + _END)
        if end != seen:
            _help(board, thread, end, scratch)
            seen, waits, idle_since = end, 0, now()
        elif now() - idle_since < _IDLE_NANOSECONDS:
            waits = back_off(waits)
        else:
            alarm = atomic_load(board.alarm)
            atomic_add(board.sleepers, 1)
            if atomic_load(board.notice + _END) == seen and not atomic_load(board.closed):
                futex(board.alarm, FUTEX_WAIT, alarm & 0xFFFFFFFF)
            waits, idle_since = 0, now()


def close(board: TaskRanges) -> None:
    atomic_swap(board.closed, 1)
    _wake(board)


@helper
def _share(board: TaskRanges, entry: Entry, tasks: int, scratch: Bytes) -> None:
    notice, first = board.notice, board.notice[_END]
    notice[_FIRST], notice[_RUN], notice[_ARGUMENTS] = first, entry.run, entry.arguments
    atomic_swap(notice + _END, first + tasks)
    if atomic_load(board.sleepers) > 0 and atomic_swap(board.sleepers, 0) > 0:
        _wake(board)
    _help(board, 0, first + tasks, scratch)
    waits = 0
    while _all_done(board) < first + tasks:
        waits = back_off(waits)


@helper
def _help(board: TaskRanges, thread: int, end: int, scratch: Bytes) -> None:
    """Run what is left of the operation that ends at `end`. If it is over, `first` is past that."""
    notice, threads = board.notice, board.threads
    first = atomic_load(notice + _FIRST)
    if first >= end:
        return
    share, longer = divmod(end - first, threads)
    owners = min(threads, end - first)
    owner = thread % owners
    for _ in range(owners):
        start = first + owner * share + min(owner, longer)
        stop, claimed, done = start + share + (owner < longer), board.claimed + owner * _APART, 0
        before = atomic_load(claimed)
        while before < stop:
            number = max(before, start)
            if atomic_replace(claimed, before, number + 1):
                _do(board, notice[_RUN], notice[_ARGUMENTS], number - first, scratch)
                done += 1
            before = atomic_load(claimed)
        if done:
            atomic_add(board.done + thread * _APART, done)
        if atomic_load(notice + _END) != end:
            return
        owner = owner + 1 if owner + 1 < owners else 0


@helper
def _do(board: TaskRanges, run: int, arguments: int, task: int, scratch: Bytes) -> None:
    start = now() if present(board.log) else 0
    _run_task(run, arguments, task, scratch)
    if present(board.log):
        board.log[2 + task] = now() - start


@helper
def _all_done(board: TaskRanges) -> int:
    done = 0
    for thread in range(board.threads):
        done += atomic_load(board.done + thread * _APART)
    return done


@helper
def _wake(board: TaskRanges) -> None:
    atomic_add(board.alarm, 1)
    futex(board.alarm, FUTEX_WAKE, board.threads)


@primitive(types.int64, types.int64, types.int64, types.int64)
def count_tasks(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> ir.Value:
    return call_address(builder, function, I64, *arguments)


@primitive(types.void, types.int64, types.int64, types.int64, BYTES)
def _run_task(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> None:
    call_address(builder, function, ir.VoidType(), *arguments)
