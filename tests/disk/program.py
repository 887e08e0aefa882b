"""`program JOBS RESULTS` answers one prompt under each job's settings, on any number of ranks."""

import json
import sys
from pathlib import Path

from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import start
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams

world, results = World.join(), []
for settings in json.loads(sys.argv[1]):
    with start(EngineConfig(**settings), world, quiet=True) as model:
        if model:
            params = SamplingParams(temperature=0, max_tokens=8, logprobs=1, ignore_eos=True)
            model.engine.add(model.engine.request([i * i % 251 for i in range(100)], params))
            updates = []
            while model.engine.busy:
                updates += model.engine.step()
            results.append([updates[0].cached_tokens, repr([each.tokens for each in updates])])
if world.rank == 0:
    Path(sys.argv[2]).write_text(json.dumps(results))
world.leave(0)
