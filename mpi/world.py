"""The ranks of one job, and their collective operations."""

import ctypes
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi import library
from cpuinfer.mpi.channel import BATCH, CLOSE, DISMISSAL, Channel
from cpuinfer.mpi.host.confinement import Confinement, untouched_pages_count
from cpuinfer.mpi.host.placement import Placement
from cpuinfer.mpi.launcher import Launcher, detect
from cpuinfer.mpi.shared_memory import SharedMemory, open_shared_memory
from cpuinfer.mpi.watchdog import TICK_SECONDS, Heartbeat, Watchdog

__all__ = ["Native", "Placement", "World"]

T = TypeVar("T")

_GRACE_SECONDS = 2.0  # for rank 0 to fail its clients, before the job is ended


class Native(NamedTuple):
    """The MPI addresses and handles with which kernels gather: int64s, all zero for one rank."""

    iallgatherv: int = 0
    igatherv: int = 0
    test: int = 0
    comm: int = 0
    word: int = 0  # the datatype of 4 bytes
    progress: int = 0  # an int64, raised by 1 on entering and on leaving each wait for other ranks


class _Message(NamedTuple):
    """One rank's message in an exchange. A rank that fails or leaves answers any exchange."""

    value: Any = None
    error: str | None = None
    leaving: bool = False


class _AgreedError(CpuinferError):
    """An error that every rank already knows."""


class World:
    """This rank's handle on the job, like MPI_COMM_WORLD. A collective method runs on all ranks.

    Only the thread that made a world may call it, except for `fail` and `on_failure`.
    """

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        self.native = Native()
        self.transport = ""  # How the ranks gather, in words; `shared_memory` finds out.
        self.launcher: Launcher | None = None
        self._mpi: Any = None
        self._channel: Channel | None = None
        self._watchdog: Watchdog | None = None
        self._progress = ctypes.c_int64()
        self._callbacks: list[Callable[[str], None]] = []
        self._failing = threading.Lock()
        self._in_step = False  # Peers count on this rank's gathers, so it cannot simply leave.
        self._confinement = Confinement(None, own_process=False)
        self._spare: tuple[int, ...] = ()

    @classmethod
    def solo(cls) -> "World":
        """A world of one inside somebody else's program, whose process it leaves alone."""
        return cls()

    @classmethod
    def join(cls) -> "World":
        """The world that the launcher made, or a world of one. End it with `leave` or `fail`."""
        world = cls()
        world.launcher = launcher = detect(os.environ)
        world.rank = launcher.rank if launcher else 0
        world._confinement = Confinement(launcher, own_process=True)
        world._watchdog = watchdog = Watchdog(launcher, world._progress, world.fail)
        if launcher:
            library.close_inherited_sockets()
        if launcher and launcher.size != 1:
            watchdog.joining = True
            world._connect(library.start(launcher), watchdog)
            watchdog.joining = False
        return world

    def _connect(self, mpi: Any, watchdog: Watchdog) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD
        self.rank, self.size = self._comm.rank, self._comm.size
        if self.size == 1:
            return
        self._channel = Channel(mpi)
        self._gathers = self._comm.Dup()
        symbols = ctypes.CDLL(mpi.__file__)
        self.native = Native(
            iallgatherv=ctypes.cast(symbols.MPI_Iallgatherv, ctypes.c_void_p).value or 0,
            igatherv=ctypes.cast(symbols.MPI_Igatherv, ctypes.c_void_p).value or 0,
            test=ctypes.cast(symbols.MPI_Test, ctypes.c_void_p).value or 0,
            comm=ctypes.c_int64(self._gathers.handle).value,
            word=ctypes.c_int64(mpi.INT32_T.handle).value,
            progress=ctypes.addressof(self._progress),
        )
        watchdog.heartbeat = Heartbeat(mpi, TICK_SECONDS, self._progress)
        # Some libraries map a peer's memory only when they first talk to it.
        self._comm.Alltoall(bytes(self.size), bytearray(self.size))
        self.share(None)
        library.unlink_segments()

    def share(self, value: T) -> list[T]:
        """All-gather a value, in rank order, sleeping for as long as the others take."""
        if self.size == 1:
            return [value]
        return self._agree(_Message(value))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank a CpuinferError that the block raises on any. Collective."""
        try:
            yield
        except CpuinferError as error:
            if self.size == 1 or self._in_step or isinstance(error, _AgreedError):
                raise
            self._agree(_Message(error=str(error)))
        self.share(None)

    def place(self, threads: int | None) -> Placement:
        """Divide each host among its ranks, and hold this one to its share. Collective."""
        with self.together():
            resources = self._confinement.resources(threads)
        everyone = self.share((self._confinement.machine, resources))
        here = [rank for rank in range(self.size) if everyone[rank][0] == everyone[self.rank][0]]
        placement = self._confinement.apply([everyone[r][1] for r in here], here.index(self.rank))
        self._spare = placement.spare
        for watcher in (self._watchdog, self._watchdog and self._watchdog.heartbeat):
            if watcher:
                self.move_aside(watcher.thread)
        return placement

    def move_aside(self, thread: threading.Thread) -> None:
        """Hold a thread, and those it starts, to the cores that the kernels leave, if any."""
        if self._spare and thread.native_id:
            with suppress(OSError):  # The process has lost these cores, or a sandbox forbids it.
                os.sched_setaffinity(thread.native_id, self._spare)

    def shared_memory(self) -> SharedMemory | None:
        """Open memory that every rank can read, if all can have it. Collective."""
        assert self._channel
        obstacle = None
        if not self._channel.one_host:
            obstacle = "they are on several hosts"
        elif untouched_pages_count():  # Mapping it could fail, and touching it end in SIGBUS.
            obstacle = f"rank {self.rank} is under ulimit -v, ulimit -d or strict overcommit"
        opened = open_shared_memory(self.rank, self.share, obstacle)
        if isinstance(opened, str):
            self.transport = f"Ranks gather through MPI, as {opened}"
            return None
        self.transport = "Ranks gather through shared memory"
        return opened

    def send(self, words: np.ndarray) -> None:
        """Rank 0: give every other rank one step's batch or a command, as int32 words."""
        if self._channel:
            self._in_step = True
            self._channel.send(BATCH, np.ascontiguousarray(words, np.int32))

    def receive(self) -> np.ndarray | None:
        """Other ranks: wait for the next batch. None once rank 0 has dismissed them."""
        assert self._channel and self._watchdog
        self._watchdog.serving = True
        tag, words = (CLOSE, None) if self._channel.closed else self._channel.receive()
        self._watchdog.serving = self._in_step = tag == BATCH
        return words if tag == BATCH else None

    def answer(self, value: T) -> list[T]:
        """End a command that rank 0 has sent: it gets every rank's value, in order. Collective."""
        if self.size == 1:
            return [value]
        with self.stepping():
            return self._comm.gather(value) or []

    def dismiss(self) -> None:
        """Rank 0: no more steps will come."""
        if self._watchdog:
            self._watchdog.serving = False
        if self._channel:
            self._channel.send(DISMISSAL, np.empty(0, np.int32))

    def watch_engine(self) -> None:
        """Rank 0: promise that this thread runs at least once a second, until `dismiss`."""
        if self._watchdog:
            self._watchdog.serving = True

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Tell the watchdog that the block is a native step."""
        if self._watchdog:
            self._watchdog.stepping = True
        try:
            yield
        finally:
            if self._watchdog:
                self._watchdog.stepping = False
        if self.rank == 0:
            self._in_step = False

    def on_failure(self, callback: Callable[[str], None]) -> None:
        """Have `callback(message)` called, on another thread, before a failure ends the job."""
        self._callbacks.append(callback)

    def leave(self, status: int, error: str | None = None) -> tuple[int, str | None]:
        """Wait for all ranks and close MPI. Returns the job's status and its first error."""
        if error and self._in_step:
            self.fail(f"rank {self.rank}: {error}")
        if self._watchdog:
            self._watchdog.serving = False
        if self._channel and self._watchdog and self._watchdog.heartbeat:
            if self.rank == 0:
                self._channel.send(CLOSE, np.empty(0, np.int32))
            messages = [_Message()]
            while not all(message.leaving for message in messages):
                messages = self._exchange(_Message(status, error, leaving=True))
            status = max(message.value for message in messages)
            error = _first_error(messages)
            while self.rank and not self._channel.closed:
                self._channel.receive()
            self._watchdog.heartbeat.stop()
            self._channel.free()
            self._gathers.Free()
        if self._mpi:
            self._mpi.Finalize()
        if self._watchdog:
            self._watchdog.stop()
        return status, error

    def fail(self, message: str | None, status: int = 1) -> NoReturn:
        """End the whole job, from any thread. Without a message, at once and silently."""
        self._failing.acquire()  # The first failure is the cause; later ones wait here to die.
        heartbeat = self._watchdog.heartbeat if self._watchdog else None
        if message:
            if heartbeat and self.rank:
                heartbeat.failure = message
                time.sleep(2 * _GRACE_SECONDS)  # If it can, rank 0 reports and ends the job.
            _attempt(lambda: os.write(2, f"cpuinfer: error: {message}\n".encode()))
            _attempt(lambda: [callback(message) for callback in self._callbacks])
            time.sleep(TICK_SECONDS if self._callbacks else 0)
        _attempt(sys.stdout.flush)
        if self._mpi and self.launcher and not self.launcher.ends_job_with_rank:
            _attempt(lambda: library.abort(self._mpi, status))
        os._exit(status)

    def _agree(self, message: _Message) -> list[Any]:
        messages = self._exchange(message)
        if error := _first_error(messages):
            raise _AgreedError(error)
        if left := [rank for rank, other in enumerate(messages) if other.leaving]:
            raise _AgreedError(f"rank {left[0]} has finished early; all ranks must run one command")
        return [other.value for other in messages]

    def _exchange(self, message: _Message) -> list[_Message]:
        if self._in_step:
            raise RuntimeError("a step was left unfinished, and the other ranks still wait in it")
        data = pickle.dumps(message)
        size = np.array([len(data)], np.int64)
        sizes = np.empty(self.size, np.int64)
        _sleep_until_done(self._comm.Iallgather(size, sizes))
        counts = sizes.tolist()
        joined = bytearray(sum(counts))
        _sleep_until_done(self._comm.Iallgatherv(data, [joined, counts]))
        return [pickle.loads(joined[a:b]) for a, b in pairwise(accumulate(counts, initial=0))]


def _first_error(messages: list[_Message]) -> str | None:
    """The lowest rank's error; it names the rank unless rank 0, the user's own, met it."""
    for rank, message in enumerate(messages):
        if message.error:
            named = rank == 0 or message.error.startswith("rank ")
            return message.error if named else f"rank {rank}: {message.error}"
    return None


def _sleep_until_done(request: Any) -> None:
    started = time.monotonic()
    while not request.Test():
        time.sleep(min(0.02, (time.monotonic() - started) / 10))


def _attempt(action: Callable[[], object]) -> None:
    """Give a last action a little time. Whether it blocks or raises, the job must still end."""

    def run() -> None:
        with suppress(Exception):
            action()

    thread = threading.Thread(target=run, daemon=True)
    with suppress(RuntimeError):
        thread.start()
        thread.join(_GRACE_SECONDS)
