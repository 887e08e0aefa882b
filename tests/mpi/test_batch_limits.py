"""Ranks with different threads and memory choose the same default batch limits."""

import json
import sys

import pytest

from cpuinfer import LLM, SamplingParams
from cpuinfer.mpi.launcher import launcher_command
from tests.support.jobs import run

SCRIPT = """
import json, sys
from dataclasses import replace
from cpuinfer import SamplingParams
from cpuinfer.config import EngineConfig
from cpuinfer.mpi.world import World
from cpuinfer.loading.start import start

world = World.join()
place, memory = world.place, (1 << 33, int(sys.argv[2]))[world.rank]
world.place = lambda threads: replace(place(threads), memory=memory)
with start(EngineConfig(model=sys.argv[1], threads=(24, 8)[world.rank]), world, quiet=True) as own:
    if own:
        engine, tokens = own.engine, []
        engine.add(engine.request([5] * 300, SamplingParams(seed=1, max_tokens=4)))
        while engine.busy:
            tokens += [token.id for update in engine.step() for token in update.tokens]
        print(json.dumps([own.config.batch_limits(), tokens]), flush=True)
world.leave(0, None)
"""


@pytest.mark.parametrize(("memory", "limits"), [(1 << 33, [256, 512]), (264 << 20, [128, 256])])
def test_all_threads_count_and_the_least_memory_decides(tiny_model, memory, limits):
    with LLM(tiny_model, quiet=True) as llm:
        (alone,) = llm.generate([[5] * 300], SamplingParams(seed=1, max_tokens=4))
    status, log = run([*launcher_command(2), sys.executable, "-c", SCRIPT, tiny_model, memory])
    assert status == 0, log
    (line,) = (line for line in log.splitlines() if line.startswith("["))
    assert json.loads(line) == [limits, list(alone.outputs[0].token_ids)]
