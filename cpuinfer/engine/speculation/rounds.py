"""Drafts with a network, a token a round, for as long as another round is likely to pay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from cpuinfer.engine.sequence import Seq
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken, Rate
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.model.run.batch import Draw, Failure, Token

_GRADES = 5  # Of the network's confidence in a token.
_PROBE_EVERY = 32  # Steps without a draft, after which one is tried whatever it is thought to cost.


class Draft(NamedTuple):
    request: DraftRequest
    start: int  # The sequence's length before it.
    tokens: list[DraftToken]
    grades: list[int]


class RoundDrafter(ABC):
    """Learns from earlier drafts how often a token of each confidence is accepted."""

    def __init__(self, vocab_size: int, max_sequences: int) -> None:
        self._vocab_size = vocab_size
        self._max_sequences = max_sequences
        self._last_drafts: dict[Seq, Draft] = {}
        self._rates = [Rate((grade + 1) / (_GRADES + 0.5)) for grade in range(_GRADES)]
        self._overall = Rate(0.7)
        self._round_seconds = 0.0  # For one sequence.
        self._idle_steps = 0

    @abstractmethod
    def _sample(self, drafts: Sequence[Draft]) -> list[tuple[Draft, Token | Failure]]:
        """Run one round, and return the next token of those drafts that have one."""

    def propose(
        self, requests: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        drafts = [self._begin(request) for request in requests]
        active = drafts[: self._max_sequences]
        self._idle_steps += 1
        spent = 0.0
        while active:
            if pacer and self._idle_steps < _PROBE_EVERY:
                chances = [token.chance for draft in drafts for token in draft.tokens]
                expected = [self._overall.value * _chance(draft) for draft in active]
                cost = self._round_seconds * math.sqrt(len(active))
                if pacer.speed(chances + expected, spent + cost) <= pacer.speed(chances, spent):
                    break
                spent += cost
            self._idle_steps = 0
            active = [draft for draft, token in self._sample(active) if self._extend(draft, token)]
        return [draft.tokens for draft in drafts]

    def forget(self, seq: Seq) -> None:
        self._last_drafts.pop(seq, None)

    @staticmethod
    def _draw(seq: Seq, history: Sequence[int]) -> Draw:
        """Sample with the request's settings and seed, so as to agree more often."""
        return seq.draw(history, None)._replace(banned=None, scored=True)

    def _note_time(self, seconds: float, sequences: int) -> None:
        usual, seconds = self._round_seconds, seconds / math.sqrt(sequences)
        # Quick to fall and slow to rise, since delays only ever add.
        self._round_seconds = (usual + min(seconds, 1.2 * usual)) / 2 if usual else seconds

    def _begin(self, request: DraftRequest) -> Draft:
        """Learn from the sequence's last draft, and return an empty one."""
        seq = request.seq
        if last := self._last_drafts.get(seq):
            followed = seq.tokens[last.start : last.start + len(last.tokens)]
            for actual, guess, grade in zip(followed, last.tokens, last.grades, strict=False):
                self._rates[grade].observe(actual == guess.token)
                self._overall.observe(actual == guess.token)
                if actual != guess.token:
                    break
        draft = self._last_drafts[seq] = Draft(request, len(seq.tokens), [], [])
        return draft

    def _extend(self, draft: Draft, token: Token | Failure) -> bool:
        """Add a token to a draft, and say whether it may go on."""
        if isinstance(token, Failure) or token.id >= self._vocab_size:
            return False
        grade = min(int(math.exp(token.logprob or 0) * _GRADES), _GRADES - 1)
        draft.tokens.append(DraftToken(token.id, self._rates[grade].value * _chance(draft)))
        draft.grades.append(grade)
        seq, length = draft.request
        return len(draft.tokens) < length and token.id not in seq.group.end_ids


def _chance(draft: Draft) -> float:
    return draft.tokens[-1].chance if draft.tokens else 1.0
