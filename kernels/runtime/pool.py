"""Pinned threads that walk a plan in one native call, sharing out tasks as `board.py` says."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from cpuinfer.kernels.runtime.compiler import compiled
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Plan
from cpuinfer.kernels.runtime.work_stealing import TaskRanges, close, make_board, walk, work
from cpuinfer.kernels.simd.native import Function

_SCRATCH_LIMIT = 64 << 20  # Address space; only what kernels use is touched.
_LOG_WORDS = 1 << 28  # Likewise.


class Pool:
    """One thread per entry of `cores`; the first is whichever thread calls `run`."""

    def __init__(self, cores: Sequence[int], pinned: bool) -> None:
        self.cores, self.pinned = tuple(cores), pinned
        self.profiling = False
        self._board = make_board(len(cores))
        self._walk = _callable(walk)
        scratch = [allocate(_SCRATCH_LIMIT) for _ in cores]
        self._scratch, self._scratch_address = scratch[0], scratch[0].ctypes.data
        native_work = _callable(work)

        def serve(board: TaskRanges, thread: int) -> None:
            if pinned:
                _pin({cores[thread]})
            native_work(board.address, thread, scratch[thread].ctypes.data)

        workers = [
            threading.Thread(target=serve, args=(self._board, thread), name="kernels", daemon=True)
            for thread in range(1, len(cores))
        ]
        self.close = weakref.finalize(self, _dismiss, _callable(close), self._board, workers)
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

    @contextmanager
    def timing_tasks(self, split: int) -> Iterator[list[np.ndarray]]:
        """Cut operations as if for `split` threads. Afterwards the list has nanoseconds for each
        operation that ran: those of its `tasks`, then those of each task."""
        times: list[np.ndarray] = []
        board, log = self._board, allocate(_LOG_WORDS, np.int64)
        board.set(split=split, log=log)
        try:
            yield times
        finally:
            words = int(board.record["log"][0] - log.ctypes.data) // log.itemsize
            board.set(split=board.threads, log=None)
        rest = log[:words]
        while len(rest):
            own, rest = np.split(rest[1:], [1 + rest[0]])
            times.append(own.copy())


def _pin(cores: Iterable[int]) -> None:
    with suppress(OSError):  # The process has lost these cores since it started.
        os.sched_setaffinity(0, cores)


def _callable(function: Function) -> Function:
    """For Python to call, with integers for arguments. ctypes releases the GIL."""
    words = [ctypes.c_int64] * function.__code__.co_argcount
    return ctypes.CFUNCTYPE(None, *words)(compiled(function).address)


def _dismiss(end: Function, board: TaskRanges, workers: list[threading.Thread]) -> None:
    end(board.address)
    for worker in workers:
        worker.join()
