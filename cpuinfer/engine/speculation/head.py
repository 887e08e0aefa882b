"""Drafts from a model's own head, whose keys and values lie in the model's pages."""

import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpuinfer.engine.sequence import ScheduledChunk, Seq
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken
from cpuinfer.engine.speculation.ngram import NgramDrafter
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.engine.speculation.rounds import Draft, RoundDrafter
from cpuinfer.model.decoder import STATES
from cpuinfer.model.run.batch import Failure, Token
from cpuinfer.model.run.runner import HEAD_LANE, Runner

_LONG_REPEAT = 2.5  # An n-gram draft that is expected to bring so many tokens spares the head.


class _LastState(NamedTuple):
    computed: int  # The sequence's tokens that led to it.
    values: np.ndarray


class HeadDrafter(RoundDrafter):
    """Drafts from the head, or from n-grams where the text repeats itself or the head is poor.

    The head's row at a position is made of the model's state there and the next token. So the last
    row of a cached prefix may stem from another next token, which costs at most a guess.
    """

    def __init__(self, runner: Runner) -> None:
        assert runner.head
        super().__init__(runner.spec.vocab_size, runner.max_outputs)
        self._runner = runner
        self._stored_by = runner.head.stored_by
        self._ngrams = NgramDrafter()
        self._last_states: dict[Seq, _LastState] = {}
        self._draft_states: dict[Seq, np.ndarray] = {}  # The head's own, after the last round.

    def read_step(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Take the states of a committed step, and store the head's keys of the rows that stay."""
        states = self._runner.lanes[0].output(STATES)
        spans, inputs = [], []
        end_row = 0
        for chunk in chunks:
            seq, state, start = chunk.seq, chunk.state, chunk.start
            drafted_end = chunk.end + len(chunk.drafts)
            # The model leaves a state for each row, or for a head without keys, each output.
            rows = drafted_end - start if self._stored_by else chunk.outputs
            end_row += rows
            kept = states[end_row - rows : end_row - (drafted_end - state.computed)]
            if state.computed == start or not len(kept):
                continue
            if seq.state:
                self._last_states[seq] = _LastState(state.computed, kept[-1].copy())
            if self._stored_by:
                spans.append(state.head_span(seq.tokens[start + 1 : state.computed + 1], start, 0))
                inputs.append(kept)
        if spans:
            given = {STATES: np.concatenate(inputs)}
            self._runner.run_part(HEAD_LANE, spans, 0, self._stored_by, given)

    def propose(
        self, requests: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        drafts = self._ngrams.propose(requests, pacer)
        weak = [index for index, draft in enumerate(drafts) if _gain(draft) < _LONG_REPEAT]
        guessed = super().propose([requests[index] for index in weak], pacer)
        for index, draft in zip(weak, guessed, strict=True):
            drafts[index] = max(draft, drafts[index], key=_gain)
        return drafts

    def forget(self, seq: Seq) -> None:
        super().forget(seq)
        self._ngrams.forget(seq)
        self._last_states.pop(seq, None)

    def _sample(self, drafts: Sequence[Draft]) -> list[tuple[Draft, Token | Failure]]:
        spans, draws, inputs, drawn = [], [], [], []
        for draft in drafts:
            seq = draft.request.seq
            last = self._last_states.get(seq)
            if not (seq.state and last and last.computed == seq.computed):
                continue
            # A head without keys of its own stays at one position.
            position = last.computed - 1 + (len(draft.tokens) if self._stored_by else 0)
            if not seq.state.reserve_head(position + 1, len(drafts)):
                continue
            history = seq.tokens + array("i", [guess.token for guess in draft.tokens])
            spans.append(seq.state.head_span(history[-1:], position, 1))
            draws.append(self._draw(seq, history))
            inputs.append(self._draft_states[seq] if draft.tokens else last.values)
            drawn.append(draft)
        if not spans:
            return []
        started = time.perf_counter()
        results = self._runner.run(spans, draws, {STATES: np.stack(inputs)}, HEAD_LANE)
        self._note_time(time.perf_counter() - started, len(spans))
        states = self._runner.lanes[HEAD_LANE].output(STATES).copy()
        self._draft_states = {d.request.seq: row for d, row in zip(drawn, states, strict=True)}
        return list(zip(drawn, results, strict=True))


def _gain(draft: Sequence[DraftToken]) -> float:
    return sum(token.chance for token in draft)
