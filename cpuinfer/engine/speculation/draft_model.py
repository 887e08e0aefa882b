"""Drafts from a small model with the same vocabulary, which has a runner and pages of its own."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from cpuinfer.engine.cache.prefix import Chain
from cpuinfer.engine.cache.states import State, StateCache
from cpuinfer.engine.sequence import Seq
from cpuinfer.engine.speculation.rounds import Draft, RoundDrafter
from cpuinfer.model.run.batch import Failure, Token
from cpuinfer.model.run.runner import Runner

_SHARED_ROWS = 64  # Of a prompt that the draft model takes in at once, while others wait for it.


@dataclass
class _DraftSeq:
    """A sequence's state in the draft model."""

    state: State
    tokens: "array[int]"  # The sequence's, then draft tokens.
    known: int = 0  # How many of them are the sequence's.
    fed: int = 0  # Tokens that the draft model has seen, draft tokens included.


class ModelDrafter(RoundDrafter):
    def __init__(self, runner: Runner, vocab_size: int) -> None:
        # Either vocabulary may be padded.
        super().__init__(min(vocab_size, runner.spec.vocab_size), runner.max_outputs)
        self._runner = runner
        self._cache = StateCache(runner.groups, runner.pages, 0, runner.max_outputs)
        self._draft_seqs: dict[Seq, _DraftSeq] = {}

    def forget(self, seq: Seq) -> None:
        super().forget(seq)
        self._release(seq)

    def _sample(self, drafts: Sequence[Draft]) -> list[tuple[Draft, Token | Failure]]:
        spans, draws, fed, drawn = [], [], [], []
        room = self._runner.max_rows
        most = room if len(drafts) == 1 else _SHARED_ROWS
        for draft in drafts:
            seq = draft.request.seq
            draft_seq = self._draft_seqs[seq] if draft.tokens else self._catch_up(seq)
            if draft_seq is None:
                continue
            draft_seq.tokens.extend(guess.token for guess in draft.tokens[-1:])
            start = draft_seq.fed
            end = self._grow(draft_seq, min(room, most))
            if end <= start:
                continue
            # A long prompt is taken in over several steps, during which it gets no drafts.
            complete = end == len(draft_seq.tokens)
            spans.append(draft_seq.state.span(draft_seq.tokens[start:end], start, int(complete)))
            fed.append((draft_seq, end))
            room -= end - start
            if complete:
                draws.append(self._draw(seq, draft_seq.tokens))
                drawn.append(draft)
        if not spans:
            return []
        started = time.perf_counter()
        results = self._runner.run(spans, draws)
        if self._runner.max_rows - room <= 2 * len(spans):
            self._note_time(time.perf_counter() - started, len(spans))
        for draft_seq, end in fed:
            draft_seq.fed = end
        return list(zip(drawn, results, strict=True))

    def _catch_up(self, seq: Seq) -> _DraftSeq | None:
        """Keep the state of what was right in the last draft."""
        draft_seq, tokens = self._draft_seqs.get(seq), seq.tokens
        if draft_seq and draft_seq.fed >= len(tokens) == draft_seq.known:
            self._release(seq)  # Its step was interrupted, and a state cannot be cut back.
            draft_seq = None
        if draft_seq is None:
            state = self._cache.match(Chain(tokens, ()), reusable=0, running=0)
            if not state:
                return None
            state.start()
            draft_seq = self._draft_seqs[seq] = _DraftSeq(state, array("i"))
        same, most = draft_seq.known, min(len(tokens), len(draft_seq.tokens))
        while same < most and draft_seq.tokens[same] == tokens[same]:
            same += 1
        draft_seq.tokens[same:] = tokens[same:]
        draft_seq.known = len(tokens)
        draft_seq.fed = min(draft_seq.fed, same, len(tokens) - 1)
        draft_seq.state.commit(draft_seq.fed)
        return draft_seq

    def _grow(self, draft_seq: _DraftSeq, rows: int) -> int:
        """Take room for the draft model's next step, and return where that step ends."""
        state, start, tokens = draft_seq.state, draft_seq.fed, draft_seq.tokens
        end = min(len(tokens), start + rows)
        known = max(tokens[start:end], default=0) < self._vocab_size
        if end == start or not known or len(tokens) > self._runner.context_length:
            return start
        if len(tokens) == draft_seq.known:
            return state.grow(end) if state.reserve() else start
        if not state.draft_room(start, 0):
            return start
        state.reserve_drafts(start, end)
        return end

    def _release(self, seq: Seq) -> None:
        if draft_seq := self._draft_seqs.pop(seq, None):
            draft_seq.state.release()
