"""What goes into the engine and what comes out of it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from cpuinfer.engine.prediction import Prediction
from cpuinfer.engine.rules import BadWords, Rules
from cpuinfer.errors import RequestError
from cpuinfer.model.run.batch import Tally, Token
from cpuinfer.model.run.images import PromptImages
from cpuinfer.model.weights.adapter import Adapter
from cpuinfer.sampling_params import SamplingParams


class Constraint(Protocol):
    """Restricts one sequence's tokens. It is called on the engine's thread and must not block."""

    def fork(self) -> "Constraint":
        """Copy a request's constraint for a sequence, or a sequence's for its draft tokens.

        A copy for draft tokens may fail or lag without meaning anything.
        """

    def allowed(self) -> np.ndarray | None:
        """Return the next token's mask (see `Draw.allowed`), or None while it is being computed.

        EOS is allowed exactly where the text may end. Raises CpuinferError if it cannot go on.
        """

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True, eq=False)
class EngineRequest:
    """One prompt and its `params.n` choices. Made and checked by `Engine.request`."""

    prompt: tuple[int, ...]
    params: SamplingParams
    seed: int  # The one given, or the one drawn.
    constraint: Constraint | None = None
    rules: Rules = field(default_factory=lambda: Rules(SamplingParams()))
    keys: tuple[bytes, ...] = ()  # The prompt's in the prefix cache, if it is to be cached.
    tally: Tally | None = None  # The prompt's, under penalties.
    open_ended: bool = False  # Its constraint can go on after EOS, as a reasoning budget can.
    prediction: Prediction | None = None
    images: PromptImages | None = None
    adapter: Adapter | None = None
    bad_words: BadWords | None = None


class Update(NamedTuple):
    """A step's output for one sequence. The last one has a `finish_reason`."""

    request: EngineRequest
    choice: int
    tokens: tuple[Token, ...] = ()  # A final EOS or stop token is among them.
    # On each sequence's first update, if asked for: every prompt token but the first.
    prompt_logprobs: tuple[Token, ...] | None = None
    finish_reason: Literal["stop", "length", "error"] | None = None
    stop_token: int | None = None  # The one of `stop_token_ids` that ended it; None for EOS.
    error: RequestError | None = None
    cached_tokens: int = 0  # Prompt tokens that the prefix cache supplied.
    scheduled_at: float = 0.0  # time.monotonic() when the request first ran.


class Stats(NamedTuple):
    """The engine's state now, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    pages_used: int = 0  # Held by sequences, not only by the prefix cache, in the fullest group.
    pages_total: int = 0
    steps: int = 0
    last_step_tokens: int = 0
    largest_batch: int = 0  # Sequences in one step.
    prompt_tokens: int = 0  # Each counts once, when its chunk is computed or found in the cache.
    generation_tokens: int = 0
    preemptions: int = 0
    prefix_cache_queries: int = 0  # Tokens.
    prefix_cache_hits: int = 0
    drafts: int = 0  # Times that a sequence had draft tokens verified in a step.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    tower_passes: int = 0  # Tiles of images.
