"""Hands draws and scores to the sampling kernel, and reads its answers."""

from collections.abc import Sequence

import numpy as np

from cpuinfer.errors import Kind
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.sampling.logits import Adjust, Weigh
from cpuinfer.kernels.sampling.picks import NONE_ALLOWED, NOT_FINITE, Pick, make_sampling
from cpuinfer.kernels.sampling.sample import Sample
from cpuinfer.model.batch import Draw, Failure, Score, Token

_FAILURES = {
    NOT_FINITE: Failure("The model produced non-finite logits for this request."),
    NONE_ALLOWED: Failure(
        "No token is allowed: the request's constraints exclude them all.", Kind.INVALID
    ),
}
_EXTREME = 1e30  # Within fp32, and beyond any value that makes a difference.


class Sampler:
    def __init__(self, logits: Rows) -> None:
        self._vocab = logits.width
        self._picks = allocate(len(logits.data), Pick.dtype)
        sampling = make_sampling(logits, self._picks)
        self._tokens, self._logprobs = sampling.tokens, sampling.logprobs
        self._arrays: list[np.ndarray] = []  # What this step's picks point to.
        self._alternatives: list[int] = []
        self.operations = [stage(sampling=sampling) for stage in (Adjust, Weigh, Sample)]

    def ask(self, picks: Sequence[Draw | Score]) -> None:
        self._arrays.clear()
        records = [self._draw(pick) if isinstance(pick, Draw) else _score(pick) for pick in picks]
        self._picks[: len(picks)] = records
        self._alternatives = self._picks["alternatives"][: len(picks)].tolist()

    def answers(self) -> list[Token | Failure]:
        tokens = self._tokens[: len(self._alternatives), 0].tolist()
        return [
            _FAILURES[token]
            if token < 0
            else Token(token)
            if count < 0
            else self._scored(row, count)
            for row, (token, count) in enumerate(zip(tokens, self._alternatives, strict=True))
        ]

    def _scored(self, row: int, alternatives: int) -> Token:
        stop = 1 + min(alternatives, self._vocab)
        tokens, logprobs = self._tokens[row, :stop].tolist(), self._logprobs[row, :stop].tolist()
        return Token(tokens[0], logprobs[0], tuple(zip(tokens[1:], logprobs[1:], strict=True)))

    def _draw(self, draw: Draw) -> tuple[float, ...]:
        """`Pick`'s fields, in their order."""
        params, (biased, biases) = draw.params, draw.biases or (None, None)
        penalized = (
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        assert draw.allowed is None or 32 * len(draw.allowed) >= self._vocab
        return (
            -1,
            params.logprobs or 0 if draw.scored or params.logprobs is not None else -1,
            min(params.temperature, _EXTREME),
            min(params.top_k, self._vocab),
            params.top_p,
            params.min_p,
            draw.seed,
            draw.choice,
            len(draw.history),
            params.presence_penalty,
            params.frequency_penalty,
            min(max(params.repetition_penalty, 1 / _EXTREME), _EXTREME),
            self._lend(np.array(draw.history, np.int32) if penalized else None),
            draw.prompt_length,
            self._lend(biased),
            self._lend(biases),
            0 if biased is None else len(biased),
            self._lend(draw.banned),
            0 if draw.banned is None else len(draw.banned),
            self._lend(draw.allowed),
        )

    def _lend(self, array: np.ndarray | None) -> int:
        if array is None or not len(array):
            return 0
        self._arrays.append(np.ascontiguousarray(array))
        return int(self._arrays[-1].ctypes.data)


def _score(score: Score) -> tuple[float, ...]:
    return (score.token, score.alternatives, *[0] * (len(Pick.native.members) - 2))
