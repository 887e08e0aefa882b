"""Runs generations on an engine that has a thread of its own, for callers on an event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence

import numpy as np

from cpuinfer.engine.encoding import Encoding, EncodingQueue
from cpuinfer.engine.loop import EngineLoop
from cpuinfer.engine.request import Request, Update
from cpuinfer.errors import Kind, RequestError
from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation
from cpuinfer.model.encoder import Passage

UNREAD_TOKENS = 65536  # How far a reader may fall behind before its stream is ended.
_BATCH = 256  # The most deltas that a reader gets at once.

# Sees each delta as it is made, with its update and the time of its step.
Observer = Callable[[Delta, Update, float], None]


class Stream:
    """Iterating gives a generation's deltas, several at a time, and then raises its failure."""

    def __init__(self, generation: Generation, observer: Observer | None) -> None:
        self.generation = generation
        self.observer = observer
        self.unread: deque[Delta] = deque()
        self.ended = False
        self.error: RequestError | None = None
        self.changed = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while not self.ended or self.unread:
            if self.unread:
                yield [self.unread.popleft() for _ in range(min(_BATCH, len(self.unread)))]
            else:
                self.changed.clear()
                await self.changed.wait()
        if self.error:
            raise self.error


class Client:
    """It belongs to the event loop's thread, to which its owner brings the engine's updates.

    They are read as they come, not as the caller reads, so a stop string always stops.
    """

    def __init__(self, engine_loop: EngineLoop, capacity: float) -> None:
        self._loop = engine_loop
        self._capacity = capacity
        self._streams: dict[Request, Stream] = {}
        self._encodings: set[Encoding] = set()
        self._open_choices = 0
        self._closed_because: str | None = None

    def check_health(self) -> None:
        if self._closed_because or not self._loop.alive:
            why = self._closed_because or "The engine has stopped."
            raise RequestError(why, kind=Kind.UNAVAILABLE)

    def check_room(self) -> None:
        self.check_health()
        if self._open_choices + len(self._encodings) >= self._capacity:
            message = "The queue is full (--max-queued-seqs); try again later."
            raise RequestError(message, kind=Kind.OVERLOADED)

    def submit(self, generation: Generation, observer: Observer | None = None) -> Stream:
        """The caller must `end` the stream, however it stops reading."""
        self.check_room()
        self._loop.submit(generation.requests)
        stream = Stream(generation, observer)
        stream.ended = not generation.unfinished
        self._streams.update(dict.fromkeys(generation.requests, stream))
        self._open_choices += len(generation.unfinished)
        return stream

    def end(self, stream: Stream, error: RequestError | None = None) -> None:
        """Stop what is left of a stream, if anything is."""
        if stream.ended:
            return
        generation = stream.generation
        for prompt in generation.prompts:
            del self._streams[prompt.request]
            if not generation.unfinished.isdisjoint(prompt.choices):
                self._loop.cancel(prompt.request)
        self._open_choices -= len(generation.unfinished)
        stream.ended, stream.error = True, error
        stream.changed.set()

    async def encode(self, queue: EncodingQueue, passages: Sequence[Passage]) -> np.ndarray:
        """An encoder's row for each passage. Cancelling the task stops the work."""
        self.check_room()
        self._encodings.add(encoding := Encoding(passages))
        try:
            self._loop.encode(queue, encoding)
            return await asyncio.wrap_future(encoding.done)
        finally:
            self._encodings.remove(encoding)

    def refuse_new(self, why: str) -> None:
        self._closed_because = why

    def end_all(self, why: str) -> None:
        self.refuse_new(why)
        for stream in set(self._streams.values()):
            self.end(stream, RequestError(why, kind=Kind.UNAVAILABLE))
        for encoding in self._encodings:
            encoding.fail(RequestError(why, kind=Kind.UNAVAILABLE))

    def deliver(self, updates: Sequence[Update], now: float) -> None:
        """Take what a step made at the time `now`."""
        for update in updates:
            # Updates keep coming until the engine has seen a cancellation.
            if stream := self._streams.get(update.request):
                try:
                    self._read(stream, update, now)
                except RequestError as error:
                    self.end(stream, error)

    def _read(self, stream: Stream, update: Update, now: float) -> None:
        if (delta := stream.generation.read(update)) is None:
            return
        if stream.observer:
            stream.observer(delta, update, now)
        stream.unread.append(delta)
        stream.changed.set()
        if delta.finish:
            self._open_choices -= 1
            if not update.finish_reason:
                self._loop.cancel(update.request, update.choice)
        if delta.last:
            self.end(stream)
        elif len(stream.unread) > UNREAD_TOKENS:
            stream.unread.clear()
            raise RequestError(f"The stream's reader fell {UNREAD_TOKENS} tokens behind.")
