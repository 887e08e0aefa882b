"""Runs each workload in turn with the machine's limits, and sums the rounds up."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from statistics import median
from typing import Any

from cpuinfer.bench.machine import Machine, Rates
from cpuinfer.bench.workloads import Workloads
from cpuinfer.model.cost import Load, Work
from cpuinfer.startup import Loaded

STEPS = 16
SHORT = 8


@dataclass
class Cell:
    name: str
    load: Load
    rounds: list[tuple[float, Rates]] = field(default_factory=list)  # Tokens/s, and the limits.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


def standard_cells(prompt: int, batches: Sequence[int], depth: int) -> list[Cell]:
    cells = [Cell(f"prefill {prompt}", Load(1, prompt, 0))] if prompt else []
    cells += [Cell(f"decode x{batch}", Load(batch, 1, SHORT)) for batch in batches]
    return cells + ([Cell(f"decode x1 at {depth}", Load(1, 1, depth))] if depth else [])


def measure(
    loaded: Loaded, cells: list[Cell], rounds: int, advance: Callable[[float], None]
) -> None:
    runner, workloads = loaded.runner, Workloads(loaded)
    machine = Machine(runner.pool)
    runner.pool.profiling = True
    workloads.decode(1, SHORT, 2)
    for _ in range(rounds):
        for cell in cells:
            sequences, tokens, depth = cell.load
            rate = workloads.decode(sequences, depth, STEPS) if depth else workloads.prefill(tokens)
            cell.rounds.append((rate, machine.measure()))
            spent = runner.plan.entries["nanoseconds"] / 1e9 / (STEPS if depth else 1) / rounds
            for cost, seconds in zip(runner.costs, spent, strict=True):
                cell.seconds[cost.name] += seconds
            cell.seconds["Python"] += sequences * tokens / rate / rounds - spent.sum()
            advance(1)


def _seconds(work: Work, rates: Rates) -> float:
    return max(work.bytes / rates.bytes, work.flops / rates.flops)


def summary(loaded: Loaded, cell: Cell) -> dict[str, Any]:
    """Medians over rounds. Under mpirun the limits are rank 0's: its work on its cores."""
    kernels: defaultdict[str, Work] = defaultdict(Work)
    for cost in loaded.runner.costs:
        kernels[cost.name] = kernels[cost.name].plus(cost.work(cell.load))
    whole, tokens = reduce(Work.plus, kernels.values()), cell.load.sequences * cell.load.tokens
    speeds = [speed for speed, _ in cell.rounds]
    rates = Rates(
        *(median(values) for values in zip(*(own for _, own in cell.rounds), strict=True))
    )
    return {
        "workload": cell.name,
        "tokens_per_second": median(speeds),
        "slowest": min(speeds),
        "fastest": max(speeds),
        "limit": tokens / _seconds(whole, rates),
        "bound_by": "bandwidth" if whole.bytes / rates.bytes > whole.flops / rates.flops else "FMA",
        "share_of_limit": median(
            speed * _seconds(whole, own) / tokens for speed, own in cell.rounds
        ),
        "gb_per_second": rates.bytes / 1e9,
        "gflop_per_second": rates.flops / 1e9,
        "kernels": [
            {"name": name, "ms": 1e3 * seconds, "limit_ms": 1e3 * _seconds(kernels[name], rates)}
            for name, seconds in sorted(cell.seconds.items(), key=lambda item: -item[1])
        ],
    }
