"""Runs requests to their end on the caller's own thread."""

import signal
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType

from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import Request, Update
from cpuinfer.generation.reader import ChoiceReader, Piece


def drive(
    engine: Engine, readers: Mapping[Request, Sequence[ChoiceReader]]
) -> Generator[tuple[Update, Piece], None, None]:
    """Give each update with its text. However this ends or is closed, the engine is left idle."""
    try:
        for request in readers:
            with _whole():
                engine.add(request)
        while engine.busy:
            with _whole():
                updates = engine.step()
            for update in updates:
                reader = readers[update.request][update.choice]
                if not reader.finished:
                    piece = reader.read(update)
                    if piece.finish_reason and not update.finish_reason:
                        with _whole():
                            engine.cancel(update.request, update.choice)
                    yield update, piece
    finally:
        with _whole():
            for request in readers:
                engine.cancel(request)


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
