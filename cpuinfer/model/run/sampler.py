"""Hands draws and scores to the sampling kernel, and reads its results."""

from collections.abc import Sequence
from itertools import starmap
from struct import Struct
from typing import Any

import numpy as np

from cpuinfer.errors import ErrorKind
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.sampling.logits import Adjust, Weigh
from cpuinfer.kernels.sampling.picks import NONE_ALLOWED, NOT_FINITE, Pick, make_sampling
from cpuinfer.kernels.sampling.sample import Sample
from cpuinfer.model.run.batch import Draw, Failure, Score, Tally, Token

_FAILURES = {
    NOT_FINITE: Failure("The model produced non-finite logits for this request."),
    NONE_ALLOWED: Failure(
        "No token is allowed: the request's constraints exclude them all.", ErrorKind.INVALID
    ),
}
_EXTREME = 1e30  # Within fp32, and beyond any value that makes a difference.
_NO_TALLY, _NO_BIASES, _NO_BANS = (0,) * 5, (0,) * 3, (0,) * 2
_RECORD = Struct("".join("f4x" if Pick.dtype[f].kind == "f" else "q" for f in Pick.native.members))
_NO_DRAW = (0,) * (len(Pick.native.members) - 2)


class Sampler:
    def __init__(self, logits: Rows) -> None:
        self._vocab = logits.width
        picks = allocate(len(logits.data), Pick.dtype)
        sampling = make_sampling(logits, picks)
        self._records = picks.view(np.uint8).data
        self._tokens, self._logprobs = sampling.tokens, sampling.logprobs
        self._ranks = sampling.ranks
        self._borrowed: list[object] = []  # What this step's records point to.
        self._alternatives: list[int] = []
        self.operations = [stage(sampling=sampling) for stage in (Adjust, Weigh, Sample)]

    def set_picks(self, picks: Sequence[Draw | Score]) -> None:
        self._borrowed = [picks]
        fields = [self._draw(p) if isinstance(p, Draw) else (*p, *_NO_DRAW) for p in picks]
        self._records[: len(picks) * _RECORD.size] = b"".join(starmap(_RECORD.pack, fields))
        self._alternatives = [record[1] for record in fields]

    def results(self) -> list[Token | Failure]:
        tokens = self._tokens[: len(self._alternatives), 0].tolist()
        results: list[Token | Failure] = []
        for row, (token, alternatives) in enumerate(zip(tokens, self._alternatives, strict=True)):
            if token < 0:
                results.append(_FAILURES[token])
            elif alternatives < 0:
                results.append(Token(token))
            else:
                results.append(self._scored(row, alternatives))
        return results

    def _scored(self, row: int, alternatives: int) -> Token:
        stop = 1 + min(alternatives, self._vocab)
        tokens, logprobs = self._tokens[row, :stop].tolist(), self._logprobs[row, :stop].tolist()
        top = tuple(zip(tokens[1:], logprobs[1:], strict=True))
        return Token(tokens[0], logprobs[0], top, int(self._ranks[row]))

    def _draw(self, draw: Draw) -> tuple[Any, ...]:
        """Return the fields of a draw's `Pick`, in their order."""
        params, seed, choice, history, tally, biases, banned, allowed, scored = draw
        assert allowed is None or 32 * len(allowed) >= self._vocab
        return (
            -1,
            (params.logprobs or 0) if scored or params.logprobs is not None else -1,
            min(params.temperature, _EXTREME),
            params.top_k,
            params.top_p,
            params.min_p,
            seed,
            choice,
            len(history),
            params.presence_penalty,
            params.frequency_penalty,
            min(max(params.repetition_penalty, 1 / _EXTREME), _EXTREME),
            *(_tally_fields(tally) if tally else _NO_TALLY),
            *((*map(self._address, biases), len(biases.tokens)) if biases else _NO_BIASES),
            *(_NO_BANS if banned is None else (self._address(banned), len(banned))),
            0 if allowed is None else self._address(allowed),
        )

    def _address(self, array: np.ndarray) -> int:
        contiguous = np.ascontiguousarray(array)
        self._borrowed.append(contiguous)
        return int(contiguous.ctypes.data)


def _tally_fields(tally: Tally) -> tuple[int, ...]:
    prompted, answered, counts, _ = tally
    return prompted.buffer_info() + answered.buffer_info() + counts.buffer_info()[:1]
