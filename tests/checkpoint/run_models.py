"""Runs models on however many ranks started it: `run_models.py JOBS.json RESULTS.json`.

A job's result is the digest of its logits under each way of cutting the work, or its error.
The first way's logits are saved beside RESULTS.json.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.loading.start import start
from cpuinfer.model.run.batch import Span
from cpuinfer.mpi.world import World


def logits_in_chunks(runner, tokens, sizes, company=0):
    """The chunks' sizes repeat. `company` other sequences go before it in every step."""
    length = -(-len(tokens) // PAGE_TOKENS)
    sequences = [tokens[shift:] + tokens[:shift] for shift in range(company, -1, -1)]
    rows, position = [], 0
    while position < len(tokens):
        size = min(sizes[len(rows) % len(sizes)], len(tokens) - position)
        spans = [
            Span.plain(sequence[position : position + size], position, runner.groups, pages, index)
            for index, sequence in enumerate(sequences)
            for pages in [range(index * length, (index + 1) * length)]
        ]
        runner.run(spans, ())
        rows.append(runner.logits[-size:].copy())
        position += size
    return np.concatenate(rows)


def main(jobs_path, results_path):
    world, results = World.join(), {}
    work = json.loads(jobs_path.read_text())
    for name, settings in work["jobs"].items():
        config = EngineConfig(**settings, kv_cache_tokens=512, threads=2 if world.size == 1 else 1)
        try:
            with start(config, world, quiet=True) as loaded:
                if loaded is None:
                    continue
                ways = [([len(work["tokens"])], 0), ([23, 1, 1, 7, 16], 2)]
                ways += [([1], 0)] * (world.size == 1)
                logits = [logits_in_chunks(loaded.runner, work["tokens"], *way) for way in ways]
                np.save(results_path.with_name(f"{name}.npy"), logits[0])
                results[name] = [hashlib.sha256(rows.tobytes()).hexdigest() for rows in logits]
        except CpuinferError as error:
            results[name] = str(error)
    if world.rank == 0:
        results_path.write_text(json.dumps(results))
    world.leave(0)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
