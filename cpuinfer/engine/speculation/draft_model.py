"""Drafts from a small model with the same vocabulary, which has a runner and pages of its own."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from cpuinfer.engine.cache.pages import PagePool
from cpuinfer.engine.choice import Choice
from cpuinfer.engine.speculation.drafts import Guess, Rate, Wish
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.batch import Span, Token
from cpuinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from cpuinfer.model.runner import Runner

_GRADES = 5  # Of the small model's confidence in a token.
_PROBE_EVERY = 32  # Steps without a draft, after which one is tried whatever it is thought to cost.


@dataclass
class _Shadow:
    """A choice as the small model has it."""

    params: SamplingParams
    tokens: list[int] = field(default_factory=list)  # The choice's, then guesses.
    grades: list[int] = field(default_factory=list)  # Of the guesses.
    computed: int = 0
    pages: list[int] = field(default_factory=list)


class ModelDrafter:
    """It samples with the request's own settings and random numbers, to agree more often."""

    def __init__(self, runner: "Runner", vocab_size: int) -> None:
        self._runner = runner
        self._vocab_size = min(vocab_size, runner.spec.vocab_size)  # Either may be padded.
        self._pool = PagePool(runner.pages, 0)
        self._shadows: dict[Choice, _Shadow] = {}
        self._rates = [Rate((grade + 1) / (_GRADES + 0.5)) for grade in range(_GRADES)]
        self._overall = Rate(0.7)
        self._round_seconds = 0.0  # Of a step of the small model, for one sequence.
        self._rests = 0

    def propose(self, wishes: Sequence[Wish], pacer: Pacer | None) -> list[list[Guess]]:
        drafts: list[list[Guess]] = [[] for _ in wishes]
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

    def forget(self, choice: Choice) -> None:
        if shadow := self._shadows.pop(choice, None):
            self._pool.release(shadow.pages)

    def _round(self, active: list[tuple[Wish, list[Guess]]]) -> list[tuple[Wish, list[Guess]]]:
        """Add a guess to each draft, and return those that may go on."""
        spans, draws, fed, drawn, room = [], [], [], [], self._runner.max_rows
        for wish, draft in active:
            shadow = self._shadows[wish.choice] if draft else self._catch_up(wish.choice)
            end = min(len(shadow.tokens), shadow.computed + room)
            tokens = shadow.tokens[shadow.computed : end]
            if not tokens or max(tokens) >= self._vocab_size or not self._reserve(shadow):
                continue
            # A long prompt is taken in over several steps, during which it gets no drafts.
            complete = end == len(shadow.tokens)
            spans.append(Span(tokens, shadow.computed, [shadow.pages], int(complete)))
            fed.append((shadow, end))
            room -= len(tokens)
            if complete:
                draw = wish.choice.draw(shadow.tokens, None)
                draws.append(draw._replace(params=shadow.params, banned=()))
                drawn.append((wish, draft, shadow))
        if not spans:
            return []

        started = time.perf_counter()
        results = self._runner.run(spans, draws)
        if self._runner.max_rows - room <= 2 * len(spans):
            self._note_time((time.perf_counter() - started) / math.sqrt(len(spans)))
        for shadow, end in fed:
            shadow.computed = end

        going_on = []
        for (wish, draft, shadow), result in zip(drawn, results, strict=True):
            if isinstance(result, Token) and result.id < self._vocab_size:
                grade = min(int(math.exp(result.logprob or 0) * _GRADES), _GRADES - 1)
                chance = self._rates[grade].value * (draft[-1].chance if draft else 1)
                draft.append(Guess(result.id, chance))
                shadow.tokens.append(result.id)
                shadow.grades.append(grade)
                if len(draft) < wish.length and result.id not in wish.choice.job.end_ids:
                    going_on.append((wish, draft))
        return going_on

    def _catch_up(self, choice: Choice) -> _Shadow:
        """Learn from the last draft, and keep the keys and values of what was right."""
        if choice not in self._shadows:
            params = choice.job.request.params
            biases = {t: bias for t, bias in params.logit_bias.items() if t < self._vocab_size}
            self._shadows[choice] = _Shadow(replace(params, logprobs=0, logit_bias=biases))
        shadow, tokens = self._shadows[choice], choice.tokens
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
        shadow.computed = min(shadow.computed, same, len(tokens) - 1)
        return shadow

    def _reserve(self, shadow: _Shadow) -> bool:
        """Pages for all of the shadow's tokens, or none: half a prompt would be of no use."""
        missing = -(-len(shadow.tokens) // PAGE_TOKENS) - len(shadow.pages)
        if len(shadow.tokens) > self._runner.context_length or missing > self._pool.available:
            return False
        shadow.pages += [self._pool.take() for _ in range(missing)]
        return True

    def _note_time(self, seconds: float) -> None:
        usual = self._round_seconds
        # Quick to fall and slow to rise, since delays only ever add.
        self._round_seconds = (usual + min(seconds, 1.2 * usual)) / 2 if usual else seconds
