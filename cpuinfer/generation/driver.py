"""Runs generations on their callers' own threads."""

import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from types import FrameType

from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import Request
from cpuinfer.engine.sequence import Party
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.generation.events import Delta
from cpuinfer.generation.generation import Generation

Outcome = tuple[Generation, Delta | RequestError]


class Driver:
    """Whoever wants a delta steps the engine for all, so runs may overlap, and share batches."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._lock = threading.Lock()
        self._inboxes: dict[Request, tuple[Generation, deque[Outcome]]] = {}
        # The garbage collector may close a run in the middle of a step, so it only leaves word.
        self._abandoned: deque[Generation] = deque()

    def close(self) -> None:
        """Wait for the current step; no other follows."""
        with self._lock:
            self._engine = None

    def deltas(self, generation: Generation) -> Generator[Delta, None, None]:
        """Run one generation. Its failure is raised."""
        with closing(self.run([generation], 1)) as outcomes:
            for _, outcome in outcomes:
                if isinstance(outcome, RequestError):
                    raise outcome
                yield outcome

    def run(self, generations: Iterable[Generation], width: int) -> Generator[Outcome, None, None]:
        """Run `width` at a time; each fails alone. Closing this cancels what is left."""
        waiting = (generation for generation in generations if generation.unfinished)
        running: set[Generation] = set()
        inbox: deque[Outcome] = deque()
        party = Party()
        try:
            while True:
                arrivals = list(islice(waiting, width - len(running)))
                running.update(arrivals)
                if not running:
                    return
                self._step(arrivals, party, inbox)
                while inbox:
                    generation, outcome = inbox.popleft()
                    if isinstance(outcome, RequestError) or outcome.last:
                        running.remove(generation)
                    yield generation, outcome
        finally:
            self._abandoned.extend(running)
            if self._lock.acquire(blocking=False):
                try:
                    with _whole():
                        self._sweep()
                finally:
                    self._lock.release()

    def _step(self, arrivals: list[Generation], party: Party, inbox: deque[Outcome]) -> None:
        with self._lock, _whole():
            if (engine := self._engine) is None:
                raise CpuinferError("This LLM is closed")
            self._sweep()
            for generation in arrivals:
                self._inboxes.update(dict.fromkeys(generation.requests, (generation, inbox)))
                engine.add(*generation.requests, party=party)
            for update in () if inbox else engine.step():
                if update.request not in self._inboxes:
                    continue
                generation, owner = self._inboxes[update.request]
                try:
                    delta = generation.read(update)
                except RequestError as error:
                    owner.append((generation, error))
                    self._drop(generation)
                    continue
                if delta is not None:
                    owner.append((generation, delta))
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
