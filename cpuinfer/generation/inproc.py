"""The client for programs without a server: the engine runs on its callers' own threads."""

import asyncio
import signal
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

import numpy as np

from cpuinfer.generation.client import EngineClient, Stream
from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation
from cpuinfer.loading.registry import ModelRegistry
from cpuinfer.model.encoder import EncoderInput
from cpuinfer.retrieval.encoder import Encoder


class InprocClient(EngineClient):
    """A client whose waiting callers step the engine, so calls that overlap share batches.

    Any thread may call the methods that this class adds.
    """

    def __init__(self, models: ModelRegistry) -> None:
        super().__init__(models)
        self._lock = threading.Lock()
        self._next_in_line = threading.Lock()
        self._abandoned: deque[Stream] = deque()
        self._stepper = ThreadPoolExecutor(1, "engine")  # For callers on an event loop.

    def close(self) -> None:
        """Wait for the current step, and fail what is still running."""
        with self._locked():
            self.end_all("This LLM is closed")
        self._stepper.shutdown(wait=False)

    def turn(self) -> None:
        """Run one step of every model that has work."""
        with self._locked():
            self.check_health()
            self._end_abandoned()
            self.loop.turn()

    def between_steps(self, action: Callable[[], None]) -> None:
        with self._locked():
            action()

    def deltas(self, generation: Generation) -> Generator[list[Delta], None, None]:
        """Run a generation, and yield after every step. Closing the iterator cancels it."""
        stream = None
        try:
            with self._locked():
                stream = self.submit(generation)
            while not stream.exhausted:
                if not stream.unread:
                    self.turn()
                yield stream.read()
            if stream.error:
                raise stream.error
        finally:
            if stream:
                self._abandon(stream)

    async def deltas_async(self, generation: Generation) -> AsyncGenerator[list[Delta], None]:
        """Run `deltas` on another thread, so that the event loop is not blocked."""
        steps = self.deltas(generation)
        events = asyncio.get_running_loop()
        try:
            while True:
                self.check_health()
                deltas = await events.run_in_executor(self._stepper, next, steps, None)
                if deltas is None:
                    return
                yield deltas
        finally:
            with suppress(RuntimeError):  # The client is closed, so nothing is left to cancel.
                self._stepper.submit(steps.close)

    def encode(
        self, encoder: Encoder, inputs: Sequence[EncoderInput], advance: Callable[[int], object]
    ) -> np.ndarray:
        """Return an encoder's row for each input. `advance` is told of rows as they come."""
        with self._locked():
            encoding = self.submit_encoding(encoder, inputs)
        reported = 0
        try:
            while not encoding.done.done():
                self.turn()
                finished = len(encoding.rows)
                advance(finished - reported)
                reported = finished
        finally:
            encoding.done.cancel()
        return encoding.done.result()

    def _abandon(self, stream: Stream) -> None:
        """End a stream without waiting: the garbage collector may call this during a step."""
        self._abandoned.append(stream)
        with _deferred_interrupts():
            if self._lock.acquire(blocking=False):
                try:
                    self._end_abandoned()
                    if not self._closed_because:
                        self.loop.process_commands()
                finally:
                    self._lock.release()

    def _end_abandoned(self) -> None:
        while self._abandoned:
            self.end(self._abandoned.popleft())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock, after any thread that waits for it. A plain lock lets a loop keep it."""
        with _deferred_interrupts(), ExitStack() as stack:
            with self._next_in_line:
                stack.enter_context(self._lock)
            yield


@contextmanager
def _deferred_interrupts() -> Iterator[None]:
    """Put off Ctrl-C until the block ends: half a step would leave the other ranks waiting."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
