"""A gather through MPI: each rank has computed some columns of every row, and needs them all."""

from llvmlite import ir
from numba import types

from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.runtime.threads import atomic_add, yield_core
from cpuinfer.kernels.simd.native import (
    I32,
    Bytes,
    Floats,
    Ints,
    Longs,
    Struct,
    address,
    as_ints,
    call_address,
    copy,
    primitive,
)

_TESTS_BEFORE_YIELDING = 20


class Collective(Struct):
    """MPI's functions and buffers by address, so that a step needs no Python."""

    rank: int
    ranks: int
    iallgatherv: int
    igatherv: int
    test: int
    comm: int
    word: int
    progress: Longs  # A counter that is odd during a gather.
    outgoing: Floats
    incoming: Floats  # [rank][row][that rank's columns]
    counts: Ints  # [ranks], in floats, as are the offsets
    offsets: Ints


class Send(Operation):
    """Pack this rank's columns."""

    mpi: Collective
    x: Rows
    bounds: Ints  # [ranks + 1] columns

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        start = self.bounds[self.mpi.rank]
        width = self.bounds[self.mpi.rank + 1] - start
        for index in task_rows(self.x, task):
            copy(self.mpi.outgoing + index * width, row(self.x, index) + start, width)


class Exchange(Operation):
    """Gathers in one task, so on the thread that may call MPI. It polls, and shares its core."""

    mpi: Collective
    x: Rows
    bounds: Ints
    to_all: bool  # Or else to rank 0.

    def tasks(self, threads: int) -> int:
        return min(1, self.x.count[0])

    def run(self, task: int, scratch: Bytes) -> None:
        mpi, rows = self.mpi, self.x.count[0]
        for rank in range(mpi.ranks):
            mpi.offsets[rank] = rows * self.bounds[rank]
            mpi.counts[rank] = rows * (self.bounds[rank + 1] - self.bounds[rank])
        done, request, status = as_ints(scratch), address(scratch + 8), address(scratch + 16)
        atomic_add(mpi.progress, 1)
        outgoing, incoming = address(mpi.outgoing), address(mpi.incoming)
        count, counts, offsets = mpi.counts[mpi.rank], address(mpi.counts), address(mpi.offsets)
        data = outgoing, count, mpi.word, incoming, counts, offsets, mpi.word
        if self.to_all:
            _gather_to_all(mpi.iallgatherv, *data, mpi.comm, request)
        else:
            _gather_to_one(mpi.igatherv, *data, 0, mpi.comm, request)
        done[0] = tests = 0
        while not done[0]:
            if tests > _TESTS_BEFORE_YIELDING:
                yield_core()
            _test(mpi.test, request, address(done), status)
            tests += 1
        atomic_add(mpi.progress, 1)


class Receive(Operation):
    """Unpack the other ranks' columns."""

    mpi: Collective
    x: Rows
    bounds: Ints
    wanted: bool

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x) if self.wanted else 0

    def run(self, task: int, scratch: Bytes) -> None:
        for rank in range(self.mpi.ranks):
            start = self.bounds[rank]
            width = self.bounds[rank + 1] - start
            block = self.mpi.incoming + start * self.x.count[0]
            if rank != self.mpi.rank:
                for index in task_rows(self.x, task):
                    copy(row(self.x, index) + start, block + index * width, width)


def _mpi_call(builder: ir.IRBuilder, function: ir.Value, *words: ir.Value) -> None:
    # On x86-64 and AArch64 Linux an int, a handle and a pointer each travel in one 64-bit slot.
    call_address(builder, function, I32, *words)


_gather_to_all = primitive(types.void, *[types.int64] * 10)(lambda *given: _mpi_call(*given))
_gather_to_one = primitive(types.void, *[types.int64] * 11)(lambda *given: _mpi_call(*given))
_test = primitive(types.void, *[types.int64] * 4)(lambda *given: _mpi_call(*given))
