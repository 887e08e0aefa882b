"""Guesses at the next tokens, verified as further rows of a step.

A guess is kept exactly when the sampler picks it at that position, so drafts change the number of
steps and nothing else. Everything here, timing included, may therefore be as rough as it likes.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from cpuinfer.engine.scheduler import Scheduler
from cpuinfer.engine.sequence import ScheduledChunk, Seq
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.errors import CpuinferError
from cpuinfer.model.run.batch import Draw

MAX_DRAFT = 11  # Less than a page.


class DraftToken(NamedTuple):
    token: int
    chance: float  # That this guess and all before it are right.


class DraftRequest(NamedTuple):
    choice: Seq
    length: int  # The most guesses that are of use; at least one.


class Drafter(Protocol):
    def propose(
        self, wishes: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        """A continuation, perhaps empty, for each wish. Without a pacer, time is no object."""

    def forget(self, choice: Seq) -> None:
        """The choice has ended."""


class Rate:
    """How often something has come true lately, starting from a belief."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._weight = 4.0

    def observe(self, outcome: bool) -> None:
        self._weight = min(self._weight + 1, 40.0)
        self.value += (outcome - self.value) / self._weight


def add_drafts(
    chunks: list[ScheduledChunk], drafter: Drafter, pacer: Pacer | None, scheduler: Scheduler
) -> None:
    """Extend decodes with the guesses that pay, from what the step's budget has left."""
    room = scheduler.spare_rows
    if pacer and not pacer.begin(scheduler.scheduled_rows):
        return
    indices, wishes = [], []
    for index, chunk in enumerate(chunks):
        length = min(MAX_DRAFT, room, chunk.choice.job.max_length - chunk.end - 1)
        if chunk.draws and chunk.end == chunk.start + 1 and length > 0:
            indices.append(index)
            wishes.append(DraftRequest(chunk.choice, length))
    if not wishes:
        return
    proposals = drafter.propose(wishes, pacer)

    # The likeliest first. Chances fall along a draft, so each draft is taken from its start.
    ranked = sorted((-g.chance, i) for i, guesses in enumerate(proposals) for g in guesses)[:room]
    if pacer:
        worth = _evenness(proposals, len(chunks))
        del ranked[pacer.rows_that_pay([-chance * worth for chance, _ in ranked]) :]
    lengths = [0] * len(wishes)
    for _, which in ranked:
        lengths[which] += 1
    for index, guesses, length in zip(indices, proposals, lengths, strict=True):
        if length:
            chunk = chunks[index]
            room = chunk.state.guess_room(chunk.end, len(scheduler.running))
            drafts = _draws(chunk.choice, guesses[: min(length, room)])
            chunk.state.guess(chunk.end, chunk.end + len(drafts))
            chunks[index] = chunk._replace(drafts=drafts)


def _evenness(proposals: Sequence[Sequence[DraftToken]], sequences: int) -> float:
    """A guess delays every sequence and helps one, so it is worth less where few have any."""
    chances = [guesses[0].chance for guesses in proposals if guesses]
    return sum(chances) / (max(chances) * sequences) if any(chances) else 0.0


def _draws(choice: Seq, guesses: Sequence[DraftToken]) -> tuple[Draw, ...]:
    """For each guess that could be kept and followed, the draw of the token after it."""
    history, mask, constraint = choice.tokens, choice.mask, None
    draws = []
    for token, _ in guesses:
        if token in choice.job.end_ids or (mask is not None and not _allows(mask, token)):
            break
        if choice.constraint is not None:
            try:
                constraint = constraint or choice.constraint.fork()
                constraint.advance(token)
                mask = constraint.allowed()
            except CpuinferError:  # If the guess is right, the choice meets this itself.
                break
            if mask is None:
                break
        history = history + array("i", [token])
        draws.append(choice.draw(history, mask))
    return tuple(draws)


def _allows(mask: np.ndarray, token: int) -> bool:
    return token >> 5 < len(mask) and bool(int(mask[token >> 5]) >> (token & 31) & 1)
