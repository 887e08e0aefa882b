"""The checks of an embedder or a reranker: each text alone, and then in company."""

import hashlib
import random
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from cpuinfer.cb_check.prompts import PROSE
from cpuinfer.cb_check.record import EncoderRecord, RecordedInput
from cpuinfer.cb_check.results import Difference, Result, Row, Trace, first_difference, judge
from cpuinfer.engine.encoding import Encoding
from cpuinfer.errors import RequestError
from cpuinfer.kernels.ops.pooling import Marks
from cpuinfer.model.encoder import EncoderInput
from cpuinfer.retrieval.encoder import Encoder

_LENGTHS = (1, 9, 40, 200, 700)  # In words.
_LONGEST = 1024  # Tokens.
_WHOLE = 1e6  # Seconds for a turn, in which a whole batch runs.


class EncoderRig:
    def __init__(self, encoder: Encoder, texts: Sequence[str]) -> None:
        words = PROSE.split() * 4
        limit = min(encoder.limit, _LONGEST)
        texts = [*texts, *(" ".join(words[:count]) for count in _LENGTHS)]
        self._encoder = encoder
        if encoder.pooling_config.scores:
            self.inputs = encoder.pairs(texts[:1], texts, limit)
        else:
            self.inputs = encoder.texts(texts, None, limit)
        self.solo = [self.run([[item]], [_WHOLE])[0] for item in self.inputs]
        self.turns = self.largest_batch = 0

    def run(
        self, requests: Sequence[Sequence[EncoderInput]], seconds: Sequence[float]
    ) -> list[Trace]:
        """Return a trace of one row for each input. The lengths of the turns repeat."""
        queue = self._encoder.queue
        encodings = [Encoding(inputs) for inputs in requests]
        for encoding in encodings:
            queue.add(encoding)
        self.turns = self.largest_batch = 0
        for turn in cycle(seconds):
            if not queue.busy:
                break
            self.largest_batch = max(self.largest_batch, queue.step(turn))
            self.turns += 1
        return [_trace(row) for encoding in encodings for row in encoding.done.result()]

    def differences(self, order: Sequence[Sequence[int]], *seconds: float) -> list[Difference]:
        """Run requests of the inputs with these numbers."""
        traces = self.run([[self.inputs[i] for i in request] for request in order], seconds)
        numbers = [number for request in order for number in request]
        found = (
            first_difference(str(number), self.solo[number], trace)
            for number, trace in zip(numbers, traces, strict=True)
        )
        return [difference for difference in found if difference]

    def copies(self) -> Result:
        found = self.differences([[0, 0, 0]], _WHOLE)
        return judge("three copies", found, self.largest_batch == 3, self._evidence())

    def scenarios(self) -> list[Result]:
        every = range(len(self.inputs))
        runner = self._encoder.runner
        found = self.differences([every, every[::-1]], _WHOLE)
        results = [judge("packed batches", found, self.largest_batch > 2, self._evidence())]
        found = self.differences([every], 0)
        parted = self.turns >= len(runner.plan.operations)
        results.append(judge("an operation at a time", found, parted, self._evidence()))
        usual = runner.threads
        try:
            for threads in {1, 3} - {usual}:
                runner.threads = threads
                found = self.differences([every], _WHOLE)
                name = f"threads: {runner.threads}"
                results.append(judge(name, found, runner.threads != usual, f"against {usual}"))
        finally:
            runner.threads = usual
        return results

    def fuzz(self, seed: int) -> Result:
        draw = random.Random(seed)
        every = range(len(self.inputs))
        order = [draw.choices(every, k=draw.randint(1, 6)) for _ in range(draw.randint(2, 5))]
        found = self.differences(order, *draw.choices((0, 0.002, _WHOLE), k=5))
        return judge(f"random schedule {seed}", found, True, self._evidence())

    def recorded(self) -> list[dict]:
        return [
            {"name": f"{len(tokens)} tokens", "prompt": list(tokens), "marks": list(marks)}
            | {"first": trace[0].logprob, "digest": trace[0].digest}
            for (tokens, marks), trace in zip(self.inputs, self.solo, strict=True)
        ]

    def replay(self, record: EncoderRecord) -> list[Trace]:
        return self.run([list(map(self._input, record.sequences))], [_WHOLE])

    def _input(self, recorded: RecordedInput) -> EncoderInput:
        (item,) = self._encoder.texts([recorded.prompt], add_special_tokens=False)
        marks = Marks(*recorded.marks)
        if marks.pooled >= len(item.tokens):
            raise RequestError(f"The record's {recorded.name} are pooled from past their end.")
        return item._replace(marks=marks)

    def _evidence(self) -> str:
        return f"up to {self.largest_batch} texts in a batch, in {self.turns} turns"


def _trace(row: np.ndarray) -> Trace:
    """Make a trace of a row. Its first value stands for a logprob, to show how far it moved."""
    return {0: Row(0, float(row[0]), None, hashlib.sha256(row.tobytes()).hexdigest()[:16])}
