"""transformers on torch. Options: `torch_dtype`, and arguments of `from_pretrained`."""

import time
from typing import Any

import torch
import transformers

from ..machine import multiplies_bf16
from .protocol import Setup, answer, read_setup


class Eager:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        options = {"attn_implementation": "sdpa", **setup.options}
        # Without instructions for it, torch multiplies 16-bit matrices far slower than fp32 ones.
        native = "bfloat16" if multiplies_bf16() else "float32"
        self.dtype = getattr(torch, options.pop("torch_dtype", native))
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(setup.model, torch_dtype=self.dtype, **options).eval()
        self._setup = setup
        self._contexts: dict[tuple[int, int], tuple[Any, Any]] = {}

    def describe(self) -> dict[str, Any]:
        return {
            "version": f"transformers {transformers.__version__}, torch {torch.__version__}",
            "instructions": torch.backends.cpu.get_cpu_capability(),
            **self._setup.options,
            "torch_dtype": str(self.dtype),
        }

    def greedy(self, prompt: list[int], steps: int) -> list[int]:
        tokens, cache, picked = torch.tensor([prompt]), None, []
        for _ in range(steps):
            tokens, cache = self._run(tokens, cache)
            picked.append(int(tokens))
        return picked

    def prefill(self, tokens: int) -> float:
        prompt = torch.tensor([self._setup.prompt(0, tokens)])
        start = time.perf_counter()
        self._run(prompt, None)
        return tokens / (time.perf_counter() - start)

    def decode(self, batch: int, depth: int, steps: int) -> float:
        if (batch, depth) not in self._contexts:
            prompts = [self._setup.prompt(i, depth + 1) for i in range(batch)]
            self._contexts[batch, depth] = self._run(torch.tensor(prompts), None)
        tokens, cache = self._contexts[batch, depth]
        start = time.perf_counter()
        for _ in range(steps):
            tokens, cache = self._run(tokens, cache)
        seconds = time.perf_counter() - start
        self._rewind(cache, steps)
        return batch * steps / seconds

    def _rewind(self, cache: Any, steps: int) -> None:
        cache.crop(-steps)

    def _run(self, tokens: Any, cache: Any) -> tuple[Any, Any]:
        output = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1:].argmax(-1), output.past_key_values


if __name__ == "__main__":
    with torch.inference_mode():
        answer(Eager(read_setup()))
