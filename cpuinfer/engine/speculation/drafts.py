"""Draft tokens, which are verified as further rows of a step.

A draft token is accepted exactly when the sampler picks it at that position, so drafts change the
number of steps and nothing else. Everything here, timing included, may therefore be rough.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from cpuinfer.engine.prediction import PredictionCursor
from cpuinfer.engine.scheduler import Scheduler
from cpuinfer.engine.sequence import ScheduledChunk, Seq
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.errors import CpuinferError
from cpuinfer.model.run.batch import Draw

MAX_DRAFT = 11  # Of a drafter. A prediction may fill the step.


class DraftToken(NamedTuple):
    token: int
    chance: float  # That this token and all before it are accepted.


class DraftRequest(NamedTuple):
    seq: Seq
    length: int  # The most draft tokens that are of use; at least one.


class Drafter(Protocol):
    def propose(
        self, requests: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        """Return a draft, perhaps empty, for each request. Without a pacer, ignore the time."""

    def forget(self, seq: Seq) -> None:
        """Drop what is kept for a sequence that has ended."""


class Rate:
    """A moving estimate of how often something comes true, starting from a prior."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._weight = 4.0

    def observe(self, outcome: bool) -> None:
        self._weight = min(self._weight + 1, 40.0)
        self.value += (outcome - self.value) / self._weight


def add_drafts(
    chunks: list[ScheduledChunk], drafter: Drafter | None, pacer: Pacer | None, scheduler: Scheduler
) -> None:
    """Extend decodes with the draft tokens that pay, from what the step's budget has left."""
    room = scheduler.spare_rows
    if pacer and not pacer.begin(scheduler.scheduled_rows):
        return
    found: dict[int, list[DraftToken]] = {}  # By chunk.
    requests = {}
    for index, chunk in enumerate(chunks):
        seq = chunk.seq
        length = min(room, seq.group.max_length - chunk.end - 1)
        if not (chunk.draws and chunk.end == chunk.start + 1 and length > 0):
            continue
        if seq.cursor and (draft := _predicted(seq.cursor, length)):
            found[index] = draft
        else:
            requests[index] = DraftRequest(seq, min(MAX_DRAFT, length))
    if drafter and requests:
        found |= zip(requests, drafter.propose([*requests.values()], pacer), strict=True)
    if not found:
        return
    proposals = [*found.values()]

    # The likeliest first. Chances fall along a draft, so each draft is taken from its start.
    ranked = sorted((-token.chance, i) for i, draft in enumerate(proposals) for token in draft)
    del ranked[room:]
    if pacer:
        worth = _evenness(proposals, len(chunks))
        del ranked[pacer.rows_that_pay([-chance * worth for chance, _ in ranked]) :]
    lengths = [0] * len(proposals)
    for _, which in ranked:
        lengths[which] += 1
    for index, draft, length in zip(found, proposals, lengths, strict=True):
        if length:
            chunk = chunks[index]
            cache_room = chunk.state.draft_room(chunk.end, len(scheduler.running))
            drafts = _draws(chunk.seq, draft[: min(length, cache_room)])
            chunk.state.reserve_drafts(chunk.end, chunk.end + len(drafts))
            chunks[index] = chunk._replace(drafts=drafts)


def _predicted(cursor: PredictionCursor, length: int) -> list[DraftToken]:
    """Draft from a client's prediction. After a run of n, the next k hold with n / (n + k)."""
    ahead = enumerate(cursor.ahead(length), 1)
    return [DraftToken(token, cursor.run / (cursor.run + count)) for count, token in ahead]


def _evenness(proposals: Sequence[Sequence[DraftToken]], sequences: int) -> float:
    """Return a draft token's worth, which is less where few have one: it delays all sequences."""
    chances = [draft[0].chance for draft in proposals if draft]
    return sum(chances) / (max(chances) * sequences) if any(chances) else 0.0


def _draws(seq: Seq, draft: Sequence[DraftToken]) -> tuple[Draw, ...]:
    """Return the draw that follows each draft token, up to one that cannot be accepted."""
    history, mask = seq.tokens, seq.mask
    constraint = None
    draws = []
    for token, _ in draft:
        if token in seq.group.end_ids or (mask is not None and not _allows(mask, token)):
            break
        if seq.constraint is not None:
            try:
                constraint = constraint or seq.constraint.fork()
                constraint.advance(token)
                mask = constraint.allowed()
            except CpuinferError:  # If the token is accepted, the sequence meets this itself.
                break
            if mask is None:
                break
        history = history + array("i", [token])
        draws.append(seq.draw(history, mask))
    return tuple(draws)


def _allows(mask: np.ndarray, token: int) -> bool:
    word, bit = divmod(token, 32)
    return word < len(mask) and bool(int(mask[word]) & (1 << bit))
