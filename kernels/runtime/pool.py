"""The pool of pinned threads that run a plan in one native call. See `work_stealing.py`."""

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
from cpuinfer.kernels.runtime.work_stealing import (
    TaskRanges,
    close,
    make_task_ranges,
    run_plan,
    worker_loop,
)
from cpuinfer.kernels.simd.native import Function

_SCRATCH_LIMIT = 64 << 20  # Address space; only what kernels use is touched.
_LOG_WORDS = 1 << 28  # Likewise.


class Pool:
    """A thread for each entry of `cores`; the first is whichever thread calls `run`."""

    def __init__(self, cores: Sequence[int], pinned: bool) -> None:
        self.cores, self.pinned = tuple(cores), pinned
        self.profiling = False
        self._ranges = make_task_ranges(len(cores))
        self._run_plan = python_callable(run_plan)
        scratch = [allocate(_SCRATCH_LIMIT) for _ in cores]
        self._scratch, self._scratch_address = scratch[0], scratch[0].ctypes.data
        native_loop = python_callable(worker_loop)

        def serve(ranges: TaskRanges, thread: int) -> None:
            if pinned:
                _pin({cores[thread]})
            native_loop(ranges.address, thread, scratch[thread].ctypes.data)

        workers = [
            threading.Thread(target=serve, args=(self._ranges, thread), name="kernels", daemon=True)
            for thread in range(1, len(cores))
        ]
        self.close = weakref.finalize(
            self, _stop_workers, python_callable(close), self._ranges, workers
        )
        for worker in workers:
            worker.start()

    def run(self, plan: Plan, first: int = 0, stop: int | None = None) -> None:
        """Run the plan, or a part of it, without the GIL."""
        assert plan.scratch_bytes <= _SCRATCH_LIMIT
        entries = plan.entries[first:stop]
        # The caller is pinned for the step only: threads that it starts must not inherit one core.
        allowed = os.sched_getaffinity(0) if self.pinned and len(self.cores) > 1 else None
        if allowed:
            _pin(self.cores[:1])
        try:
            ranges, scratch = self._ranges.address, self._scratch_address
            self._run_plan(ranges, entries.ctypes.data, len(entries), scratch, self.profiling)
        finally:
            if allowed:
                _pin(allowed)

    @contextmanager
    def timing_tasks(self, split: int) -> Iterator[list[np.ndarray]]:
        """Time every task, with operations cut as if for `split` threads.

        Afterwards the list has nanoseconds for each operation that ran: those of its `tasks`, then
        those of each task.
        """
        times: list[np.ndarray] = []
        ranges = self._ranges
        log = allocate(_LOG_WORDS, np.int64)
        ranges.set(split=split, log=log)
        try:
            yield times
        finally:
            words = int(ranges.record["log"][0] - log.ctypes.data) // log.itemsize
            ranges.set(split=ranges.threads, log=None)
        rest = log[:words]
        while len(rest):
            operation_times, rest = np.split(rest[1:], [1 + rest[0]])
            times.append(operation_times.copy())


def _pin(cores: Iterable[int]) -> None:
    with suppress(OSError):  # The process has lost these cores since it started.
        os.sched_setaffinity(0, cores)


def python_callable(function: Function) -> Function:
    """Compile a kernel for Python to call, with integers for arguments. ctypes releases the GIL."""
    words = [ctypes.c_int64] * function.__code__.co_argcount
    return ctypes.CFUNCTYPE(None, *words)(compiled(function).address)


def _stop_workers(end: Function, ranges: TaskRanges, workers: list[threading.Thread]) -> None:
    end(ranges.address)
    for worker in workers:
        worker.join()
