"""A plan is a flat list of operations, each a kernel with its arguments."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.runtime.compiler import KernelSource
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.workers import compiled_together
from cpuinfer.kernels.simd.native import Bytes, Floats, Longs, Struct, helper


class Operation(Struct):
    """A kernel with its arguments, which are the fields. Numba compiles `tasks` and `run`."""

    def tasks(self, threads: int) -> int:
        """Count this step's tasks. It runs first, alone, and may prepare fields for them."""
        raise NotImplementedError

    def run(self, task: int, scratch: Bytes) -> None:
        """Do one task, on any thread. A lone task runs on the thread that walks the plan."""
        raise NotImplementedError

    def scratch_bytes(self) -> int:
        """Return how much scratch memory a task needs."""
        return 4 * LANES


class Entry(Struct):
    """An operation as the native loop over a plan sees it."""

    tasks: int  # Addresses of the two functions and of their arguments.
    run: int
    arguments: int
    nanoseconds: int  # Spent so far, while profiling.


class Plan:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations = tuple(operations)
        self.scratch_bytes = max(operation.scratch_bytes() for operation in operations)
        code = kernels_of(frozenset(map(type, operations)))
        entries = [(*code[type(operation)], operation.address, 0) for operation in operations]
        self.entries = np.array(entries, Entry.dtype)
        self.address: int = self.entries.ctypes.data


def sources_of(kinds: Iterable[type[Operation]]) -> list[KernelSource]:
    return [KernelSource(method, kind) for kind in kinds for method in (kind.tasks, kind.run)]


@cache
def kernels_of(kinds: frozenset[type[Operation]]) -> dict[type[Operation], tuple[int, int]]:
    """Compile these operations, and return the addresses of each one's `tasks` and `run`."""
    addresses = [kernel.address for kernel in compiled_together(sources_of(kinds))]
    return dict(zip(kinds, zip(addresses[::2], addresses[1::2], strict=True), strict=True))


class Rows(Struct):
    """fp32 activations, a row a token. A row is readable and writable to a whole vector beyond."""

    data: Floats
    width: int
    stride: int
    count: Longs  # Where the step's number of rows is kept.


def make_rows(capacity: int, width: int, count: np.ndarray) -> Rows:
    # An odd number of cache lines, so that a tile's rows fall into different cache sets.
    stride = (padded(width) + LANES) | LANES
    data = allocate((capacity, stride), np.float32)
    return Rows(data=data, width=width, stride=stride, count=count)


@helper
def row(rows: Rows, index: int) -> Floats:
    return rows.data + index * rows.stride


@helper
def ceil_div(amount: int, size: int) -> int:
    return (amount + size - 1) // size


@helper
def _task_size(rows: Rows) -> int:
    """Count the rows in a task of a row-by-row kernel: one wide row, or a few narrow ones."""
    return 1 if rows.width >= 2048 else 4


@helper
def row_tasks(rows: Rows) -> int:
    return ceil_div(rows.count[0], _task_size(rows))


@helper
def task_rows(rows: Rows, task: int) -> range:
    size = _task_size(rows)
    return range(task * size, min(rows.count[0], (task + 1) * size))
