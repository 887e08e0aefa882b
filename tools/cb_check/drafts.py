"""Drafts that are right and wrong on purpose, so that any model shows both outcomes."""

import random
from collections.abc import Iterable, Sequence

from cpuinfer.cb_check.cases import Case
from cpuinfer.cb_check.rig import Rig
from cpuinfer.engine.sequence import Seq
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken
from cpuinfer.engine.speculation.pacer import Pacer

_LONGEST = 6
_WRONG = 0.25  # The share of draft tokens.


class ScriptedDrafter:
    """A drafter that copies from the solo answers, with mistakes."""

    def __init__(self, rig: Rig, cases: Iterable[Case], seed: int) -> None:
        self._answers = {(c.prompt, c.params.seed): rig.solo(c).answers for c in cases}
        self._vocab_size = rig.runner.spec.vocab_size
        self._rng = random.Random(seed)

    def propose(
        self, requests: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        return [self._draft(*request) for request in requests]

    def forget(self, seq: Seq) -> None:
        pass

    def _draft(self, seq: Seq, length: int) -> list[DraftToken]:
        request = seq.group.request
        rng = self._rng
        answers = self._answers.get((request.prompt, request.params.seed), [])
        if seq.index >= len(answers):
            return []
        ahead = answers[seq.index][len(seq.tokens) - len(request.prompt) :]
        return [
            DraftToken((token + (rng.random() < _WRONG)) % self._vocab_size, (1 - _WRONG) ** count)
            for count, token in enumerate(ahead[: min(length, rng.randint(1, _LONGEST))], 1)
        ]
