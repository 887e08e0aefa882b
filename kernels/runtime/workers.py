"""Compiles many kernels at once, in several processes, since Numba holds the GIL.

Every process goes down the same list, and passes over what another has locked in the cache. Ranks
that start together share the work in that way too.
"""

import gc
import inspect
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from cpuinfer.kernels.runtime import cache
from cpuinfer.kernels.runtime.compiler import Kernel, KernelSource, compiled, observer

_KERNELS_PER_WORKER = 6  # Fewer would not repay its imports.
_workers: set[subprocess.Popen[bytes]] = set()


def compiled_together(sources: Sequence[KernelSource]) -> list[Kernel]:
    with compiling_aside(sources, observer().processes) as missing:
        _build_unclaimed(missing)
        return [compiled(*source) for source in sources]


@contextmanager
def compiling_aside(
    sources: Sequence[KernelSource], processes: int
) -> Iterator[list[KernelSource]]:
    """Start workers on the kernels that the cache lacks, and yield those.

    This process counts as one of the `processes`.
    """
    missing = [source for source in sources if cache.read(source.file) is None]
    if missing and not cache.is_writable():
        missing = []
    # The longest first, as far as the size of its file tells.
    missing.sort(key=lambda source: -os.path.getsize(inspect.getfile(source.function)))
    idle = processes - 1 - sum(worker.poll() is None for worker in _workers)
    with ExitStack() as stack:
        for _ in range(min(idle, len(missing) // _KERNELS_PER_WORKER)):
            with suppress(OSError):  # Whatever a worker leaves undone is done here.
                _start_worker(missing, stack)
        yield missing


def python_environment() -> dict[str, str]:
    """Return an environment in which `python -P -m` finds the modules that this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _start_worker(sources: list[KernelSource], stack: ExitStack) -> None:
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        bufsize=0,
        env=python_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    stack.enter_context(worker)
    stack.callback(worker.kill)
    _workers.add(worker)
    stack.callback(_workers.remove, worker)
    assert worker.stdin
    with worker.stdin:
        pickle.dump(sources, worker.stdin)


def _build_unclaimed(sources: list[KernelSource]) -> None:
    for source in sources:
        with cache.locked(source.file, wait=False) as acquired:
            if acquired and cache.read(source.file) is None:
                source.build()


if __name__ == "__main__":
    gc.disable()
    _build_unclaimed(pickle.load(sys.stdin.buffer))
