"""The results of `LLM.embed` and `LLM.rerank`, under vLLM's names where it has them."""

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
