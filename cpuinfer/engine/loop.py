"""The loop that runs the engine and the encoders in turns, and takes commands from any thread."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from queue import Empty, SimpleQueue

from cpuinfer.engine.encoding import Encoding, EncodingQueue
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import EngineRequest, Stats, Update
from cpuinfer.engine.sequence import Caller
from cpuinfer.errors import ENGINE_STOPPED, ErrorKind, RequestError
from cpuinfer.mpi.world import World

_IDLE_SECONDS = 0.5
# After a step of the engine, each encoder works for as long again, but for at least this long.
_MIN_ENCODER_SECONDS = 0.005
_ENCODER_SECONDS_ALONE = 0.05  # While the engine has nothing to do.


class EngineLoop:
    """Obeys queued commands and steps the models. A server calls `run`; others call `turn`.

    `on_step` is called on the engine's thread after every step and every change of state.
    `alive` holds from construction until `run` ends. However it ends, each sequence left gets
    a last update with an error, so that nobody waits for ever.
    """

    def __init__(
        self,
        engine: Engine | None,
        on_step: Callable[[list[Update], Stats], None],
        queues: Sequence[EncodingQueue] = (),
    ) -> None:
        self.alive = True
        self._engine = engine
        self._queues = queues
        self._on_step = on_step
        self._stopping = False
        # Unlike a lock or an Event, a SimpleQueue may be used from a signal handler.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def submit(self, requests: Iterable[EngineRequest], caller: Caller | None = None) -> None:
        """Add requests as those of one caller. Raises CpuinferError once the loop has ended."""
        assert self._engine
        self._submit(partial(self._engine.add, *requests, caller=caller))

    def encode(self, queue: EncodingQueue, encoding: Encoding) -> None:
        """Add a request to one of the loop's `queues`. Raises as `submit` does."""
        self._submit(partial(queue.add, encoding))

    def cancel(self, request: EngineRequest, choice: int | None = None) -> None:
        assert self._engine
        self._commands.put(partial(self._engine.cancel, request, choice))

    def stop(self) -> None:
        """End `run` after the current step."""
        self._stopping = True
        self._commands.put(lambda: None)

    def stats(self) -> Stats:
        return self._engine.stats() if self._engine else Stats(pages_total=1)

    def run(self, world: World) -> None:
        """Take turns until `stop`, and sleep while there is no work."""
        world.watch_engine()
        try:
            while not self._stopping:
                if not self._busy():
                    self._wait()
                self.turn()
        finally:
            self.alive = False
            self.process_commands()
            for queue in self._queues:
                queue.abort(RequestError(ENGINE_STOPPED, kind=ErrorKind.UNAVAILABLE))
            self._on_step(self._engine.abort(ENGINE_STOPPED) if self._engine else [], self.stats())

    def turn(self) -> None:
        """Obey the queued commands, then step the engine and each encoder that has work."""
        self.process_commands()
        seconds = _ENCODER_SECONDS_ALONE
        if self._engine and self._engine.busy:
            started = time.perf_counter()
            updates = self._engine.step()
            self._on_step(updates, self.stats())
            seconds = max(time.perf_counter() - started, _MIN_ENCODER_SECONDS)
        for queue in self._queues:
            if queue.busy:
                queue.step(seconds)

    def process_commands(self) -> None:
        """Obey only the commands that are queued now, so that a flood cannot hold up a step."""
        pending = self._commands.qsize()
        for _ in range(pending):
            self._commands.get()()
        if pending:  # The next step may be long, and the counts would be stale until then.
            self._on_step([], self.stats())

    def _busy(self) -> bool:
        return any(model.busy for model in (self._engine, *self._queues) if model)

    def _submit(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        if not self.alive:  # Read after the put: `run` clears it before its last look at the queue.
            raise RequestError(ENGINE_STOPPED, kind=ErrorKind.UNAVAILABLE)

    def _wait(self) -> None:
        """Sleep until a command comes, and run it. The watchdog must see this thread wake."""
        try:
            command = self._commands.get(timeout=_IDLE_SECONDS)
        except Empty:
            return
        command()
        self._on_step([], self.stats())
