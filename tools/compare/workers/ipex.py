"""transformers on torch, as intel-extension-for-pytorch optimises it."""

from typing import Any

import intel_extension_for_pytorch as ipex
import torch

from .eager import Eager
from .protocol import Setup, answer, read_setup


class Ipex(Eager):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._room = max(setup.context, 2048)
        self.model.config.text_max_length = self._room
        self.model.config.lm_head_generation = True  # Logits for a prompt's last token only.
        self.model = ipex.llm.optimize(self.model, dtype=self.dtype, inplace=True)

    def describe(self) -> dict[str, Any]:
        facts = super().describe()
        return facts | {"version": f"IPEX {ipex.__version__}, {facts['version']}"}

    def _rewind(self, cache: Any, steps: int) -> None:
        """A step returns a new cache that shares the buffers, so the kept one has its length."""

    def _run(self, tokens: Any, cache: Any) -> tuple[Any, Any]:
        batch, length = tokens.shape
        cache = cache or self._empty_cache(batch)
        held = cache[0][0].shape[-2]
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            logits, cache = self.model.trace_graph.optimized_model(
                input_ids=tokens,
                attention_mask=torch.ones(batch, held + length, dtype=torch.long),
                past_key_values=cache,
                position_ids=torch.arange(held, held + length).repeat(batch, 1),
            )[:2]
        return logits[:, -1:].argmax(-1), cache

    def _empty_cache(self, batch: int) -> Any:
        """For each layer: a tensor whose shape is the length, then keys, values and beams."""
        length = torch.zeros(1, 0, 0, 1, dtype=torch.long)
        unset = torch.zeros(1, 1, 1, 1, dtype=self.dtype)
        beams = torch.zeros(self._room, batch, dtype=torch.long)
        return ((length, unset, unset, beams),) * self.model.config.num_hidden_layers


if __name__ == "__main__":
    with torch.no_grad():
        answer(Ipex(read_setup()))
