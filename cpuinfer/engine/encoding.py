"""Runs an encoder's requests in packed batches, a short stretch of time at a go."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cpuinfer.engine.timed_lane import TimedLane
from cpuinfer.model.encoder import BATCH_INPUTS, BATCH_TOKENS, EncoderInput, spans_of
from cpuinfer.model.run.runner import Runner

_QUERY_TOKENS = BATCH_TOKENS // 4  # A request with no more in all its texts is a query.


class Encoding:
    """An encoder's request. `done` gets a row for each input; cancel it to drop the rest."""

    def __init__(self, inputs: Sequence[EncoderInput]) -> None:
        self.inputs = inputs
        self.done: Future[np.ndarray] = Future()
        self.rows: dict[int, np.ndarray] = {}  # By the input's index.

    def deliver(self, index: int, row: np.ndarray) -> None:
        self.rows[index] = row
        if len(self.rows) == len(self.inputs):
            with suppress(InvalidStateError):  # It has ended meanwhile.
                self.done.set_result(np.stack([self.rows[i] for i in range(len(self.rows))]))

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # It has ended meanwhile.
            self.done.set_exception(error)


class EncodingQueue:
    """Sorts inputs into the runner's lanes by length, and gives each busy lane a share of a turn.

    Queries have the last lane to themselves, so they wait neither for a long text nor for an index.
    """

    def __init__(self, runner: Runner) -> None:
        self._lanes = [_LaneQueue(runner, lane) for lane in range(len(runner.lanes))]

    @property
    def busy(self) -> bool:
        return any(lane.busy for lane in self._lanes)

    def add(self, encoding: Encoding) -> None:
        lengths = [len(encoder_input.tokens) for encoder_input in encoding.inputs]
        shortest_first = self._lanes[::-1] if sum(lengths) <= _QUERY_TOKENS else self._lanes[-2::-1]
        indices: dict[_LaneQueue, deque[int]] = {}
        for index, length in enumerate(lengths):
            lane = next(lane for lane in shortest_first if length <= lane.max_rows)
            indices.setdefault(lane, deque()).append(index)
        for lane, waiting in indices.items():
            lane.waiting.append((encoding, waiting))

    def abort(self, error: BaseException) -> None:
        for lane in self._lanes:
            lane.abort(error)

    def step(self, seconds: float) -> int:
        """Work for about this long, and for one operation or slice of each busy lane at least.

        Returns the most inputs that were in one batch.
        """
        busy = [lane for lane in reversed(self._lanes) if lane.busy]
        return max([lane.step(seconds / len(busy)) for lane in busy], default=0)


class _Entry(NamedTuple):
    """An input of a batch."""

    encoding: Encoding
    number: int  # Its index in the request.


class _LaneQueue:
    """One lane's batches, to which requests give their inputs in rotation."""

    def __init__(self, runner: Runner, number: int) -> None:
        self._timed = TimedLane(runner, number)
        self.max_rows = self._timed.lane.max_rows
        self.waiting: deque[tuple[Encoding, deque[int]]] = deque()
        self._batch: list[_Entry] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._batch)

    def abort(self, error: BaseException) -> None:
        for encoding, _ in (*self.waiting, *self._batch):
            encoding.fail(error)
        self.waiting.clear()
        self._batch = []

    def step(self, seconds: float) -> int:
        """Run a batch for about this long, and return its size."""
        abandoned = all(entry.encoding.done.done() for entry in self._batch)
        if abandoned and self._timed.may_begin:
            if not (inputs := self._start_batch()):
                return 0
            self._timed.begin(spans_of(inputs))
            abandoned = False
        batch = self._batch
        if self._timed.run(seconds, abandoned):
            self._batch = []
            for entry, row in zip(batch, self._timed.lane.outputs.copy(), strict=True):
                entry.encoding.deliver(entry.number, row)
        return len(batch)

    def _start_batch(self) -> list[EncoderInput]:
        self._batch = []
        inputs: list[EncoderInput] = []
        rows = 0
        while self.waiting and len(inputs) < BATCH_INPUTS:
            encoding, indices = self.waiting[0]
            encoder_input = encoding.inputs[indices[0]]
            if inputs and rows + len(encoder_input.tokens) > BATCH_TOKENS:
                break
            self.waiting.popleft()
            if not encoding.done.done():
                self._batch.append(_Entry(encoding, indices.popleft()))
                inputs.append(encoder_input)
                rows += len(encoder_input.tokens)
                if indices:
                    self.waiting.append((encoding, indices))
        return inputs
