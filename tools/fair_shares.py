"""Measure how much a long prompt slows a stream, and how long a short request waits behind `n`."""

import argparse
import random
import time
from statistics import median

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import Request
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.startup import start

LONGEST_STRETCH = 8
MOST_STEPS = 4


def add(engine: Engine, length: int, max_tokens: int | None, n: int = 1) -> Request:
    prompt = random.choices(range(engine.vocab_size), k=length)
    request = engine.request(prompt, SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=True))
    engine.add(request)
    return request


def steps_until(engine: Engine, request: Request) -> list[float]:
    """The seconds of each step up to the request's next token."""
    seconds: list[float] = []
    while True:
        began = time.perf_counter()
        updates = engine.step()
        seconds.append(time.perf_counter() - began)
        if any(update.request is request for update in updates):
            return seconds


def stream_keeps_its_pace(engine: Engine, length: int) -> bool:
    alone = sum(steps_until(engine, add(engine, length, 1)))
    stream = add(engine, 20, None)
    usual = median(sum(steps_until(engine, stream)) for _ in range(50))
    gaps = sorted(gap / usual for gap in steps_until(engine, add(engine, length, 1)))
    engine.cancel(stream)
    print(
        f"A prompt of {length} tokens takes {alone:.1f} s alone, and {sum(gaps) * usual:.1f} s "
        f"beside a stream. Its {len(gaps)} gaps, in units of the usual {1000 * usual:.1f} ms: "
        f"median {median(gaps):.1f}, 99th percentile {gaps[len(gaps) * 99 // 100]:.1f}, "
        f"longest {gaps[-1]:.1f}."
    )
    return gaps[-1] < LONGEST_STRETCH


def short_request_is_answered(engine: Engine) -> bool:
    crowd = add(engine, 20, 100, n=2048)
    for _ in range(8):
        engine.step()
    running, steps = engine.stats().running, len(steps_until(engine, add(engine, 20, 1)))
    engine.cancel(crowd)
    print(f"Behind n=2048, of which {running} run, a one-token request takes {steps} step(s).")
    return steps <= MOST_STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=8000)
    options = parser.parse_args()
    config = EngineConfig(model=options.model, dtype=options.dtype, speculate="off")
    with start(config, World.solo(), quiet=True) as loaded:
        assert loaded is not None
        paced = stream_keeps_its_pace(loaded.engine, options.prompt_tokens)
        answered = short_request_is_answered(loaded.engine)
    raise SystemExit(not (paced and answered))


if __name__ == "__main__":
    main()
