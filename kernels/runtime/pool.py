"""Pinned threads that walk a plan in one native call.

The calling thread publishes one operation at a time, and every thread claims its tasks from a
counter. An operation ends when its tasks are done, so a thread that has lost its core holds up
nobody unless it holds a task. A thread reads what to run only after its claim succeeds; the
operation cannot end before that task does, so a late thread never mixes two operations.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from cpuinfer.kernels.runtime.compiler import compiled
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Entry, Plan
from cpuinfer.kernels.runtime.threads import (
    FUTEX_WAIT,
    FUTEX_WAKE,
    atomic_add,
    atomic_load,
    atomic_swap,
    back_off,
    futex,
    restore_rounding,
    standard_rounding,
)
from cpuinfer.kernels.simd.native import (
    BYTES,
    I32,
    I64,
    Bytes,
    Function,
    Longs,
    Struct,
    call_address,
    call_named,
    helper,
    primitive,
)

_IDLE_NANOSECONDS = 2_000_000  # Longer than the gap between two steps.
_SCRATCH_LIMIT = 64 << 20  # Address space; only what kernels use is touched.


class _Board(Struct):
    unclaimed: Longs  # Tasks; zero or less when there are none.
    finished: Longs
    sleepers: Longs
    alarm: Longs  # Changes whenever sleepers should look again.
    closed: Longs
    threads: int
    run: int = 0
    arguments: int = 0
    tasks: int = 0


@primitive(types.int64, types.int64, types.int64, types.int64)
def _count_tasks(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> ir.Value:
    return call_address(builder, function, I64, *arguments)


@primitive(types.void, types.int64, types.int64, types.int64, BYTES)
def _run_task(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> None:
    call_address(builder, function, ir.VoidType(), *arguments)


@primitive(types.int64)
def _now(builder: ir.IRBuilder) -> ir.Value:
    """CLOCK_MONOTONIC, in nanoseconds."""
    time = cgutils.alloca_once(builder, I64, size=2)
    call_named(builder, "clock_gettime", I32, I32(1), time)
    seconds, nanoseconds = (builder.load(builder.gep(time, [I64(i)])) for i in range(2))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@helper
def _help(board: _Board, scratch: Bytes) -> bool:
    """Run tasks while there are any; say whether there were.

    Claims shrink: long ones read memory in one stream, and short ones let threads finish together.
    """
    done, seen = 0, atomic_load(board.unclaimed)
    while seen > 0:
        claim = max(1, seen // (2 * board.threads))
        left = atomic_add(board.unclaimed, -claim)
        for index in range(min(claim, left)):
            _run_task(board.run, board.arguments, board.tasks - left + index, scratch)
            done += 1
        seen = atomic_load(board.unclaimed)
    if done:
        atomic_add(board.finished, done)
    return done > 0


@helper
def _wake(board: _Board) -> None:
    atomic_add(board.alarm, 1)
    futex(board.alarm, FUTEX_WAKE, board.threads)


def _walk(board: _Board, entries: Entry, count: int, scratch: Bytes, profile: bool) -> None:
    mode = standard_rounding()
    for index in range(count):
        entry = entries + index
        start = _now() if profile else 0
        tasks = _count_tasks(entry.tasks, entry.arguments, board.threads)
        if tasks == 1:
            _run_task(entry.run, entry.arguments, 0, scratch)
        elif tasks > 1:
            board.run, board.arguments, board.tasks = entry.run, entry.arguments, tasks
            board.finished[0] = 0
            atomic_swap(board.unclaimed, tasks)
            if atomic_load(board.sleepers) > 0 and atomic_swap(board.sleepers, 0) > 0:
                _wake(board)
            _help(board, scratch)
            waits = 0
            while atomic_load(board.finished) < tasks:
                waits = back_off(waits)
        if profile:
            entry.nanoseconds += _now() - start
    restore_rounding(mode)


def _work(board: _Board, scratch: Bytes) -> None:
    standard_rounding()
    waits, idle_since = 0, _now()
    while not atomic_load(board.closed):
        if _help(board, scratch):
            waits, idle_since = 0, _now()
        elif _now() - idle_since < _IDLE_NANOSECONDS:
            waits = back_off(waits)
        else:
            alarm = atomic_load(board.alarm)
            atomic_add(board.sleepers, 1)
            if atomic_load(board.unclaimed) <= 0 and not atomic_load(board.closed):
                futex(board.alarm, FUTEX_WAIT, alarm & 0xFFFFFFFF)
            waits, idle_since = 0, _now()


def _close(board: _Board) -> None:
    atomic_swap(board.closed, 1)
    _wake(board)


class Pool:
    """One thread per entry of `cores`; the first is whichever thread calls `run`."""

    def __init__(self, cores: Sequence[int], pinned: bool) -> None:
        self.cores, self.pinned = tuple(cores), pinned
        self.profiling = False
        unclaimed, finished, sleepers, alarm, closed = allocate((5, 16), np.int64)
        self._board = _Board(
            unclaimed=unclaimed,
            finished=finished,
            sleepers=sleepers,
            alarm=alarm,
            closed=closed,
            threads=len(cores),
        )
        self._walk = _callable(_walk)
        scratch = [allocate(_SCRATCH_LIMIT) for _ in cores]
        self._scratch, self._scratch_address = scratch[0], scratch[0].ctypes.data
        work = _callable(_work)

        def serve(board: _Board, core: int, memory: np.ndarray) -> None:
            if pinned:
                _pin({core})
            work(board.address, memory.ctypes.data)

        workers = [
            threading.Thread(target=serve, args=(self._board, *own), name="kernels", daemon=True)
            for own in zip(cores[1:], scratch[1:], strict=True)
        ]
        self.close = weakref.finalize(self, _dismiss, _callable(_close), self._board, workers)
        for worker in workers:
            worker.start()

    def run(self, plan: Plan, first: int = 0, stop: int | None = None) -> None:
        """Walk the plan, or a part of it, without the GIL."""
        assert plan.scratch_bytes <= _SCRATCH_LIMIT
        entries = plan.entries[first:stop]
        # The caller is pinned for the step only: threads that it starts must not inherit one core.
        allowed = os.sched_getaffinity(0) if self.pinned and len(self.cores) > 1 else None
        if allowed:
            _pin(self.cores[:1])
        try:
            board, scratch = self._board.address, self._scratch_address
            self._walk(board, entries.ctypes.data, len(entries), scratch, self.profiling)
        finally:
            if allowed:
                _pin(allowed)


def _pin(cores: Iterable[int]) -> None:
    with suppress(OSError):  # The process has lost these cores since it started.
        os.sched_setaffinity(0, cores)


def _callable(function: Function) -> Function:
    """For Python to call, with integers for arguments. ctypes releases the GIL."""
    words = [ctypes.c_int64] * function.__code__.co_argcount
    return ctypes.CFUNCTYPE(None, *words)(compiled(function).address)


def _dismiss(close: Function, board: _Board, workers: list[threading.Thread]) -> None:
    close(board.address)
    for worker in workers:
        worker.join()
