"""Measure how far a `--kv-cache-dtype` moves a model's predictions from those with fp16."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import start
from cpuinfer.model.run.batch import Span
from cpuinfer.mpi.world import World

_CHUNK = 128


def logprobs(model: str, kv_cache_dtype: str, text: str, tokens: int) -> Iterator[np.ndarray]:
    """Yield the logprobs after each of the text's first tokens, a chunk at a time."""
    config = EngineConfig(model=model, kv_cache_dtype=kv_cache_dtype, kv_cache_tokens=tokens)
    with start(config, World.solo(), quiet=True) as loaded:
        assert loaded
        runner, ids = loaded.runner, list(loaded.tokenizer.encode(text))
        if len(ids) < tokens:
            raise SystemExit(f"the text has only {len(ids)} tokens")
        for first in range(0, tokens, _CHUNK):
            chunk = ids[first : min(tokens, first + _CHUNK)]
            runner.run([Span.plain(chunk, first, runner.groups, range(runner.pages))])
            shifted = runner.logits - runner.logits.max(axis=1, keepdims=True)
            yield shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="A UTF-8 file.")
    parser.add_argument("--kv-cache-dtype", nargs="+", default=["int8-dot"])
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8-sig")
    expected = list(logprobs(arguments.model, "fp16", text, arguments.tokens))
    for kv_cache_dtype in arguments.kv_cache_dtype:
        found = logprobs(arguments.model, kv_cache_dtype, text, arguments.tokens)
        pairs = zip(expected, found, strict=True)
        kl = np.concatenate([(np.exp(p) * (p - q)).sum(axis=1) for p, q in pairs])
        late = kl[len(kl) // 2 :].mean()
        print(f"{kv_cache_dtype}: mean KL {kl.mean():.5f}; over the second half, {late:.5f}")


if __name__ == "__main__":
    main()
