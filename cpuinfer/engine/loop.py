"""Runs an engine on one thread for callers on others."""

from collections.abc import Callable, Iterable
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import Request, Stats, Update
from cpuinfer.errors import CpuinferError

if TYPE_CHECKING:
    from cpuinfer.mpi.world import World

_IDLE_SECONDS = 0.5
_STOPPED = "The engine has stopped."


class EngineLoop:
    """`on_step` is called on the engine's thread after every step and every change of state.

    `alive` holds from construction until `run` ends. However it ends, each choice that is left gets
    a last update with an error, so that nobody waits for ever.
    """

    def __init__(
        self, engine: Engine, world: "World", on_step: Callable[[list[Update], Stats], None]
    ) -> None:
        self.alive = True
        self._engine = engine
        self._world = world
        self._on_step = on_step
        self._stopping = False
        # Unlike a lock or an Event, a SimpleQueue may be used from a signal handler.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def submit(self, requests: Iterable[Request]) -> None:
        """Add requests as one party. Raises CpuinferError once the loop has ended."""
        self._commands.put(partial(self._engine.add, *requests))
        if not self.alive:  # Read after the put: `run` clears it before its last look at the queue.
            raise CpuinferError(_STOPPED)

    def cancel(self, request: Request, choice: int | None = None) -> None:
        self._commands.put(partial(self._engine.cancel, request, choice))

    def stop(self) -> None:
        """End `run` after the current step."""
        self._stopping = True
        self._commands.put(lambda: None)

    def run(self) -> None:
        engine = self._engine
        steps = engine.stats().steps
        try:
            while not self._stopping:
                woken = not engine.busy and self._wait()
                if self._obey() or woken:
                    # A step can be long; do not leave the counts stale meanwhile.
                    self._on_step([], engine.stats())
                if not engine.busy:
                    continue
                updates, stats = engine.step(), engine.stats()
                if stats.steps == steps:  # Every choice is waiting for a mask.
                    self._world.idle()
                steps = stats.steps
                self._on_step(updates, stats)
        finally:
            self.alive = False
            self._obey()
            self._on_step(engine.abort(_STOPPED), engine.stats())

    def _wait(self) -> bool:
        """Sleep until a command comes and obey it, or return False after a while."""
        try:
            command = self._commands.get(timeout=_IDLE_SECONDS)
        except Empty:
            self._world.idle()
            return False
        command()
        return True

    def _obey(self) -> bool:
        """Obey the commands that are there now, so that a flood cannot hold up the next step."""
        pending = self._commands.qsize()
        for _ in range(pending):
            self._commands.get()()
        return pending > 0
