"""One step's work and its results, as the engine and the runner exchange them."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cpuinfer.errors import ErrorKind
from cpuinfer.sampling_params import SamplingParams

NO_TABLE_INDEX = -1


class StateGroup(NamedTuple):
    """The layers that keep a sequence's state in one way, and so share its table."""

    size: int  # How many pages there are, or slots if it is recurrent.
    window: int = 0  # A token reads this many tokens' state, its own included; 0 is all.
    recurrent: bool = False  # One slot holds the state that all of a sequence's tokens led to.


class Span(NamedTuple):
    """Consecutive tokens of one sequence, whose earlier tokens have left their state.

    A table of pages has the page of every 16 positions, up to the last token at least. An entry
    behind the first token's window may be -1, and is not read. All spans store their keys and
    values before any span attends, so a span may read pages that another of the batch fills.

    A recurrent table has the slot to start from (-1 at position 0, for a state of zeros), then for
    each token the slot that takes the state after it, or -1. The last token has one. A step writes
    no slot twice, nor one that another span starts from. A span may write the one it starts from.

    Every rank keeps a span's tables under its `table_index`, so that later ones send only changes.
    """

    tokens: Sequence[int]
    position: int  # Of the first of them.
    tables: Sequence[Sequence[int]]  # One for each of the runner's `groups`.
    outputs: int  # How many of the last tokens get a row of logits.
    table_index: int = NO_TABLE_INDEX  # Below the runner's `max_outputs`; unique in the batch.
    kept: int = 0  # The ranks have this many entries of each table of pages already.

    @classmethod
    def plain(
        cls,
        tokens: Sequence[int],
        position: int,
        groups: Sequence[StateGroup],
        pages: Sequence[int],
        slot: int = 0,
    ) -> "Span":
        """Make a span that has these pages or this slot in every group, and wants all logits."""
        slots = [slot if position else -1, *[-1] * (len(tokens) - 1), slot]
        tables = [slots if group.recurrent else pages for group in groups]
        return cls(tokens, position, tables, len(tokens))


class Biases(NamedTuple):
    """A `logit_bias`, as the sampler reads it."""

    tokens: np.ndarray  # int32, ascending
    values: np.ndarray  # float32

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "Biases":
        tokens = sorted(biases)
        return cls(np.array(tokens, np.int32), np.array([biases[t] for t in tokens], np.float32))


class Tally(NamedTuple):
    """What penalties need of a history. A sequence keeps its own up to date, token by token.

    With a window, as in llama.cpp, the last tokens of prompt and answer alike are `answered`.
    """

    prompted: "array[int]"  # The prompt's distinct tokens, ascending. Copies share them.
    answered: "array[int]"  # Likewise the answer's,
    counts: "array[int]"  # and how often it has each.
    window: int  # `SamplingParams.repeat_last_n`: positive, or -1 for none.

    @classmethod
    def of(cls, prompt: Sequence[int], window: int = -1) -> "Tally":
        if window < 0:
            return cls(array("i", sorted(set(prompt))), array("i"), array("i"), window)
        counts = Counter(prompt[-window:])
        tokens = sorted(counts)
        return cls(array("i"), array("i", tokens), array("i", [counts[t] for t in tokens]), window)

    def copy(self) -> "Tally":
        return Tally(self.prompted, self.answered[:], self.counts[:], self.window)

    def advance(self, history: Sequence[int], start: int) -> None:
        """Count the history's tokens from `start` on, and drop those that leave the window."""
        for position in range(start, len(history)):
            self._add(history[position])
            if 0 < self.window <= position:
                self._remove(history[position - self.window])

    def _add(self, token: int) -> None:
        answered, counts = self.answered, self.counts
        place = bisect_left(answered, token)
        if place < len(answered) and answered[place] == token:
            counts[place] += 1
        else:
            answered.insert(place, token)
            counts.insert(place, 1)

    def _remove(self, token: int) -> None:
        place = bisect_left(self.answered, token)
        self.counts[place] -= 1
        if not self.counts[place]:
            del self.answered[place], self.counts[place]


class Draw(NamedTuple):
    """How to sample from a row of logits. The random number is f(seed, choice, len(history))."""

    params: SamplingParams
    seed: int  # int64
    choice: int
    history: Sequence[int]  # The prompt and the tokens since.
    tally: Tally | None = None  # The history's. Without it, no penalty applies.
    biases: Biases | None = None  # In place of those in `params`.
    banned: np.ndarray | None = None  # int32, ascending
    allowed: np.ndarray | None = None  # 32-bit words, bit i set where token i may be chosen.
    scored: bool = False  # Give the token's logprob even if `params` ask for none.


class Score(NamedTuple):
    """A request for the logprob of a known token under a row of logits."""

    token: int
    alternatives: int


class Token(NamedTuple):
    """The result of a `Draw` or a `Score`."""

    id: int
    logprob: float | None = None  # The raw model's; None where none was asked for.
    top: tuple[tuple[int, float], ...] = ()  # (id, logprob), best first, ties to the lowest id.
    rank: int | None = None  # Its place in that order, from 1.


class Failure(NamedTuple):
    """A row that gave no token: its logits are not finite, or no token is allowed."""

    message: str
    kind: ErrorKind = ErrorKind.INTERNAL
