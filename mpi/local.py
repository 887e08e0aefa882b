"""`python -m cpuinfer.mpi.local N COMMAND...` runs a command on N ranks of this host.

It opens no port. MPICH's mpirun always listens on every interface, and its mpiexec.gforker refuses
an environment of more than 193 variables.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from cpuinfer.mpi.launcher import LOCAL_VARIABLE
from cpuinfer.mpi.pmi import PmiServer

_AWAITED = {signal.SIGCHLD, signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80  # The code of a terminal's Ctrl-C, which reaches the ranks by itself.


def run_ranks(size: int, command: Sequence[str]) -> int:
    """Run the job, and return its exit status. Rank 0 alone reads the standard input."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit statuses are lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    started = [_start(rank, size, command) for rank in range(size)]
    pmi = PmiServer(size, abort=os._exit)  # The ranks die with this process.
    for rank, (_, link) in enumerate(started):
        threading.Thread(target=pmi.serve, args=(rank, link), daemon=True).start()
    processes = [process for process, _ in started]
    try:
        return _supervise(processes, pmi)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()


def _start(
    rank: int, size: int, command: Sequence[str]
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start one rank, and return it with our end of its PMI link."""
    ours, theirs = socket.socketpair()
    variables = {
        LOCAL_VARIABLE: "1",
        "PMI_FD": str(theirs.fileno()),
        "PMI_RANK": str(rank),
        "PMI_SIZE": str(size),
    }
    with theirs:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL if rank else None,
            env=os.environ | variables,
            pass_fds=[theirs.fileno()],
            preexec_fn=_prepare_rank,  # No thread has started yet.
        )
    return process, ours


def _prepare_rank() -> None:
    """Have the kernel kill this rank when the launcher dies, and let signals through again."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)


def _supervise(processes: Sequence[subprocess.Popen[bytes]], pmi: PmiServer) -> int:
    """Pass signals on, until all ranks have exited or one has left the others waiting."""
    while True:
        received = signal.sigwaitinfo(_AWAITED)
        if received.si_signo != signal.SIGCHLD and received.si_code != _SI_KERNEL:
            for process in processes:
                process.send_signal(received.si_signo)
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status is None:
                continue
            if status < 0:
                cause = signal.strsignal(-status)
                print(f"cpuinfer: error: rank {rank} was ended: {cause}", file=sys.stderr)
                return 128 - status
            if rank not in pmi.finalized and (status or rank in pmi.initialized):
                return status or 1
        if None not in statuses:
            return max(status or 0 for status in statuses)


if __name__ == "__main__":
    sys.exit(run_ranks(int(sys.argv[1]), sys.argv[2:]))
