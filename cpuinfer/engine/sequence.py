"""The state of a request while it is in the engine."""

import time
from array import array
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from cpuinfer.engine.cache.prefix import Chain
from cpuinfer.engine.cache.states import State
from cpuinfer.engine.prediction import PredictionCursor
from cpuinfer.engine.request import Constraint, EngineRequest, Update
from cpuinfer.errors import RequestError
from cpuinfer.model.run.batch import Draw, Score, Span, Tally, Token


class Caller:
    """The requests of one caller, whose sequences share one place in the queue."""

    def __init__(self) -> None:
        self.turn = 0  # From 1 on, once it has queued.
        self.running = 0
        self.waiting: list[Seq] = []  # Oldest first.

    def __lt__(self, other: "Caller") -> bool:
        return (self.running, self.turn) < (other.running, other.turn)


class SequenceGroup:
    """The `n` sequences of one request, and what they have in common.

    One sequence runs the prompt, and scores it if asked. The others follow once it is through, and
    find its state in the prefix cache.
    """

    def __init__(
        self, request: EngineRequest, number: int, caller: Caller, max_model_len: int
    ) -> None:
        params, prompt_length = request.params, len(request.prompt)
        self.request = request
        self.number = number  # In order of arrival.
        self.caller = caller
        self.prompt_length = prompt_length
        self.max_length = max_model_len
        if params.max_tokens is not None:
            self.max_length = min(max_model_len, prompt_length + params.max_tokens)
        self.generates = self.max_length > prompt_length

        # Nothing can follow the EOS that completes a constraint.
        stops_at_eos = not params.ignore_eos or (
            request.constraint is not None and not request.open_ended
        )
        self.end_ids = request.rules.end_ids if stops_at_eos else request.rules.stop_ids

        self.scores: list[Token] = []  # scores[i] is of prompt[i + 1], from the row at position i.
        self.unscored = 0 if params.prompt_logprobs is None else prompt_length - 1
        self.prompt_logprobs: tuple[Token, ...] | None = None  # The scores, once all are there.
        self.seqs = {index: Seq(self, index) for index in range(params.n)}  # Those not ended.
        self.followers: dict[int, Seq] = {}
        self.cached_tokens = 0
        self.scheduled_at: float | None = None
        self.counted_tokens = 0  # Of the prompt, in the engine's `Stats.prompt_tokens`.
        self.prompt_done = False
        self.looked_on_disk = False


class Seq:
    """One sequence: a prompt and the answer so far. It has a `state` while it runs."""

    __slots__ = (
        "_chain", "_tally", "constraint", "cursor", "features", "group", "index", "mask",
        "priority", "state", "tokens",
    )  # fmt: skip

    def __init__(self, group: SequenceGroup, index: int) -> None:
        self.group = group
        self.index = index  # Its choice: the API's index among `n`.
        self.priority = 0  # Lowest first: how many its caller had running when it started.
        self.tokens = array("i")  # Filled by `open`: a queue holds no copies.
        self.state: State | None = None
        self.constraint: Constraint | None = None
        self.mask: np.ndarray | None = None  # The constraint's, for the next token.
        self.features: dict[int, np.ndarray] = {}  # The tower's rows of its next tiles.
        prediction = group.request.prediction
        self.cursor = PredictionCursor(prediction) if prediction else None
        self._chain: Chain | None = None
        self._tally: Tally | None = None

    def __lt__(self, other: "Seq") -> bool:
        order = (self.priority, self.group.number, self.index)
        return order < (other.priority, other.group.number, other.index)

    def open(self) -> Chain:
        if self._chain is None:
            request = self.group.request
            self.tokens.extend(request.prompt)
            self._chain = Chain(self.tokens, request.keys, request.images)
            self._tally = request.tally and request.tally.copy()
        return self._chain

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self.cursor:
            self.cursor.advance(token)
        if self._tally:
            self._tally.advance(self.tokens, len(self.tokens) - 1)

    @property
    def computed(self) -> int:
        return self.state.computed if self.state else 0

    @property
    def remaining(self) -> int:
        return (len(self.tokens) or self.group.prompt_length) - self.computed

    @property
    def least_step(self) -> int:
        """The fewest tokens that it can go on by: one, or the rest of an image that sees itself."""
        images = self.group.request.images
        return images.indivisible(self.computed + 1).stop - self.computed if images else 1

    @property
    def first_output(self) -> int:
        """The first position whose logits are still wanted."""
        return len(self.group.scores) if self.group.unscored else len(self.tokens) - 1

    @property
    def may_draw(self) -> bool:
        group = self.group
        return group.generates and (group.request.constraint is None or self.mask is not None)

    def draw(self, history: Sequence[int], mask: np.ndarray | None) -> Draw:
        """Describe how to sample after `history`, which is its tokens and any draft tokens."""
        request, tally = self.group.request, self._tally
        params, rules = request.params, request.rules
        if tally and history is not self.tokens:
            tally = tally.copy()
            tally.advance(history, len(self.tokens))
        generated = len(history) - self.group.prompt_length
        banned = rules.banned(generated, mask)
        if request.bad_words:
            banned = request.bad_words.added_to(banned, history, generated)
        return Draw(params, request.seed, self.index, history, tally, rules.biases, banned, mask)

    def update(
        self,
        tokens: tuple[Token, ...],
        reason: Literal["stop", "length", "error"] | None,
        error: RequestError | None = None,
    ) -> Update:
        """Make the update that reports `tokens`, before they are appended."""
        group = self.group
        first = len(self.tokens) <= group.prompt_length and error is None
        stopped = reason == "stop" and tokens[-1].id in group.request.rules.stop_ids
        return Update(
            request=group.request,
            choice=self.index,
            tokens=tokens,
            prompt_logprobs=group.prompt_logprobs if first else None,
            finish_reason=reason,
            stop_token=tokens[-1].id if stopped else None,
            error=error,
            cached_tokens=group.cached_tokens,
            scheduled_at=group.scheduled_at or time.monotonic(),
        )


class ScheduledChunk(NamedTuple):
    """A sequence's part of a step: its tokens from `start` up to `end`, then any `drafts`."""

    seq: Seq
    state: State
    start: int
    end: int
    scores: int  # Rows that score the prompt.
    draws: bool  # Whether the row at `end - 1` chooses a token.
    drafts: tuple[Draw, ...] = ()  # Each one's history ends with a draft token.

    @property
    def outputs(self) -> int:
        """Its rows of logits."""
        return self.scores + self.draws + len(self.drafts)

    def span(self) -> Span:
        seq, state, start, end, _, _, drafts = self
        tokens = drafts[-1].history[start:] if drafts else seq.tokens[start:end]
        return state.span(tokens, start, self.outputs)

    def picks(self) -> list[Draw | Score]:
        seq = self.seq
        picks: list[Draw | Score] = []
        if self.scores:
            group = seq.group
            first = len(group.scores) + 1
            alternatives = group.request.params.prompt_logprobs or 0
            picks += [Score(t, alternatives) for t in seq.tokens[first : first + self.scores]]
        if self.draws:
            picks += (seq.draw(seq.tokens, seq.mask), *self.drafts)
        return picks
