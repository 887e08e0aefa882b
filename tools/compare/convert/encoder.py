"""A sentence-transformers model as one torch module, from ids and a mask to vectors."""

from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer

from ..workers.embedding import as_inputs


class Encoder(torch.nn.Module):
    def __init__(self, source: Path, target: Path, attention: str) -> None:
        """Its tokenizer is written to `target`."""
        super().__init__()
        options = {"attn_implementation": attention}
        self.model = SentenceTransformer(str(source), device="cpu", model_kwargs=options).float()
        self.model.tokenizer(["a"], padding=True, truncation=True)  # Sets the two for saving.
        self.model.tokenizer.backend_tokenizer.save(str(target / "tokenizer.json"))
        self.eval()

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        transformer, *rest = self.model
        # transformers cannot be traced while it builds a mask, so it is given a finished one.
        bias = (1.0 - attention_mask[:, None, None, :].float()) * -1e4
        states = transformer.auto_model(input_ids=input_ids, attention_mask=bias)[0]
        features = {"token_embeddings": states, "attention_mask": attention_mask}
        for module in rest:
            features = module(features)
        return features["sentence_embedding"]


def example() -> dict[str, Any]:
    """With padding, or the traced graph would leave the mask out."""
    return {name: torch.tensor(ids) for name, ids in as_inputs([[5] * 7, [5] * 4], 0).items()}
