"""Measure Python's share of a decode step: the engine thread's CPU time outside the native call.

The engine, its loop and the runner are the real ones, on a tiny model with made-up weights. All
sequences start with one long prompt, so the prefix cache fills their depth at once.
"""

import argparse
import gc
import random
import time
from itertools import pairwise
from statistics import mean, median
from typing import Any

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.loop import EngineLoop
from cpuinfer.engine.request import Stats, Update
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import emit_decoder
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.run.sizing import pages_for, wanted_limits
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.loader import Loader
from cpuinfer.model.weights.synthetic import SyntheticTensors
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.server.service import YOUNG_OBJECTS

SPEC = ModelSpec(32768, 64, ((Attention(1, 1, 64, 0.125, None), Mlp(64)),), 1e-5)
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}


class TimedPool(Pool):
    seconds = 0.0  # Of this thread, in native steps.

    def run(self, *arguments: Any) -> None:
        started = time.thread_time()
        super().run(*arguments)
        self.seconds += time.thread_time() - started


def measure(sequences: int, depth: int, steps: int) -> list[float]:
    """Python's seconds in each of the steps in which all sequences decode."""
    config, world = EngineConfig(max_num_seqs=sequences), World.solo()
    context = depth + 2 * (steps + sequences)
    pool, loader = TimedPool([0], False), Loader(target.instruction_set())
    limits = wanted_limits(config, context, "fp16")
    network = emit_decoder(Builder(SPEC, SyntheticTensors(SPEC), "fp16", limits, loader))
    loader.fill(pool, lambda _: None)
    engine = Engine(Runner(network, sequences * pages_for(context), pool, world), config, ())
    marks: list[float] = []

    def on_step(updates: list[Update], stats: Stats) -> None:
        if len(updates) >= sequences:
            marks.append(time.thread_time() - pool.seconds)
        if len(marks) > steps:
            loop.stop()

    loop = EngineLoop(engine, on_step)
    prompt = random.Random(0).choices(range(SPEC.vocab_size), k=depth)
    for seed in range(sequences):
        params = SamplingParams(seed=seed, max_tokens=None, **PENALTIES)  # type: ignore[arg-type]
        # Their lengths differ, so that every step has some that start a page.
        loop.submit([engine.request(prompt[: depth - seed % 16], params)])
    gc.set_threshold(YOUNG_OBJECTS)  # Both as the server does.
    gc.freeze()
    loop.run(world)
    return [after - before for before, after in pairwise(marks[: steps + 1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=128)
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=48)
    arguments = parser.parse_args()
    seconds = measure(arguments.sequences, arguments.depth, arguments.steps)
    print(
        f"{arguments.sequences} sequences at depth {arguments.depth}, with penalties: Python takes "
        f"{1e3 * median(seconds):.2f} ms a step (mean {1e3 * mean(seconds):.2f})"
    )


if __name__ == "__main__":
    main()
