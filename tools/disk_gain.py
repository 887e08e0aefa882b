"""Measure what --kv-cache-dir and --weight-cache-dir gain and cost, in alternating pairs.

restart: the first token of a long prompt after a restart, with its state on disk and without.
saving: the tokens a second of running streams, while their state is saved and while it is not.
mapped: the tokens a second of one stream, from mapped weights and from weights in memory.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

from cpuinfer import LLM, SamplingParams

Load = Callable[..., LLM]
_STREAMS = 8


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(10, 250), k=length)


def generate(llm: LLM, prompts: list[list[int]], tokens: int) -> tuple[float, Any]:
    """Return the seconds that the answers took, and the answers."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=1)
    started = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - started, [result.outputs for result in results]


def restart(load: Load, folder: str, pairs: int) -> list[float]:
    ratios = []
    for pair in range(pairs):
        runs = []
        for _ in range(2):
            with load(kv_cache_dir=folder) as llm:
                runs.append(generate(llm, [prompt(pair, 4000)], 1))
        (cold, expected), (warm, answer) = runs
        assert answer == expected
        print(f"{warm:.2f} s, against {cold:.2f} s", flush=True)
        ratios.append(cold / warm)
    return ratios


def speeds(load: Load, setting: dict[str, str], streams: int, pairs: int) -> list[float]:
    ratios = []
    with ExitStack() as stack:
        models = [stack.enter_context(load(**settings)) for settings in (setting, {})]
        for pair in range(pairs + 1):
            prompts = [prompt(pair * streams + stream, 16) for stream in range(streams)]
            order = models if pair % 2 else models[::-1]
            runs = {llm: generate(llm, prompts, 48) for llm in order}
            (seconds, answer), (plain, expected) = (runs[llm] for llm in models)
            assert answer == expected
            ratios.append(plain / seconds)
    return ratios[1:]  # The first pair touches memory.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=("restart", "saving", "mapped"))
    parser.add_argument("model")
    parser.add_argument("--tokenizer")
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    load = partial(
        LLM, args.model, tokenizer=args.tokenizer, speculate="off", kv_cache_tokens=8192, quiet=True
    )
    with tempfile.TemporaryDirectory() as folder:
        if args.case == "restart":
            ratios = restart(load, folder, args.pairs)
        elif args.case == "saving":
            ratios = speeds(load, {"kv_cache_dir": folder}, _STREAMS, args.pairs)
        else:
            ratios = speeds(load, {"weight_cache_dir": folder}, 1, args.pairs)
    print(f"{median(ratios):.3f} times as fast ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
