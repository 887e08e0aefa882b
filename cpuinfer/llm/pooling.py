"""The methods of `LLM` that embed and rerank."""

from collections.abc import Sequence

import numpy as np

from cpuinfer import terminal
from cpuinfer.generation.request import Prompt
from cpuinfer.llm import arguments
from cpuinfer.llm.base import LLMBase
from cpuinfer.model.encoder import EncoderInput
from cpuinfer.retrieval.encoder import Encoder, ranking
from cpuinfer.retrieval.outputs import EmbeddingOutput, EmbeddingRequestOutput, RerankOutput


class PoolingMixin(LLMBase):
    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        add_special_tokens: bool = True,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """Return a vector for each text or list of token ids. Arguments are as in the HTTP API."""
        self._check_thread()
        (encoder,) = self._get_models().get_encoders("embedder")
        encoder.check_dimensions(dimensions)
        texts = arguments.listed_prompts(prompts)
        truncate = encoder.truncation(truncate_prompt_tokens)
        inputs = encoder.texts(texts, prompt_name, truncate, add_special_tokens=add_special_tokens)
        vectors = encoder.vectors(self._encode(encoder, inputs, use_tqdm), dimensions)
        return [
            EmbeddingRequestOutput(list(item.tokens), EmbeddingOutput(vector))
            for item, vector in zip(inputs, vectors.tolist(), strict=True)
        ]

    def rerank(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        top_n: int | None = None,
        max_tokens_per_doc: int | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[RerankOutput]:
        """Rank the documents, most relevant first, by the reranker or else by the embedder."""
        self._check_thread()
        encoder = self._get_models().get_encoders("reranker", "embedder")[0]
        texts = [documents] if isinstance(documents, str) else list(documents)
        truncate = encoder.truncation(truncate_prompt_tokens)
        inputs = encoder.pairs([query], texts, truncate, max_tokens_per_doc=max_tokens_per_doc)
        scores = encoder.scores(self._encode(encoder, inputs, use_tqdm), 1)
        return [RerankOutput(i, scores[i], texts[i]) for i in ranking(scores, top_n)]

    def _encode(self, encoder: Encoder, inputs: list[EncoderInput], shown: bool) -> np.ndarray:
        if not inputs:
            return np.empty((0, encoder.dimensions), np.float32)
        shown = shown and len(inputs) > 1 and not self._quiet
        with terminal.progress("Encoding", len(inputs), shown) as advance:
            return self._client.encode(encoder, inputs, advance)
