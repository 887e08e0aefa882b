"""Carries each step's batch from rank 0 to the others: quick when busy, asleep when idle."""

import ctypes
import os
import time
from typing import Any

import numpy as np

BATCH, DISMISSAL, CLOSE = 1, 2, 3  # message tags

_SPIN_SECONDS = 0.003  # longer than the gap between two decode steps
_POLL_SECONDS = 0.004  # on other hosts nothing can ring, and MPI's own waits spin
_SEMAPHORE_BYTES = 64  # sem_t is 32 bytes; each gets a cache line
_MAILBOX_BYTES = 32 << 10
_HEADER_BYTES = 64


class Channel:
    """Ranks on rank 0's host have a semaphore, rung once a message.

    If those are all ranks, a message goes through a shared mailbox, as MPI's code is slow once a
    step has pushed it out of the caches. It goes by MPI if it is long, or the last is still unread.
    """

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._status = mpi.Status()
        self.closed = False
        self._number = 0  # Of the last message.

        # Calls through PyDLL keep the GIL: handing it to the HTTP thread would delay the step.
        self._libc, held = ctypes.CDLL(None), ctypes.PyDLL(mpi.__file__)
        self._post, self._take = ctypes.PyDLL(None).sem_post, ctypes.PyDLL(None).sem_trywait
        self._isend, self._test = held.MPI_Isend, held.MPI_Test
        self._isend.argtypes = [ctypes.c_void_p] * 7  # Handles are ints or pointers, by vendor.
        self._requests = {r: ctypes.pointer(ctypes.c_int64()) for r in range(1, self._comm.size)}
        self._done, self._ignored = (ctypes.c_int * 1)(), (ctypes.c_int64 * 8)()

        host = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
        size = _MAILBOX_BYTES + _SEMAPHORE_BYTES * host.size
        self._window = mpi.Win.Allocate_shared(size if host.rank == 0 else 0, comm=host)
        memory = self._window.Shared_query(0)[0]
        mailbox, first = memoryview(memory)[:_MAILBOX_BYTES], memory.address + _MAILBOX_BYTES
        if host.rank == 0:
            mailbox[:] = bytes(_MAILBOX_BYTES)
        self._header = mailbox[:_HEADER_BYTES].cast("q")  # A message's number, tag and length.
        self._words = mailbox[_HEADER_BYTES:].cast("i")
        bells = [ctypes.c_void_p(first + _SEMAPHORE_BYTES * i) for i in range(host.size)]
        self._libc.sem_init(bells[host.rank], 1, 0)
        beside_rank_0 = 0 in host.allgather(self._comm.rank)
        self._bell = bells[host.rank] if beside_rank_0 else None
        self._receipts, *self._bells = bells  # Rank 0's is rung by each reader of the mailbox.
        self._unread = 0
        self.one_host: bool = host.size == self._comm.size
        host.Free()

    def send(self, tag: int, words: np.ndarray) -> None:
        self._number += 1
        while self._unread and self._take(self._receipts) == 0:
            self._unread -= 1
        if self.one_host and not self._unread and len(words) <= len(self._words):
            self._header[0], self._header[1], self._header[2] = self._number, tag, len(words)
            self._words[: len(words)] = words.data
            self._unread = len(self._bells)
            self._ring()
        else:
            self._send_by_mpi(tag, words)

    def receive(self) -> tuple[int, np.ndarray]:
        self._number += 1
        if self._bell:
            self._await_bell()
        number, tag, length = self._header[:3]
        if number == self._number:
            words = np.frombuffer(bytearray(self._words[:length]), np.int32)
            self._post(self._receipts)
        else:
            tag, words = self._receive_by_mpi()
        self.closed = tag == CLOSE
        return tag, words

    def free(self) -> None:
        self._window.Free()
        self._comm.Free()

    def _ring(self) -> None:
        for bell in self._bells:
            self._post(bell)

    def _send_by_mpi(self, tag: int, words: np.ndarray) -> None:
        address, kind, comm = words.ctypes.data, self._mpi.INT32_T.handle, self._comm.handle
        for rank, request in self._requests.items():
            self._isend(address, words.size, kind, rank, tag, comm, request)
        self._ring()
        for request in self._requests.values():
            self._test(request, self._done, self._ignored)
            while not self._done[0]:
                os.sched_yield()
                self._test(request, self._done, self._ignored)

    def _receive_by_mpi(self) -> tuple[int, np.ndarray]:
        probe, status = self._comm.Iprobe, self._status
        spin_until = time.monotonic() + _SPIN_SECONDS
        while not probe(0, status=status):
            if time.monotonic() < spin_until:
                os.sched_yield()
            elif not probe(0):  # A probe may fetch a message and leave it for the next to report.
                time.sleep(_POLL_SECONDS)
        words = np.empty(status.Get_count(self._mpi.INT32_T), np.int32)
        request = self._comm.Irecv([words, self._mpi.INT32_T], 0, status.tag)
        while not request.Test():
            os.sched_yield()
        return status.tag, words

    def _await_bell(self) -> None:
        spin_until = time.monotonic() + _SPIN_SECONDS
        while self._take(self._bell) != 0:
            if time.monotonic() < spin_until:
                os.sched_yield()
                continue
            # Wake now and then: the watchdog takes a thread that never runs for a hung one.
            until = (ctypes.c_long * 2)(*divmod(time.time_ns() + 250_000_000, 10**9))
            if self._libc.sem_timedwait(self._bell, until) == 0:
                return
