"""Small messages between all ranks, on a thread of their own, whatever the engine is doing."""

import ctypes
import threading
from typing import Any, NamedTuple


class Beat(NamedTuple):
    number: int
    progress: int  # the sender's gather counter
    failure: str | None  # why the sender is ending the job
    last: bool


class Heartbeat:
    def __init__(self, mpi: Any, interval: float, progress: ctypes.c_int64) -> None:
        self._comm = mpi.COMM_WORLD.Dup()
        self._interval, self._progress = interval, progress
        peers = [rank for rank in range(self._comm.size) if rank != self._comm.rank]
        self.heard = dict.fromkeys(peers, Beat(0, 0, None, False))  # each peer's latest
        self.failure: str | None = None  # set to tell the peers
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Collective. Leaves no message in flight, as MPI_Finalize requires."""
        self._stopping.set()
        self._thread.join()
        self._comm.Free()

    def _run(self) -> None:
        sending: list[Any] = []
        beat = Beat(0, 0, None, False)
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
