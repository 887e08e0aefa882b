"""Runs generations on their callers' own threads."""

import asyncio
import signal
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType

import numpy as np

from cpuinfer.engine.encoding import Encoding, EncodingQueue
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import Request, Update
from cpuinfer.engine.sequence import Party
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation
from cpuinfer.model.encoder import Passage

_TURN_SECONDS = 0.05

Outcome = tuple[Generation, Delta | RequestError]


@dataclass
class _Run:
    party: Party = field(default_factory=Party)
    running: set[Generation] = field(default_factory=set)
    inbox: list[Outcome] = field(default_factory=list)


class Driver:
    """Whoever wants a delta steps the engine for all, so runs may overlap, and share batches."""

    def __init__(self, engine: Engine | None) -> None:
        self._engine, self._closed = engine, False
        self._lock = threading.Lock()
        self._next_in_line = threading.Lock()
        self._inboxes: dict[Request, tuple[Generation, list[Outcome]]] = {}
        # The garbage collector may close a run in the middle of a step, so it only leaves word.
        self._abandoned: deque[Generation] = deque()
        self._stepper = ThreadPoolExecutor(1, "engine")  # For callers on an event loop.

    def close(self) -> None:
        """Wait for the current step; no other follows."""
        with self._turn():
            self._engine, self._closed = None, True
        self._stepper.shutdown(wait=False)

    def deltas(self, generation: Generation) -> Generator[list[Delta], None, None]:
        """Run one generation, a step at a time. Its failure is raised."""
        with closing(self.run([generation], 1)) as steps:
            for outcomes in steps:
                yield [outcome for _, outcome in outcomes if isinstance(outcome, Delta)]
                if outcomes and isinstance(failure := outcomes[-1][1], RequestError):
                    raise failure

    async def deltas_async(self, generation: Generation) -> AsyncGenerator[list[Delta], None]:
        steps, loop = self.deltas(generation), asyncio.get_running_loop()
        try:
            while True:
                self._open()
                deltas = await loop.run_in_executor(self._stepper, next, steps, None)
                if deltas is None:
                    return
                yield deltas
        finally:
            with suppress(RuntimeError):  # Closed, so nothing is left to cancel.
                self._stepper.submit(steps.close)

    def run(
        self, generations: Iterable[Generation], width: int
    ) -> Generator[list[Outcome], None, None]:
        """Run `width` at a time; each fails alone. Closing this cancels what is left."""
        waiting = (generation for generation in generations if generation.unfinished)
        run = _Run()
        try:
            while True:
                arrivals = list(islice(waiting, width - len(run.running)))
                run.running.update(arrivals)
                if not run.running:
                    return
                yield self._step(run, arrivals)
        finally:
            self.cancel(*run.running)

    def begin(self, queue: EncodingQueue, passages: Sequence[Passage]) -> Encoding:
        with self._turn():
            queue.add(encoding := Encoding(passages))
        return encoding

    def finish(
        self,
        queue: EncodingQueue,
        encoding: Encoding,
        advance: Callable[[int], object] = lambda passages: None,
    ) -> np.ndarray:
        """Step an encoder until what was begun has its rows. Any interruption cancels it."""
        reported = 0
        try:
            while not encoding.done.done():
                with self._turn():
                    if self._closed:
                        raise CpuinferError("This LLM is closed")
                    queue.step(_TURN_SECONDS)
                advance((done := len(encoding.rows)) - reported)
                reported = done
        finally:
            encoding.done.cancel()
        return encoding.done.result()

    def cancel(self, *generations: Generation) -> None:
        self._abandoned.extend(generations)
        if self._lock.acquire(blocking=False):
            try:
                with _whole():
                    self._sweep()
            finally:
                self._lock.release()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold the lock, after any thread that waits for it. A plain lock lets a loop keep it."""
        with _whole(), ExitStack() as stack:
            with self._next_in_line:
                stack.enter_context(self._lock)
            yield

    def _open(self) -> Engine:
        if self._engine is None:
            raise CpuinferError("This LLM is closed")
        return self._engine

    def _step(self, run: _Run, arrivals: list[Generation]) -> list[Outcome]:
        """Empty the run's inbox, after a step unless another run has filled it."""
        with self._turn():
            engine = self._open()
            self._sweep()
            for generation in arrivals:
                self._inboxes.update(dict.fromkeys(generation.requests, (generation, run.inbox)))
                engine.add(*generation.requests, party=run.party)
            for update in () if run.inbox else engine.step():
                self._deliver(update, engine)
            run.running = {each for each in run.running if each.prompts[0].request in self._inboxes}
            outcomes = run.inbox.copy()
            run.inbox.clear()
        return outcomes

    def _deliver(self, update: Update, engine: Engine) -> None:
        if update.request not in self._inboxes:
            return
        generation, inbox = self._inboxes[update.request]
        try:
            delta = generation.read(update)
        except RequestError as error:
            inbox.append((generation, error))
            self._drop(generation)
            return
        if delta is not None:
            inbox.append((generation, delta))
            if delta.last:
                self._drop(generation)
            elif delta.finish and not update.finish_reason:
                engine.cancel(update.request, update.choice)

    def _sweep(self) -> None:
        while self._abandoned:
            self._drop(self._abandoned.popleft())

    def _drop(self, generation: Generation) -> None:
        for request in generation.requests:
            if self._inboxes.pop(request, None) and self._engine:
                self._engine.cancel(request)


@contextmanager
def _whole() -> Iterator[None]:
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
