"""A server for PMI-1, the line protocol through which MPICH's ranks find each other."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress


class PmiServer:
    """Holds the keys and the barrier of one job, whose ranks are all on this host."""

    def __init__(self, size: int, abort: Callable[[int], None]) -> None:
        self.initialized: set[int] = set()
        self.finalized: set[int] = set()
        self._name = f"cpuinfer_{secrets.token_hex(8)}"  # MPICH names shared memory after it.
        self._size = size
        self._abort = abort  # Ends the job with the status of an MPI_Abort.
        self._barrier = threading.Barrier(size)
        self._values = {"PMI_process_mapping": f"(vector,(0,1,{size}))"}

    def serve(self, rank: int, link: socket.socket) -> None:
        """Answer one rank until it closes its link. Each rank needs its own thread."""
        with suppress(OSError), link, link.makefile("r") as lines:
            for line in lines:
                request = dict(word.partition("=")[::2] for word in line.split())
                if request["cmd"] == "abort":
                    self._abort(int(request.get("exitcode", 1)))
                else:
                    link.sendall(f"cmd={self._answer(rank, request)}\n".encode())

    def _answer(self, rank: int, request: dict[str, str]) -> str:
        match request["cmd"]:
            case "init":
                self.initialized.add(rank)
                return "response_to_init rc=0 pmi_version=1 pmi_subversion=1"
            case "get_maxes":
                return "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"
            case "get_appnum":
                return "appnum rc=0 appnum=0"
            case "get_universe_size":
                return f"universe_size rc=0 size={self._size}"
            case "get_my_kvsname":
                return f"my_kvsname rc=0 kvsname={self._name}"
            case "put":
                self._values[request["key"]] = request["value"]
                return "put_result rc=0"
            case "get" if request["key"] in self._values:
                return f"get_result rc=0 value={self._values[request['key']]}"
            case "barrier_in":
                self._barrier.wait()
                return "barrier_out"
            case "finalize":
                self.finalized.add(rank)
                return "finalize_ack rc=0"
            case command:
                return f"{command}_result rc=1"
