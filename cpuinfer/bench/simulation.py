"""What a step would take on more threads than there are, from its tasks' times here."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np

from cpuinfer.bench.schedule import Charges, replay
from cpuinfer.loading.registry import ChatModel
from cpuinfer.model.cost import Load
from cpuinfer.model.run.batch import Draw, Span
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.run.sizing import pages_for
from cpuinfer.sampling_params import SamplingParams


def standard_loads(prompt: int, batches: Sequence[int], depths: Sequence[int]) -> dict[str, Load]:
    loads = {f"prefill {prompt}": Load(1, prompt, 0)} if prompt else {}
    return loads | {f"decode x{n} at {at}": Load(n, 1, at) for at in depths for n in batches}


def fits(runner: Runner, load: Load) -> bool:
    """Whether a load fits into one step, with separate state for each sequence."""
    length = load.depth + load.tokens
    return (
        length <= runner.context_length
        and load.sequences * load.tokens <= runner.max_rows
        and load.sequences * pages_for(length) <= runner.pages
        and all(load.sequences <= group.size for group in runner.groups if group.recurrent)
    )


def simulate(
    model: ChatModel, load: Load, threads: int, rounds: int, advance: Callable[[float], None]
) -> dict[str, Any]:
    """Time a step's tasks, and replay them on `threads` threads.

    Efficiency is against the tasks that one thread would get, so a wasteful split counts.
    The same replay for the threads that are here stands beside their real time, as a check.
    """
    runner = model.runner
    step = _step(model, load)
    splits = sorted({1, runner.threads, threads})
    logs: dict[int, list[list[np.ndarray]]] = {split: [] for split in splits}
    real = []
    for _ in range(rounds):
        for split in splits:
            with runner.pool.timing_tasks(split) as times:
                step()
            logs[split].append(times)
        real.append(step())
        advance(1)
    spent = {split: _replayed(logs[split], split) for split in splits}
    operations: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for cost, alone, shared in zip(runner.costs, spent[1], spent[threads], strict=True):
        operations[cost.name] += (shared, alone / threads)
    return {
        "simulated_threads": threads,
        "simulated_ms": sum(spent[threads]),
        "simulated_efficiency": sum(spent[1]) / threads / sum(spent[threads]),
        "operations": [
            {"name": name, "simulated_ms": ms, "ideal_ms": ideal}
            for name, (ms, ideal) in sorted(operations.items(), key=lambda o: o[1][1] - o[1][0])
        ],
        "check": {
            "threads": runner.threads,
            "simulated_ms": sum(spent[runner.threads]),
            "measured_ms": median(real),
        },
        "assumed_ns": Charges.of(threads)._asdict(),
    }


def _step(model: ChatModel, load: Load) -> Callable[[], float]:
    """A function that runs the step, and returns its milliseconds. Earlier tokens left zeros."""
    runner = model.runner
    count, tokens, depth = load
    seq_pages = pages_for(depth + tokens)
    for state in runner.states:
        state[: count * seq_pages] = 0  # Untouched memory would all be one page, in the cache.
    spans = []
    rng = random.Random(0)
    for index in range(count):
        ids = rng.choices(range(runner.spec.vocab_size), k=tokens)
        pages = range(index * seq_pages, (index + 1) * seq_pages)
        span = Span.plain(ids, depth, runner.groups, pages, index)
        tables = [
            table if group.recurrent else [page % group.size for page in table]
            for table, group in zip(span.tables, runner.groups, strict=True)
        ]
        spans.append(span._replace(tables=tables, outputs=1))
    picks = [Draw(SamplingParams(temperature=0), 0, 0, ())] * count
    adapters = [model.adapter_weights] * count
    inputs = runner.adapters.inputs(spans, adapters) if runner.adapters else None

    def step() -> float:
        start = time.perf_counter()
        runner.run(spans, picks, inputs)
        return 1e3 * (time.perf_counter() - start)

    step()
    return step


def _replayed(rounds: list[list[np.ndarray]], threads: int) -> list[float]:
    """Each operation's milliseconds, from each task's median."""
    medians = (np.median(times, axis=0).tolist() for times in zip(*rounds, strict=True))
    charges = Charges.of(threads)
    return [(counting + replay(tasks, threads, charges)) / 1e6 for counting, *tasks in medians]
