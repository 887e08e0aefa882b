"""Runs each workload in turn with the machine's limits, and sums the rounds up."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from cpuinfer.bench.machine import FMA, Machine, Rates, instruction
from cpuinfer.bench.workloads import Workloads
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.loading.registry import ChatModel
from cpuinfer.model.blocks.paged import KeysCost
from cpuinfer.model.cost import Cost, Load
from cpuinfer.model.weights.projection import ProductCost

STEPS = 16
SHORT = 8
_BANDWIDTH = "bandwidth"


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
    model: ChatModel, cells: list[Cell], rounds: int, advance: Callable[[float], None]
) -> None:
    runner = model.runner
    workloads = Workloads(model)
    machine = Machine(runner.pool, filter(None, map(_method, runner.costs)))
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


def _method(cost: Cost) -> Method | None:
    return cost.method if isinstance(cost, ProductCost | KeysCost) else None


def _limits(costs: Iterable[Cost], load: Load, rates: Rates) -> dict[str, float]:
    """The least seconds that memory needs, and that each instruction does."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for cost in costs:
        work = cost.work(load)
        name = instruction(method) if (method := _method(cost)) else FMA
        seconds[_BANDWIDTH] += work.bytes / rates.bytes
        seconds[name] += work.flops / rates.flops[name]
    return seconds


def _least_seconds(costs: Iterable[Cost], load: Load, rates: Rates) -> float:
    """The least time of a step: memory overlaps with instructions, whose times add up."""
    limits = _limits(costs, load, rates)
    return max(limits.pop(_BANDWIDTH, 0), sum(limits.values()))


def summary(model: ChatModel, cell: Cell) -> dict[str, Any]:
    """Sum up a cell with medians over its rounds. On several ranks, the limits are rank 0's."""
    costs = model.runner.costs
    load = cell.load
    tokens = load.sequences * load.tokens
    speeds, measured = zip(*cell.rounds, strict=True)
    flops = {name: median(sample.flops[name] for sample in measured) for name in measured[0].flops}
    rates = Rates(median(sample.bytes for sample in measured), flops)
    least = _least_seconds(costs, load, rates)
    limits = _limits(costs, load, rates)
    bound = _BANDWIDTH if limits.pop(_BANDWIDTH) == least else max(limits, key=limits.__getitem__)
    return {
        "workload": cell.name,
        "tokens_per_second": median(speeds),
        "slowest": min(speeds),
        "fastest": max(speeds),
        "limit": tokens / least,
        "bound_by": "FMA" if bound == FMA else bound,
        "share_of_limit": median(
            speed * _least_seconds(costs, load, sample) / tokens for speed, sample in cell.rounds
        ),
        "gb_per_second": rates.bytes / 1e9,
        "gflop_per_second": flops[FMA] / 1e9,
        "gop_per_second": {name: rate / 1e9 for name, rate in flops.items() if name != FMA},
        "kernels": [
            {
                "name": name,
                "ms": 1e3 * seconds,
                "limit_ms": 1e3 * _least_seconds((c for c in costs if c.name == name), load, rates),
            }
            for name, seconds in sorted(cell.seconds.items(), key=lambda item: -item[1])
        ],
    }
