"""The engine's client, which submits requests, and delivers, stops and cancels them.

Its two subclasses differ only in who runs the engine's loop: `AsyncClient` for the server, and
`InprocClient` for `LLM`, `cpuinfer chat` and `cpuinfer run-batch`.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence

from cpuinfer.engine.encoding import Encoding
from cpuinfer.engine.loop import EngineLoop
from cpuinfer.engine.request import EngineRequest, Stats, Update
from cpuinfer.engine.sequence import Caller
from cpuinfer.errors import ENGINE_STOPPED, ErrorKind, RequestError
from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation
from cpuinfer.loading.registry import ModelRegistry
from cpuinfer.model.encoder import EncoderInput
from cpuinfer.retrieval.encoder import Encoder

_DELTAS_PER_READ = 256

# Sees each delta as it is made, with its update and the time of its step.
Observer = Callable[[Delta, Update, float], None]


class Stream:
    """A submitted generation, with the deltas that its caller has not read yet."""

    def __init__(self, generation: Generation, observer: Observer | None) -> None:
        self.generation = generation
        self.observer = observer
        self.unread: deque[Delta] = deque()
        self.ended = not generation.unfinished  # No more deltas will come.
        self.error: RequestError | None = None
        self.changed = asyncio.Event()

    @property
    def exhausted(self) -> bool:
        return self.ended and not self.unread

    def read(self) -> list[Delta]:
        """Take the next deltas, if there are any."""
        count = min(len(self.unread), _DELTAS_PER_READ)
        return [self.unread.popleft() for _ in range(count)]

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Wait for an `AsyncClient`'s deltas, and then raise the stream's error, if it has one."""
        while not self.exhausted:
            if self.unread:
                yield self.read()
            else:
                self.changed.clear()
                await self.changed.wait()
        if self.error:
            raise self.error


class EngineClient:
    """Turns the engine's updates into the deltas of streams. One thread at a time may use it.

    Updates are read as they come, not as the caller reads, so a stop string always stops.
    """

    max_unread_tokens = math.inf  # A stream whose reader falls further behind is ended.

    def __init__(self, models: ModelRegistry, capacity: float = math.inf) -> None:
        engine = models.generator.engine if models.generator else None
        self.loop = EngineLoop(engine, self.on_step, [each.queue for each in models.encoders])
        self._capacity = capacity
        self._streams: dict[EngineRequest, Stream] = {}
        self._encodings: set[Encoding] = set()
        self._open_choices = 0
        self._closed_because: str | None = None

    def check_health(self) -> None:
        if self._closed_because or not self.loop.alive:
            why = self._closed_because or ENGINE_STOPPED
            raise RequestError(why, kind=ErrorKind.UNAVAILABLE)

    def check_room(self) -> None:
        self.check_health()
        if self._open_choices + len(self._encodings) >= self._capacity:
            message = "The queue is full (--max-queued-seqs); try again later."
            raise RequestError(message, kind=ErrorKind.OVERLOADED)

    def submit(
        self, generation: Generation, observer: Observer | None = None, caller: Caller | None = None
    ) -> Stream:
        """Start a generation. The caller must `end` the stream, however it stops reading."""
        self.check_room()
        stream = Stream(generation, observer)
        if not stream.ended:
            self.loop.submit(generation.requests, caller)
            self._streams.update(dict.fromkeys(generation.requests, stream))
            self._open_choices += len(generation.unfinished)
        return stream

    def submit_encoding(self, encoder: Encoder, inputs: Sequence[EncoderInput]) -> Encoding:
        """Start an encoder's request. Cancelling its future stops the work."""
        self.check_room()
        encoding = Encoding(inputs)
        self.loop.encode(encoder.queue, encoding)
        self._encodings.add(encoding)
        encoding.done.add_done_callback(lambda _: self._encodings.discard(encoding))
        return encoding

    def end(self, stream: Stream, error: RequestError | None = None) -> None:
        """Cancel what is left of a stream, if anything is."""
        if stream.ended:
            return
        generation = stream.generation
        for prompt in generation.prompts:
            del self._streams[prompt.request]
            if not generation.unfinished.isdisjoint(prompt.choices):
                self.loop.cancel(prompt.request)
        self._open_choices -= len(generation.unfinished)
        stream.error = error
        stream.ended = True
        stream.changed.set()

    def refuse_new(self, why: str) -> None:
        self._closed_because = why

    def end_all(self, why: str) -> None:
        self.refuse_new(why)
        for stream in set(self._streams.values()):
            self.end(stream, RequestError(why, kind=ErrorKind.UNAVAILABLE))
        for encoding in self._encodings.copy():
            encoding.fail(RequestError(why, kind=ErrorKind.UNAVAILABLE))

    def on_step(self, updates: list[Update], stats: Stats) -> None:
        """Receive a step's updates, on the thread that runs the loop."""
        self.deliver(updates, time.monotonic())

    def deliver(self, updates: Sequence[Update], now: float) -> None:
        """Give the streams what a step made at the time `now`."""
        for update in updates:
            # Updates keep coming until the engine has seen a cancellation.
            if stream := self._streams.get(update.request):
                try:
                    self._deliver_to(stream, update, now)
                except RequestError as error:
                    self.end(stream, error)

    def _deliver_to(self, stream: Stream, update: Update, now: float) -> None:
        delta = stream.generation.read(update)
        if delta is None:
            return
        if stream.observer:
            stream.observer(delta, update, now)
        stream.unread.append(delta)
        stream.changed.set()
        if delta.finish:
            self._open_choices -= 1
            if not update.finish_reason:  # A stop string matched, which the engine cannot know.
                self.loop.cancel(update.request, update.choice)
        if delta.last:
            self.end(stream)
        elif len(stream.unread) > self.max_unread_tokens:
            stream.unread.clear()
            raise RequestError(f"The stream's reader fell {self.max_unread_tokens} tokens behind.")


class AsyncClient(EngineClient):
    """The client for callers on an event loop, while another thread runs the engine's loop.

    `on_stats` and `on_crash` are called on the event loop.
    """

    max_unread_tokens = 65536

    def __init__(
        self,
        models: ModelRegistry,
        capacity: int,
        events: asyncio.AbstractEventLoop,
        on_stats: Callable[[Stats], None],
        on_crash: Callable[[Exception], None],
    ) -> None:
        super().__init__(models, capacity)
        self._events = events
        self._on_stats = on_stats
        self._on_crash = on_crash

    def on_step(self, updates: list[Update], stats: Stats) -> None:
        self._events.call_soon_threadsafe(self._receive, updates, stats, time.monotonic())

    def _receive(self, updates: list[Update], stats: Stats, now: float) -> None:
        try:
            self._on_stats(stats)
            self.deliver(updates, now)
        except Exception as error:  # Updates were lost, so their clients would wait for ever.
            self._on_crash(error)
