"""Runs an encoder's requests in packed batches, a short stretch of time at a go."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from cpuinfer.model.encoder import BATCH_PASSAGES, BATCH_TOKENS, Passage, spans_of

if TYPE_CHECKING:
    from cpuinfer.model.runner import Runner


class Encoding:
    """A request. `done` gets a row for each passage; cancel it to drop what has not run."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self.passages = passages
        self.done: Future[np.ndarray] = Future()
        self.taken = 0
        self.rows: list[np.ndarray] = []

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # It has ended meanwhile.
            self.done.set_exception(error)


class EncodingQueue:
    """Requests give a batch their passages in turn, so a query never waits for a whole index.

    A batch has buffers of its own, so other models may step between two of its operations.
    """

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self._waiting: deque[Encoding] = deque()
        self._batch: list[tuple[Encoding, Passage]] = []
        self._operations_done = 0
        self._pace = 0.0  # Seconds for a row in an average operation.

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._batch)

    def add(self, encoding: Encoding) -> None:
        self._waiting.append(encoding)

    def abort(self, error: BaseException) -> None:
        for encoding in {*self._waiting, *(encoding for encoding, _ in self._batch)}:
            encoding.fail(error)
        self._waiting.clear()
        self._batch = []

    def step(self, seconds: float) -> None:
        """Work for about this long, and for one operation at least."""
        runner = self._runner
        if all(encoding.done.done() for encoding, _ in self._batch):
            self._batch, self._operations_done = self._next_batch(), 0
        if not self._batch:
            return
        passages = [passage for _, passage in self._batch]
        rows, first = sum(len(tokens) for tokens, _ in passages), self._operations_done
        count = max(1, int(seconds / (self._pace * rows))) if self._pace else 1
        stop, started = min(first + count, len(runner.plan.operations)), time.perf_counter()
        runner.run_part(spans_of(passages) if first == 0 else (), first, stop)
        # Operations differ much, so a few of them move the estimate little.
        weight = (stop - first) / len(runner.plan.operations) if self._pace else 1
        pace = (time.perf_counter() - started) / rows / (stop - first)
        self._pace += weight * (pace - self._pace)
        self._operations_done = stop
        if stop == len(runner.plan.operations):
            self._deliver(runner.outputs.copy())

    def _next_batch(self) -> list[tuple[Encoding, Passage]]:
        batch: list[tuple[Encoding, Passage]] = []
        room = BATCH_TOKENS
        while self._waiting and len(batch) < BATCH_PASSAGES:
            encoding = self._waiting[0]
            passage = encoding.passages[encoding.taken]
            if batch and len(passage.tokens) > room:
                break
            self._waiting.popleft()
            if not encoding.done.done():
                batch.append((encoding, passage))
                room -= len(passage.tokens)
                encoding.taken += 1
                if encoding.taken < len(encoding.passages):
                    self._waiting.append(encoding)
        return batch

    def _deliver(self, rows: np.ndarray) -> None:
        batch, self._batch = self._batch, []
        for (encoding, _), row in zip(batch, rows, strict=True):
            encoding.rows.append(row)
            if len(encoding.rows) == len(encoding.passages):
                with suppress(InvalidStateError):  # It has ended meanwhile.
                    encoding.done.set_result(np.stack(encoding.rows))
