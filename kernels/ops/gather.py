"""All-gather of columns: each rank has computed some columns of every row, and needs them all."""

from collections.abc import Sequence

import numpy as np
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


class Link(Struct):
    """MPI, by address, so that a step needs no Python."""

    rank: int
    ranks: int
    iallgatherv: int
    test: int
    comm: int
    byte: int
    progress: Longs  # A counter that is odd during a gather.
    outgoing: Floats
    incoming: Floats  # [rank][row][that rank's columns]
    counts: Ints  # [ranks], in bytes, as are the offsets
    offsets: Ints


def make_link(rank: int, ranks: int, mpi: Sequence[int]) -> Link:
    """`mpi` is the five addresses and handles, in the order of `Link`'s fields. Its two buffers
    come later, when the widest gather is known."""
    iallgatherv, test, comm, byte, progress = mpi
    counts, offsets = np.zeros((2, ranks), np.int32)
    return Link(
        rank=rank, ranks=ranks, iallgatherv=iallgatherv, test=test, comm=comm, byte=byte,
        progress=progress, outgoing=None, incoming=None, counts=counts, offsets=offsets,
    )  # fmt: skip


class Send(Operation):
    """Pack this rank's columns."""

    link: Link
    x: Rows
    bounds: Ints  # [ranks + 1] columns

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        start = self.bounds[self.link.rank]
        width = self.bounds[self.link.rank + 1] - start
        for index in task_rows(self.x, task):
            copy(self.link.outgoing + index * width, row(self.x, index) + start, width)


class Exchange(Operation):
    """One task, so it runs on the thread that may call MPI. It polls, and shares its core."""

    link: Link
    x: Rows
    bounds: Ints

    def tasks(self, threads: int) -> int:
        return min(1, self.x.count[0])

    def run(self, task: int, scratch: Bytes) -> None:
        link, column_bytes = self.link, 4 * self.x.count[0]
        for rank in range(link.ranks):
            link.offsets[rank] = column_bytes * self.bounds[rank]
            link.counts[rank] = column_bytes * (self.bounds[rank + 1] - self.bounds[rank])
        done, request, status = as_ints(scratch), address(scratch + 8), address(scratch + 16)
        atomic_add(link.progress, 1)
        _start(
            link.iallgatherv, address(link.outgoing), link.counts[link.rank], link.byte,
            address(link.incoming), address(link.counts), address(link.offsets), link.byte,
            link.comm, request,
        )  # fmt: skip
        done[0] = tests = 0
        while not done[0]:
            if tests > _TESTS_BEFORE_YIELDING:
                yield_core()
            _test(link.test, request, address(done), status)
            tests += 1
        atomic_add(link.progress, 1)


class Receive(Operation):
    """Unpack the other ranks' columns."""

    link: Link
    x: Rows
    bounds: Ints

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for rank in range(self.link.ranks):
            start = self.bounds[rank]
            width = self.bounds[rank + 1] - start
            block = self.link.incoming + start * self.x.count[0]
            if rank != self.link.rank:
                for index in task_rows(self.x, task):
                    copy(row(self.x, index) + start, block + index * width, width)


def _mpi_call(builder: ir.IRBuilder, function: ir.Value, *words: ir.Value) -> None:
    # On x86-64 and AArch64 Linux an int, a handle and a pointer each travel in one 64-bit slot.
    call_address(builder, function, I32, *words)


_start = primitive(types.void, *[types.int64] * 10)(lambda *given: _mpi_call(*given))
_test = primitive(types.void, *[types.int64] * 4)(lambda *given: _mpi_call(*given))
