"""Guesses at the next tokens, verified as further rows of a step.

A guess is kept exactly when the sampler picks it at that position, so drafts change the number of
steps and nothing else. Everything here, timing included, may therefore be as rough as it likes.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from cpuinfer.engine.choice import Choice, allows
from cpuinfer.engine.scheduler import Scheduler, Slot
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.errors import CpuinferError
from cpuinfer.model.batch import Draw

MAX_DRAFT = 11  # Less than a page.


class Guess(NamedTuple):
    token: int
    chance: float  # That this guess and all before it are right.


class Wish(NamedTuple):
    choice: Choice
    length: int  # The most guesses that are of use; at least one.


class Drafter(Protocol):
    def propose(self, wishes: Sequence[Wish], pacer: Pacer | None) -> list[list[Guess]]:
        """A continuation, perhaps empty, for each wish. Without a pacer, time is no object."""

    def forget(self, choice: Choice) -> None:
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
    slots: list[Slot], drafter: Drafter, pacer: Pacer | None, scheduler: Scheduler
) -> None:
    """Extend decoding slots with the guesses that pay, from what the step's budget has left."""
    room = scheduler.spare_rows
    if pacer and not pacer.begin(scheduler.scheduled_rows):
        return
    indices, wishes = [], []
    for index, (choice, end, _, draws, _) in enumerate(slots):
        length = min(MAX_DRAFT, room, choice.job.max_length - end - 1)
        if draws and end == choice.computed + 1 and length > 0:
            indices.append(index)
            wishes.append(Wish(choice, length))
    if not wishes:
        return
    proposals = drafter.propose(wishes, pacer)

    # The likeliest first. Chances fall along a draft, so each draft is taken from its start.
    ranked = sorted((-g.chance, i) for i, guesses in enumerate(proposals) for g in guesses)[:room]
    if pacer:
        worth = _evenness(proposals, len(slots))
        del ranked[pacer.rows_that_pay([-chance * worth for chance, _ in ranked]) :]
    lengths = [0] * len(wishes)
    for _, which in ranked:
        lengths[which] += 1
    for index, guesses, length in zip(indices, proposals, lengths, strict=True):
        if length:
            choice = slots[index].choice
            drafts = _draws(choice, guesses[: scheduler.reserve(choice, length)])
            slots[index] = slots[index]._replace(drafts=drafts)


def _evenness(proposals: Sequence[Sequence[Guess]], sequences: int) -> float:
    """A guess delays every sequence and helps one, so it is worth less where few have any."""
    chances = [guesses[0].chance for guesses in proposals if guesses]
    return sum(chances) / (max(chances) * sequences) if any(chances) else 0.0


def _draws(choice: Choice, guesses: Sequence[Guess]) -> tuple[Draw, ...]:
    """For each guess that could be kept and followed, the draw of the token after it."""
    history, mask, constraint = choice.tokens, choice.mask, None
    draws = []
    for token, _ in guesses:
        if token in choice.job.end_ids or (mask is not None and not allows(mask, token)):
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
        history = [*history, token]
        draws.append(choice.draw(history, mask))
    return tuple(draws)
