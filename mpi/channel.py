"""Carries each step's batch from rank 0 to the others, which spin briefly and then sleep."""

import ctypes
import os
import time
from typing import Any

import numpy as np

BATCH, DISMISSAL, CLOSE = 1, 2, 3  # message tags

_SPIN_SECONDS = 0.003  # longer than the gap between two decode steps
_POLL_SECONDS = 0.004  # on other hosts no semaphore wakes a rank, and MPI's own waits spin
_SEMAPHORE_BYTES = 64  # sem_t is 32 bytes; each gets a cache line
_MAILBOX_BYTES = 32 << 10
_HEADER_BYTES = 64


class Channel:
    """A broadcast from rank 0. Each rank on its host has a semaphore, posted once per message.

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
        libc_with_gil = ctypes.PyDLL(None)
        mpi_with_gil = ctypes.PyDLL(mpi.__file__)
        self._libc = ctypes.CDLL(None)
        self._sem_post, self._sem_trywait = libc_with_gil.sem_post, libc_with_gil.sem_trywait
        self._isend, self._test = mpi_with_gil.MPI_Isend, mpi_with_gil.MPI_Test
        self._isend.argtypes = [ctypes.c_void_p] * 7  # Handles are ints or pointers, by vendor.
        self._requests = {r: ctypes.pointer(ctypes.c_int64()) for r in range(1, self._comm.size)}
        self._done = (ctypes.c_int * 1)()
        self._ignored = (ctypes.c_int64 * 8)()  # Room for an MPI_Status.

        host = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
        size = _MAILBOX_BYTES + _SEMAPHORE_BYTES * host.size
        self._window = mpi.Win.Allocate_shared(size if host.rank == 0 else 0, comm=host)
        memory = self._window.Shared_query(0)[0]
        mailbox = memoryview(memory)[:_MAILBOX_BYTES]
        if host.rank == 0:
            mailbox[:] = bytes(_MAILBOX_BYTES)
        self._header = mailbox[:_HEADER_BYTES].cast("q")  # A message's number, tag and length.
        self._words = mailbox[_HEADER_BYTES:].cast("i")
        first = memory.address + _MAILBOX_BYTES
        semaphores = [ctypes.c_void_p(first + _SEMAPHORE_BYTES * i) for i in range(host.size)]
        self._libc.sem_init(semaphores[host.rank], 1, 0)
        beside_rank_0 = 0 in host.allgather(self._comm.rank)
        self._semaphore = semaphores[host.rank] if beside_rank_0 else None
        self._receipts = semaphores[0]  # Each reader of the mailbox posts rank 0's.
        self._peer_semaphores = semaphores[1:]
        self._unread = 0
        self.one_host: bool = host.size == self._comm.size
        host.Free()

    def send(self, tag: int, words: np.ndarray) -> None:
        self._number += 1
        while self._unread and self._sem_trywait(self._receipts) == 0:
            self._unread -= 1
        if self.one_host and not self._unread and len(words) <= len(self._words):
            self._header[0], self._header[1], self._header[2] = self._number, tag, len(words)
            self._words[: len(words)] = words.data
            self._unread = len(self._peer_semaphores)
            self._wake_peers()
        else:
            self._send_by_mpi(tag, words)

    def receive(self) -> tuple[int, np.ndarray]:
        self._number += 1
        if self._semaphore:
            self._await_semaphore()
        number, tag, length = self._header[:3]
        if number == self._number:
            words = np.frombuffer(bytearray(self._words[:length]), np.int32)
            self._sem_post(self._receipts)
        else:
            tag, words = self._receive_by_mpi()
        self.closed = tag == CLOSE
        return tag, words

    def free(self) -> None:
        self._window.Free()
        self._comm.Free()

    def _wake_peers(self) -> None:
        for semaphore in self._peer_semaphores:
            self._sem_post(semaphore)

    def _send_by_mpi(self, tag: int, words: np.ndarray) -> None:
        address = words.ctypes.data
        datatype = self._mpi.INT32_T.handle
        for rank, request in self._requests.items():
            self._isend(address, words.size, datatype, rank, tag, self._comm.handle, request)
        self._wake_peers()
        for request in self._requests.values():
            self._test(request, self._done, self._ignored)
            while not self._done[0]:
                os.sched_yield()
                self._test(request, self._done, self._ignored)

    def _receive_by_mpi(self) -> tuple[int, np.ndarray]:
        probe = self._comm.Iprobe
        status = self._status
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

    def _await_semaphore(self) -> None:
        spin_until = time.monotonic() + _SPIN_SECONDS
        while self._sem_trywait(self._semaphore) != 0:
            if time.monotonic() < spin_until:
                os.sched_yield()
                continue
            # Wake now and then: the watchdog takes a thread that never runs for a hung one.
            until = (ctypes.c_long * 2)(*divmod(time.time_ns() + 250_000_000, 10**9))
            if self._libc.sem_timedwait(self._semaphore, until) == 0:
                return
