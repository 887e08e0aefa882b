"""Drafts from a small model with the same vocabulary, which has a runner and pages of its own."""

import math
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cpuinfer.engine.cache.prefix import Chain
from cpuinfer.engine.cache.states import State, StateCache
from cpuinfer.engine.sequence import Seq
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken, Rate
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.model.run.batch import Token

if TYPE_CHECKING:
    from cpuinfer.model.run.runner import Runner

_GRADES = 5  # Of the small model's confidence in a token.
_SHARED_ROWS = 64  # Of a prompt that the small model takes in at once, while others wait for it.
_PROBE_EVERY = 32  # Steps without a draft, after which one is tried whatever it is thought to cost.


@dataclass
class _Shadow:
    """A choice as the small model has it."""

    state: State
    tokens: "array[int]"  # The choice's, then guesses.
    grades: list[int] = field(default_factory=list)  # Of the guesses.
    fed: int = 0  # Tokens that the small model has seen, guesses included.


class ModelDrafter:
    """It samples with the request's own settings and random numbers, to agree more often."""

    def __init__(self, runner: "Runner", vocab_size: int) -> None:
        self._runner = runner
        self._vocab_size = min(vocab_size, runner.spec.vocab_size)  # Either may be padded.
        self._cache = StateCache(runner.groups, runner.pages, 0, runner.max_outputs)
        self._shadows: dict[Seq, _Shadow] = {}
        self._rates = [Rate((grade + 1) / (_GRADES + 0.5)) for grade in range(_GRADES)]
        self._overall = Rate(0.7)
        self._round_seconds = 0.0  # Of a step of the small model, for one sequence.
        self._rests = 0

    def propose(
        self, wishes: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        drafts: list[list[DraftToken]] = [[] for _ in wishes]
        active = list(zip(wishes, drafts, strict=True))[: self._runner.max_outputs]
        self._rests += 1
        spent = 0.0
        while active:
            if pacer and self._rests < _PROBE_EVERY:
                had = [guess.chance for draft in drafts for guess in draft]
                hoped = [self._overall.value * (d[-1].chance if d else 1) for _, d in active]
                cost = self._round_seconds * math.sqrt(len(active))
                if pacer.speed(had + hoped, spent + cost) <= pacer.speed(had, spent):
                    break
                spent += cost
            self._rests = 0
            active = self._round(active)
        return drafts

    def forget(self, choice: Seq) -> None:
        if shadow := self._shadows.pop(choice, None):
            shadow.state.release()

    def _round(
        self, active: list[tuple[DraftRequest, list[DraftToken]]]
    ) -> list[tuple[DraftRequest, list[DraftToken]]]:
        """Add a guess to each draft, and return those that may go on."""
        spans, draws, fed, drawn, room = [], [], [], [], self._runner.max_rows
        most = room if len(active) == 1 else _SHARED_ROWS
        for wish, draft in active:
            shadow = self._shadows[wish.choice] if draft else self._catch_up(wish.choice)
            if shadow is None or (end := self._grow(shadow, min(room, most))) <= shadow.fed:
                continue
            # A long prompt is taken in over several steps, during which it gets no drafts.
            start, complete = shadow.fed, end == len(shadow.tokens)
            spans.append(shadow.state.span(shadow.tokens[start:end], start, int(complete)))
            fed.append((shadow, end))
            room -= end - start
            if complete:
                draw = wish.choice.draw(shadow.tokens, None)
                draws.append(draw._replace(banned=None, scored=True))
                drawn.append((wish, draft, shadow))
        if not spans:
            return []

        started = time.perf_counter()
        results = self._runner.run(spans, draws)
        if self._runner.max_rows - room <= 2 * len(spans):
            self._note_time((time.perf_counter() - started) / math.sqrt(len(spans)))
        for shadow, end in fed:
            shadow.fed = end

        going_on = []
        for (wish, draft, shadow), result in zip(drawn, results, strict=True):
            if isinstance(result, Token) and result.id < self._vocab_size:
                grade = min(int(math.exp(result.logprob or 0) * _GRADES), _GRADES - 1)
                chance = self._rates[grade].value * (draft[-1].chance if draft else 1)
                draft.append(DraftToken(result.id, chance))
                shadow.tokens.append(result.id)
                shadow.grades.append(grade)
                if len(draft) < wish.length and result.id not in wish.choice.job.end_ids:
                    going_on.append((wish, draft))
        return going_on

    def _catch_up(self, choice: Seq) -> _Shadow | None:
        """Learn from the last draft, and keep the state of what was right."""
        shadow, tokens = self._shadows.get(choice), choice.tokens
        if shadow and shadow.fed >= len(tokens) == len(shadow.tokens) - len(shadow.grades):
            self.forget(choice)  # Its step was interrupted, and a state cannot be cut back.
            shadow = None
        if shadow is None:
            if not (state := self._cache.match(Chain(tokens, ()), 0, 0)):
                return None
            state.start()
            shadow = self._shadows[choice] = _Shadow(state, array("i"))
        same = len(shadow.tokens) - len(shadow.grades)
        for grade in shadow.grades[: len(tokens) - same]:
            right = shadow.tokens[same] == tokens[same]
            self._rates[grade].observe(right)
            self._overall.observe(right)
            if not right:
                break
            same += 1
        shadow.tokens[same:] = tokens[same:]
        shadow.grades = []
        shadow.fed = min(shadow.fed, same, len(tokens) - 1)
        shadow.state.commit(shadow.fed)
        return shadow

    def _grow(self, shadow: _Shadow, rows: int) -> int:
        """How far the small model can go in its next step."""
        state, start, tokens = shadow.state, shadow.fed, shadow.tokens
        end = min(len(tokens), start + rows)
        known = max(tokens[start:end], default=0) < self._vocab_size
        if end == start or not known or len(tokens) > self._runner.context_length:
            return start
        if not shadow.grades:
            return state.grow(end) if state.reserve() else start
        if not state.guess_room(start, 0):
            return start
        state.guess(start, end)
        return end

    def _note_time(self, seconds: float) -> None:
        usual = self._round_seconds
        # Quick to fall and slow to rise, since delays only ever add.
        self._round_seconds = (usual + min(seconds, 1.2 * usual)) / 2 if usual else seconds
