"""Runs an engine and encoders in turns on one thread, for callers on others."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from cpuinfer.engine.encoding import Encoding, EncodingQueue
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import Request, Stats, Update
from cpuinfer.errors import Kind, RequestError

if TYPE_CHECKING:
    from cpuinfer.mpi.world import World

_IDLE_SECONDS = 0.5
# After a step of the engine, each encoder works for as long again. Seconds: at least, and alone.
_SHORTEST_TURN, _LONGEST_TURN = 0.005, 0.05
_STOPPED = "The engine has stopped."


class EngineLoop:
    """`on_step` is called on the engine's thread after every step and every change of state.

    `alive` holds from construction until `run` ends. However it ends, each choice that is left gets
    a last update with an error, so that nobody waits for ever.
    """

    def __init__(
        self,
        engine: Engine | None,
        world: "World",
        on_step: Callable[[list[Update], Stats], None],
        queues: Sequence[EncodingQueue] = (),
    ) -> None:
        self.alive = True
        self._engine = engine
        self._queues = queues
        self._world = world
        self._on_step = on_step
        self._stopping = False
        # Unlike a lock or an Event, a SimpleQueue may be used from a signal handler.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def submit(self, requests: Iterable[Request]) -> None:
        """Add requests as one party. Raises CpuinferError once the loop has ended."""
        assert self._engine
        self._submit(partial(self._engine.add, *requests))

    def encode(self, queue: EncodingQueue, encoding: Encoding) -> None:
        """Likewise for one of the loop's `queues`."""
        self._submit(partial(queue.add, encoding))

    def cancel(self, request: Request, choice: int | None = None) -> None:
        assert self._engine
        self._commands.put(partial(self._engine.cancel, request, choice))

    def stop(self) -> None:
        """End `run` after the current step."""
        self._stopping = True
        self._commands.put(lambda: None)

    def stats(self) -> Stats:
        return self._engine.stats() if self._engine else Stats(pages_total=1)

    def run(self) -> None:
        engine = self._engine
        try:
            while not self._stopping:
                working = any(each.busy for each in (engine, *self._queues) if each)
                woken = not working and self._wait()
                if self._obey() or woken:
                    # A step can be long; do not leave the counts stale meanwhile.
                    self._on_step([], self.stats())
                turn = self._step(engine) if engine and engine.busy else _LONGEST_TURN
                for queue in self._queues:
                    if queue.busy:
                        queue.step(max(turn, _SHORTEST_TURN))
        finally:
            self.alive = False
            self._obey()
            for queue in self._queues:
                queue.abort(RequestError(_STOPPED, kind=Kind.UNAVAILABLE))
            self._on_step(engine.abort(_STOPPED) if engine else [], self.stats())

    def _step(self, engine: Engine) -> float:
        """Returns its seconds."""
        steps, started = engine.steps, time.perf_counter()
        updates, stats = engine.step(), engine.stats()
        if stats.steps == steps:  # Every choice is waiting for a mask.
            self._world.idle()
        self._on_step(updates, stats)
        return time.perf_counter() - started

    def _submit(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        if not self.alive:  # Read after the put: `run` clears it before its last look at the queue.
            raise RequestError(_STOPPED, kind=Kind.UNAVAILABLE)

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
