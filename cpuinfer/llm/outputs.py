"""The Python API's results. Where vLLM has the same thing, it has the same name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from cpuinfer.errors import CpuinferError
from cpuinfer.generation.deltas import Answer, Delta, logprob_of, ranked
from cpuinfer.generation.generation import Generation
from cpuinfer.model.run.batch import Token
from cpuinfer.text.output.events import Reasoning, Text, joined
from cpuinfer.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    decoded_token: str
    rank: int  # 1 is the likeliest token.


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
    reasoning: str = ""
    _response_model: type[BaseModel] | None = field(default=None, repr=False, compare=False)

    @property
    def parsed(self) -> Any:
        """The text as an instance of the `response_format` class; None for a call."""
        if self._response_model is None or self.tool_calls:
            return None
        if self.finish_reason == "length":
            raise CpuinferError(
                f"The answer was cut off before it was a {self._response_model.__name__}"
            )
        return self._response_model.model_validate_json(self.text)


@dataclass(frozen=True)
class RequestOutput:
    prompt: str
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    seed: int
    num_cached_tokens: int
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    request_id: str = field(default="", compare=False)  # Prompts are numbered through all calls.
    finished: bool = True


@dataclass(frozen=True)
class StreamOutput:
    """What one choice has gained. The stream's last has the whole `result`."""

    index: int
    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    result: RequestOutput | None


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


class OutputCollector:
    """Collects a generation's deltas. `given` are its prompts as they came."""

    def __init__(
        self,
        generation: Generation,
        given: Sequence[object],
        request_ids: Sequence[str],
        tokenizer: Tokenizer,
        response_model: type[BaseModel] | None,
    ) -> None:
        self.generation = generation
        self._given = given
        self._request_ids = request_ids
        self._tokenizer = tokenizer
        self._response_model = response_model
        self._answers = [Answer() for _ in generation.prompt_of]

    def add(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self._answers[delta.choice].add(delta)

    def streamed(self, delta: Delta) -> StreamOutput:
        """Add a delta of a generation that has one prompt."""
        self.add([delta])
        scored = self.generation.prompts[0].request.params.logprobs is not None
        return StreamOutput(
            delta.choice,
            joined(delta.events, Text),
            joined(delta.events, Reasoning),
            [token.id for token in delta.tokens],
            self._logprob_dicts(delta.tokens) if scored else None,
            delta.finish.reason if delta.finish else None,
            self.outputs()[0] if delta.last else None,
        )

    def outputs(self) -> list[RequestOutput]:
        return [
            RequestOutput(
                given if isinstance(given, str) else self._tokenizer.decode(prompt.request.prompt),
                list(prompt.request.prompt),
                None if prompt.scores is None else [None, *self._logprob_dicts(prompt.scores)],
                [self._output(*each) for each in enumerate(prompt.choices)],
                prompt.request.seed,
                prompt.cached_tokens,
                prompt.accepted_prediction_tokens,
                prompt.rejected_prediction_tokens,
                request_id,
            )
            for prompt, given, request_id in zip(
                self.generation.prompts, self._given, self._request_ids, strict=True
            )
        ]

    def _output(self, index: int, choice: int) -> CompletionOutput:
        answer = self._answers[choice]
        scored = self.generation.prompt_of[choice].request.params.logprobs is not None
        assert answer.finish
        return CompletionOutput(
            index,
            answer.text,
            answer.token_ids.tolist(),
            self._logprob_dicts(answer.scores) if scored else None,
            math.fsum(map(logprob_of, answer.scores)) if scored else None,
            answer.finish.reason,
            answer.finish.stop,
            [call.as_dict() for call in answer.calls],
            answer.reasoning,
            self._response_model,
        )

    def _logprob_dicts(self, tokens: Sequence[Token]) -> list[dict[int, Logprob]]:
        """Return, for each position, the actual token and then the best alternatives."""
        return [
            {
                number: Logprob(logprob, self._tokenizer.token_text(number), rank)
                for number, logprob, rank in ranked(token)
            }
            for token in tokens
        ]
