"""Runs a command on every rank, and turns its faults into terminal text and a status."""

import argparse
import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple, NoReturn

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.launcher import detect, launcher_command
from cpuinfer.mpi.world import World

Command = Callable[[argparse.Namespace, World], int]


class _Usage(NamedTuple):
    """What the parser said instead of returning arguments: help, or an error."""

    status: int
    text: str


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=_rank_count,
        metavar="N",
        help="Run on N ranks of this host. Default: the ranks that mpirun started, or one.",
    )


def run_command(
    parser: argparse.ArgumentParser,
    words: Sequence[str],
    run: Command,
    relaunch: list[str],
    *,
    error_status: int = 1,
) -> int:
    """Parse `words`, join the world and call `run`. Whatever goes wrong is printed once."""
    launcher = detect(os.environ)
    if launcher and launcher.rank:
        # Launchers signal every rank, and rank 0 needs the others while it drains.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)

    parsed = _parse(parser, words)
    ranks = getattr(parsed, "tensor_parallel_size", None)
    try:
        if ranks and ranks > 1 and not launcher:
            # With -P, no file in the working folder can take the place of a module.
            command = [*launcher_command(ranks), sys.executable, "-P", *relaunch, *words]
            os.execv(command[0], command)  # The launcher takes over our signals and our status.
        world = World.join()
    except CpuinferError as error:
        if not launcher or launcher.first_on_host:  # Without MPI, ranks cannot compare errors.
            _report(parser, str(error))
        else:
            time.sleep(1)  # Once a rank exits, the launcher may kill the one that reports.
        return error_status

    message = None
    previous_hook = threading.excepthook
    threading.excepthook = lambda fault: _crash(world, fault.exc_value)
    try:
        status = _run(parsed, ranks, run, world)
    except CpuinferError as error:
        status, message = error_status, str(error)
    except KeyboardInterrupt:
        world.fail(None, 128 + signal.SIGINT)
    except BrokenPipeError:  # The reader of our output has had enough.
        world.fail(None, 128 + signal.SIGPIPE)
    except BaseException as fault:
        _crash(world, fault)
    status, message = world.leave(status, message)
    threading.excepthook = previous_hook
    if message and world.rank == 0:
        _report(parser, message)
    return status


def _run(parsed: argparse.Namespace | _Usage, ranks: int | None, run: Command, world: World) -> int:
    # Ranks may have different command lines, so any of them may be the wrong one.
    usages = [
        usage for usage in world.share(parsed if isinstance(parsed, _Usage) else None) if usage
    ]
    if usages:
        if world.rank == 0:
            print(usages[0].text, end="", file=sys.stderr if usages[0].status else sys.stdout)
        return usages[0].status
    assert not isinstance(parsed, _Usage)
    if ranks not in (None, world.size):
        raise CpuinferError(
            f"--tensor-parallel-size is {ranks}, but the launcher's world has size {world.size}"
        )
    try:
        return run(parsed, world)
    except SystemExit as stop:  # parser.error, called by the command
        if isinstance(stop.code, str):
            raise CpuinferError(stop.code) from None
        return stop.code or 0


def _parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace | _Usage:
    said = io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            return parser.parse_args(words)
    except SystemExit as stop:
        return _Usage(int(stop.code or 0), said.getvalue())


def _rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a number of at least 1, not {text!r}")
    return int(text)


def _report(parser: argparse.ArgumentParser, message: str) -> None:
    print(f"{parser.prog}: error: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)


def _crash(world: World, fault: BaseException | None) -> NoReturn:
    try:
        print("".join(traceback.format_exception(fault)), end="", file=sys.stderr, flush=True)
    finally:
        world.fail(f"rank {world.rank} failed with {type(fault).__name__}: {fault}")
