"""The Python API's results. Where vLLM has the same thing, it has the same name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cpuinfer.engine.request import Request, Update
from cpuinfer.generation.reader import Piece
from cpuinfer.model.batch import Token
from cpuinfer.text.calls.parser import assemble
from cpuinfer.text.tokenizer import Tokenizer
from cpuinfer.text.tools import ReplyPlan


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: str | int | None
    tool_calls: list[dict[str, Any]]


@dataclass(frozen=True)
class RequestOutput:
    prompt: str
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    seed: int
    num_cached_tokens: int


@dataclass(frozen=True)
class ScoreOutput:
    token_ids: list[int]  # Only those that were scored.
    logprobs: list[float]

    @property
    def cumulative_logprob(self) -> float:
        return math.fsum(self.logprobs)

    @property
    def perplexity(self) -> float:
        try:
            return math.exp(-self.cumulative_logprob / len(self.logprobs))
        except OverflowError:
            return math.inf


class Transcript:
    """All that one request has given so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.scores: tuple[Token, ...] | None = None
        self._cached_tokens = 0
        self._pieces: list[list[Piece]] = [[] for _ in range(request.params.n)]

    def add(self, update: Update, piece: Piece) -> None:
        self._pieces[update.choice].append(piece)
        self._cached_tokens = update.cached_tokens
        if update.prompt_logprobs is not None:
            self.scores = update.prompt_logprobs

    def output(self, tokenizer: Tokenizer, plan: ReplyPlan, prompt: str | None) -> RequestOutput:
        request = self.request
        return RequestOutput(
            tokenizer.decode(request.prompt) if prompt is None else prompt,
            list(request.prompt),
            None if self.scores is None else [None, *_tables(tokenizer, self.scores)],
            [self._choice(tokenizer, plan, index) for index in range(request.params.n)],
            request.seed,
            self._cached_tokens,
        )

    def _choice(self, tokenizer: Tokenizer, plan: ReplyPlan, index: int) -> CompletionOutput:
        pieces = self._pieces[index]
        tokens = [token for piece in pieces for token in piece.tokens]
        parser = plan.parser(self.request, index)
        text, calls = assemble(parser.feed("".join(piece.text for piece in pieces), final=True))
        scored = self.request.params.logprobs is not None
        return CompletionOutput(
            index,
            text or "",
            [token.id for token in tokens],
            _tables(tokenizer, tokens) if scored else None,
            math.fsum(map(logprob_of, tokens)) if scored else None,
            parser.finish_reason(pieces[-1].finish_reason),
            pieces[-1].stop_reason,
            calls,
        )


def logprob_of(token: Token) -> float:
    assert token.logprob is not None
    return token.logprob


def _tables(tokenizer: Tokenizer, tokens: Sequence[Token]) -> list[dict[int, Logprob]]:
    """For each position, the actual token and then the best alternatives."""
    return [
        {
            number: Logprob(logprob, tokenizer.token_text(number))
            for number, logprob in ((token.id, logprob_of(token)), *token.top)
        }
        for token in tokens
    ]
