"""The Python API's results. Where vLLM has the same thing, it has the same name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cpuinfer.generation.events import Answer
from cpuinfer.generation.generation import PreparedPrompt
from cpuinfer.model.batch import Token
from cpuinfer.text.tokenizer import Tokenizer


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


def request_output(
    prompt: PreparedPrompt, text: str | None, answers: Sequence[Answer], tokenizer: Tokenizer
) -> RequestOutput:
    """`text` is the prompt's, if it was given so, and `answers` are the whole generation's."""
    request, scored = prompt.request, prompt.request.params.logprobs is not None

    def output(index: int, answer: Answer) -> CompletionOutput:
        assert answer.finish
        return CompletionOutput(
            index,
            answer.text,
            answer.token_ids.tolist(),
            _tables(tokenizer, answer.scores) if scored else None,
            math.fsum(map(logprob_of, answer.scores)) if scored else None,
            answer.finish.reason,
            answer.finish.stop,
            [call.as_dict() for call in answer.calls],
        )

    return RequestOutput(
        tokenizer.decode(request.prompt) if text is None else text,
        list(request.prompt),
        None if prompt.scores is None else [None, *_tables(tokenizer, prompt.scores)],
        [output(index, answers[choice]) for index, choice in enumerate(prompt.choices)],
        request.seed,
        prompt.cached_tokens,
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
