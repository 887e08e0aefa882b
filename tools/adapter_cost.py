"""Measure what adapters of rank 16 on all matrices cost, in alternating pairs."""

import argparse
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count

from pairs import report

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.loading.start import start
from cpuinfer.model.weights.adapter import Adapter
from cpuinfer.model.weights.synthetic import synthetic_adapter
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams

_seeds = count()


def seconds(engine: Engine, adapters: Sequence[Adapter | None], prompt: int, steps: int) -> float:
    """Time a sequence for each adapter: the steps after its prompt, or without any, the prompt."""
    params = SamplingParams(temperature=0, max_tokens=1 + steps, ignore_eos=True)
    for adapter in adapters:
        tokens = random.Random(next(_seeds)).choices(range(engine.vocab_size), k=prompt)
        engine.add(engine.request(tokens, params, adapter=adapter))
    if steps:
        engine.step()
    began = time.perf_counter()
    while engine.busy:
        engine.step()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokenizer")
    parser.add_argument("--pairs", type=int, default=11)
    options = parser.parse_args()
    config = partial(
        EngineConfig, options.model, options.tokenizer, speculate="off", kv_cache_tokens=2048
    )
    with ExitStack() as stack:
        model, plain = (
            stack.enter_context(start(config(enable_lora=on), World.solo(), quiet=True))
            for on in (True, False)
        )
        assert model and plain
        four = [synthetic_adapter(model.runner.spec, seed, 16) for seed in range(4)]
        cases: dict[str, tuple[Sequence[Adapter | None], int, int]] = {
            "A prompt of 256 tokens": (four[:1], 256, 0),
            "Decoding": (four[:1], 8, 32),
            "16 sequences on 4 adapters": (four * 4, 8, 16),
            "A prompt without an adapter": ([None], 256, 0),
            "Decoding without an adapter": ([None], 8, 32),
        }
        for name, (adapters, prompt, steps) in cases.items():
            adapted = partial(seconds, model.engine, adapters, prompt, steps)
            base = partial(seconds, plain.engine, [None] * len(adapters), prompt, steps)
            adapted()  # It loads the adapters, and both touch their memory.
            base()
            report(name, options.pairs, adapted, base)


if __name__ == "__main__":
    main()
