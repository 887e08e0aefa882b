"""Drafts from a small model with the same vocabulary, which has a runner and pages of its own."""

import math
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from cpuinfer.engine.cache.prefix import Chain
from cpuinfer.engine.cache.states import State, StateCache
from cpuinfer.engine.sequence import Seq
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken, Rate
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.model.run.batch import Token
from cpuinfer.model.run.runner import Runner

_GRADES = 5  # Of the draft model's confidence in a token.
_SHARED_ROWS = 64  # Of a prompt that the draft model takes in at once, while others wait for it.
_PROBE_EVERY = 32  # Steps without a draft, after which one is tried whatever it is thought to cost.


@dataclass
class _DraftSeq:
    """A sequence's state in the draft model."""

    state: State
    tokens: "array[int]"  # The sequence's, then draft tokens.
    grades: list[int] = field(default_factory=list)  # Of the draft tokens.
    fed: int = 0  # Tokens that the draft model has seen, draft tokens included.


class ModelDrafter:
    """Drafts with a small model, using the request's settings and seed so as to agree more."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        self._runner = runner
        self._vocab_size = min(vocab_size, runner.spec.vocab_size)  # Either may be padded.
        self._cache = StateCache(runner.groups, runner.pages, 0, runner.max_outputs)
        self._draft_seqs: dict[Seq, _DraftSeq] = {}
        self._rates = [Rate((grade + 1) / (_GRADES + 0.5)) for grade in range(_GRADES)]
        self._overall = Rate(0.7)
        self._round_seconds = 0.0  # Of a step of the draft model, for one sequence.
        self._idle_steps = 0

    def propose(
        self, requests: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        drafts: list[list[DraftToken]] = [[] for _ in requests]
        active = list(zip(requests, drafts, strict=True))[: self._runner.max_outputs]
        self._idle_steps += 1
        spent = 0.0
        while active:
            if pacer and self._idle_steps < _PROBE_EVERY:
                chances = [token.chance for draft in drafts for token in draft]
                expected = [self._overall.value * (d[-1].chance if d else 1) for _, d in active]
                cost = self._round_seconds * math.sqrt(len(active))
                if pacer.speed(chances + expected, spent + cost) <= pacer.speed(chances, spent):
                    break
                spent += cost
            self._idle_steps = 0
            active = self._round(active)
        return drafts

    def forget(self, seq: Seq) -> None:
        if draft_seq := self._draft_seqs.pop(seq, None):
            draft_seq.state.release()

    def _round(
        self, active: list[tuple[DraftRequest, list[DraftToken]]]
    ) -> list[tuple[DraftRequest, list[DraftToken]]]:
        """Add a token to each draft, and return those that may go on."""
        spans, draws, fed, drawn = [], [], [], []
        room = self._runner.max_rows
        most = room if len(active) == 1 else _SHARED_ROWS
        for request, draft in active:
            draft_seq = self._draft_seqs[request.seq] if draft else self._catch_up(request.seq)
            if draft_seq is None:
                continue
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
                draw = request.seq.draw(draft_seq.tokens, None)
                draws.append(draw._replace(banned=None, scored=True))
                drawn.append((request, draft, draft_seq))
        if not spans:
            return []

        started = time.perf_counter()
        results = self._runner.run(spans, draws)
        if self._runner.max_rows - room <= 2 * len(spans):
            self._note_time((time.perf_counter() - started) / math.sqrt(len(spans)))
        for draft_seq, end in fed:
            draft_seq.fed = end

        going_on = []
        for (request, draft, draft_seq), result in zip(drawn, results, strict=True):
            if isinstance(result, Token) and result.id < self._vocab_size:
                grade = min(int(math.exp(result.logprob or 0) * _GRADES), _GRADES - 1)
                chance = self._rates[grade].value * (draft[-1].chance if draft else 1)
                draft.append(DraftToken(result.id, chance))
                draft_seq.tokens.append(result.id)
                draft_seq.grades.append(grade)
                if len(draft) < request.length and result.id not in request.seq.group.end_ids:
                    going_on.append((request, draft))
        return going_on

    def _catch_up(self, seq: Seq) -> _DraftSeq | None:
        """Learn from the last draft, and keep the state of what was right."""
        draft_seq, tokens = self._draft_seqs.get(seq), seq.tokens
        if draft_seq and draft_seq.fed >= len(tokens) == len(draft_seq.tokens) - len(
            draft_seq.grades
        ):
            self.forget(seq)  # Its step was interrupted, and a state cannot be cut back.
            draft_seq = None
        if draft_seq is None:
            state = self._cache.match(Chain(tokens, ()), reusable=0, running=0)
            if not state:
                return None
            state.start()
            draft_seq = self._draft_seqs[seq] = _DraftSeq(state, array("i"))
        same = len(draft_seq.tokens) - len(draft_seq.grades)
        for grade in draft_seq.grades[: len(tokens) - same]:
            accepted = draft_seq.tokens[same] == tokens[same]
            self._rates[grade].observe(accepted)
            self._overall.observe(accepted)
            if not accepted:
                break
            same += 1
        draft_seq.tokens[same:] = tokens[same:]
        draft_seq.grades = []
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
        if not draft_seq.grades:
            return state.grow(end) if state.reserve() else start
        if not state.draft_room(start, 0):
            return start
        state.reserve_drafts(start, end)
        return end

    def _note_time(self, seconds: float) -> None:
        usual = self._round_seconds
        # Quick to fall and slow to rise, since delays only ever add.
        self._round_seconds = (usual + min(seconds, 1.2 * usual)) / 2 if usual else seconds
