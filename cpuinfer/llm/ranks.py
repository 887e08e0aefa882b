"""The world of a program that makes an `LLM`, alone or under mpirun."""

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.launcher import detect
from cpuinfer.mpi.world import World

_mpi_started = False  # MPI starts once in a process's life.


@contextmanager
def program_world() -> Iterator[World]:
    global _mpi_started
    launcher = detect(os.environ)
    if not launcher or launcher.size == 1:
        yield World.solo()
        return
    if _mpi_started:
        raise CpuinferError("On several ranks, a program can make only one LLM")
    _mpi_started = True
    if launcher.rank and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Rank 0's program decides what it means.
    world = World.join()
    fault = None
    try:
        yield world
    except CpuinferError as error:
        fault = str(error)
    except BaseException as error:  # The other ranks cannot know, and would wait.
        traceback.print_exc()
        world.fail(f"rank {world.rank} failed with {type(error).__name__}: {error}")
    _, fault = world.leave(0, fault)
    if fault:
        raise SystemExit(0) if world.rank else CpuinferError(fault)
