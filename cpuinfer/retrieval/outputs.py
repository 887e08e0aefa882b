"""The Python API's results. Where vLLM has the same thing, it has the same name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass(frozen=True)
class RerankOutput:
    index: int
    relevance_score: float
    document: str
