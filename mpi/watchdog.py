"""Notices a frozen rank, a cut link, a hung engine or a lost launcher."""

import ctypes
import math
import os
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.launcher import Launcher, ancestry

TIMEOUT_VARIABLE = "CPUINFER_WATCHDOG_SECONDS"
TICK_SECONDS = 0.5  # Each tick takes a core from a kernel thread, for which all ranks then wait.
_LAUNCHER_TICKS = 4  # Looking for the launcher costs more than all else in a tick.
_DEFAULT_SECONDS = 30
_JOIN_SECONDS = 50  # ranks start at different times, the more so from a network file system


class Beat(NamedTuple):
    """One heartbeat message."""

    number: int = 0
    progress: int = 0  # the sender's gather counter
    failure: str | None = None  # why the sender is ending the job
    last: bool = False


class Heartbeat:
    """A thread that exchanges small messages with all ranks, whatever the engine is doing."""

    def __init__(self, mpi: Any, interval: float, progress: ctypes.c_int64) -> None:
        self._comm = mpi.COMM_WORLD.Dup()
        self._interval = interval
        self._progress = progress
        peers = [rank for rank in range(self._comm.size) if rank != self._comm.rank]
        self.heard = dict.fromkeys(peers, Beat())  # each peer's latest
        self.failure: str | None = None  # set to tell the peers
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        """Stop with no message in flight, as MPI_Finalize requires. Collective."""
        self._stopping.set()
        self.thread.join()
        self._comm.Free()

    def _run(self) -> None:
        sending: list[Any] = []
        beat = Beat()
        pause = threading.Event()
        while sending or not (beat.last and all(other.last for other in self.heard.values())):
            if not beat.last:
                last = self._stopping.is_set()
                beat = Beat(beat.number + 1, self._progress.value, self.failure, last)
                sending += [self._comm.isend(beat, peer) for peer in self.heard]
            sending = [request for request in sending if not request.Test()]
            for peer in self.heard:
                # A probe may fetch a message and leave it for the next to report.
                while message := self._comm.improbe(peer) or self._comm.improbe(peer):
                    self.heard[peer] = message.recv()
            if beat.last:
                pause.wait(0.002)
            else:
                self._stopping.wait(self._interval)


class Watchdog:
    """A thread that ends the job when the thread that made it, or a peer, shows no sign of life.

    It never judges how long work takes, and calls nothing that can block. Time is counted in
    ticks, so a job that is suspended and resumed as a whole goes on.
    """

    def __init__(
        self, launcher: Launcher | None, progress: ctypes.c_int64, fail: Callable[[str], None]
    ) -> None:
        self.heartbeat: Heartbeat | None = None
        self.joining = False
        self.stepping = False
        self.serving = False  # While this or `stepping` holds, the engine's thread must run.
        self.rank = launcher.rank if launcher else 0
        self._seconds = _timeout()
        self._progress = progress
        self._fail = fail
        self._ancestry = ancestry() if launcher else None
        self._engine_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._unchanged: dict[object, tuple[object, int]] = {}
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self.thread.join()

    def _run(self) -> None:
        ticks = count(1)
        while not self._stopping.wait(TICK_SECONDS):
            due = next(ticks) % _LAUNCHER_TICKS == 0
            if due and self._ancestry and ancestry() != self._ancestry:
                self._fail("the launcher has gone")
            if fault := self._local_fault() or self._peer_fault():
                self._fail(fault)

    def _local_fault(self) -> str | None:
        join_seconds = max(self._seconds, _JOIN_SECONDS)
        if self._unchanged_for("join", self.joining or None) >= join_seconds:
            return f"the ranks did not all join within {join_seconds:g} s"
        # A slow step uses CPU time, and an idle engine wakes every second. A hung one does neither.
        must_run = self.stepping or self.serving
        used = time.clock_gettime_ns(self._engine_clock) if must_run else None
        if self._unchanged_for("engine", used) >= self._seconds:
            return f"the engine of rank {self.rank} has hung for {self._seconds:g} s"
        return None

    def _peer_fault(self) -> str | None:
        if not self.heartbeat:
            return None
        heard = dict(self.heartbeat.heard)
        for beat in heard.values():
            if beat.failure:
                return beat.failure
        for rank, beat in heard.items():
            if self._unchanged_for(rank, beat.number) >= self._seconds:
                return (
                    f"rank {self.rank} has not heard from rank {rank} for {self._seconds:g} s: "
                    "it is frozen, or the link to it is cut"
                )
        # Some rank waits for a slow one at every step, but all wait only if data is lost.
        counters = (self._progress.value, *(beat.progress for beat in heard.values()))
        all_wait = all(counter % 2 for counter in counters)
        if self._unchanged_for("gather", counters if all_wait else None) >= self._seconds + 1:
            return f"all ranks have waited for each other's data for {self._seconds:g} s"
        return None

    def _unchanged_for(self, sign: object, value: object) -> float:
        """Count a tick, and return the seconds that `sign` has had this value. None gives 0."""
        before, ticks = self._unchanged.get(sign, (None, 0))
        ticks = ticks + 1 if value is not None and value == before else 0
        self._unchanged[sign] = value, ticks
        return ticks * TICK_SECONDS


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 2:
        raise CpuinferError(f"{TIMEOUT_VARIABLE} must be a number of at least 2, not {text!r}")
    return seconds
