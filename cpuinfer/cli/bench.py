"""`cpuinfer bench` measures tokens/s beside the machine's limits."""

import argparse
import json
from dataclasses import dataclass, replace
from statistics import median
from typing import TYPE_CHECKING, Any

from cpuinfer.cli.flags import add_positional_model, add_settings, read_settings
from cpuinfer.cli.running import add_rank_flags
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.world import World
from cpuinfer.settings import setting
from cpuinfer.terminal import notice, progress

if TYPE_CHECKING:
    from cpuinfer.loading.registry import ChatModel

_WORST_OPERATIONS = 5


@dataclass(frozen=True)
class BenchConfig(EngineConfig):
    rounds: int = setting(3, "How often each workload runs; medians are shown.", minimum=1)
    prefill: int = setting(512, "The length of the prompt; 0 skips it.", minimum=0)
    batches: tuple[int, ...] = setting((1, 4, 16), "The batch sizes to decode at.")
    depth: int = setting(2048, "The length of the long context; 0 skips it.", minimum=0)
    profile: bool = setting(False, "Show each kernel's time beside its limit.")
    simulate_threads: int | None = setting(
        None, "Time each task of a step here, and replay them on so many threads.", minimum=1
    )
    json: bool = setting(False, "Print JSON in place of tables.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_positional_model(parser)
    add_settings(parser, BenchConfig, skip={"speculate", "draft_model", "chat_template", "seed"})
    add_rank_flags(parser)


def run(arguments: argparse.Namespace, world: World) -> int:
    from cpuinfer.loading.start import start

    config = replace(read_settings(arguments, BenchConfig), speculate="off")
    if not all(0 < batch <= min(config.batch_limits()) for batch in config.batches):
        raise CpuinferError(
            "--batches must be from 1 to --max-num-seqs and --max-num-batched-tokens"
        )
    if config.simulate_threads and world.size > 1:
        raise CpuinferError("--simulate-threads simulates one rank; start only one")
    with start(config, world) as model:
        if model is None:
            return 0
        results = _simulate(model, config) if config.simulate_threads else _measure(model, config)
    if config.json:
        print(json.dumps(results, indent=2))
    elif results and config.simulate_threads:
        print("\n".join(_simulated(results)))
    elif results:
        print("\n".join(_table(results) + (_profile(results) if config.profile else [])))
    return 0


def _measure(model: "ChatModel", config: BenchConfig) -> list[dict[str, Any]]:
    from cpuinfer.bench.report import STEPS, measure, standard_cells, summary

    cells = []
    for cell in standard_cells(config.prefill, config.batches, config.depth):
        if cell.load.depth + cell.load.tokens + 2 * STEPS > model.runner.context_length:
            notice(f"Skipping {cell.name}: the context is too short.")
        else:
            cells.append(cell)
    with progress("Measuring", config.rounds * len(cells)) as advance:
        measure(model, cells, config.rounds, advance)
    return [summary(model, cell) for cell in cells]


def _simulate(model: "ChatModel", config: BenchConfig) -> list[dict[str, Any]]:
    from cpuinfer.bench.report import SHORT
    from cpuinfer.bench.simulation import fits, simulate, standard_loads

    runner = model.runner
    threads = config.simulate_threads or 1
    loads = standard_loads(config.prefill, config.batches, [SHORT, config.depth or SHORT])
    for name in [name for name, load in loads.items() if not fits(runner, load)]:
        notice(f"Skipping {name}: it does not fit one step, the context or the KV pool.")
        del loads[name]
    with progress("Timing tasks", config.rounds * len(loads)) as advance:
        return [
            {"workload": name, **simulate(model, load, threads, config.rounds, advance)}
            for name, load in loads.items()
        ]


def _simulated(results: list[dict[str, Any]]) -> list[str]:
    charges = ", ".join(f"{name} {ns:.0f}" for name, ns in results[0]["assumed_ns"].items())
    lines = [
        f"SIMULATED on {results[0]['simulated_threads']} threads, each as fast as one here: as if "
        "memory kept up, and without Python's time.",
        f"Assumed nanoseconds: {charges}.",
    ]
    for row in results:
        lines += [
            "",
            "{workload}: {simulated_efficiency:.0%} efficient, {simulated_ms:.2f} ms "
            "(simulated)".format(**row),
            "  Check on the {threads} here: {simulated_ms:.1f} ms simulated, {measured_ms:.1f} ms "
            "measured".format(**row["check"]),
        ]
        for name, spent, ideal in (
            operation.values() for operation in row["operations"][:_WORST_OPERATIONS]
        ):
            lost = (spent - ideal) / row["simulated_ms"]
            lines.append(f"  {name:<24}{spent:>9.3f} ms, not {ideal:.3f}: loses {lost:.1%}")
    return lines


def _table(results: list[dict[str, Any]]) -> list[str]:
    bandwidth, fma = (
        median(row[key] for row in results) for key in ("gb_per_second", "gflop_per_second")
    )
    others = "".join(
        f", {median(row['gop_per_second'][name] for row in results):.1f} GOP/s of {name}"
        for name in results[0]["gop_per_second"]
    )
    return [
        f"Limits of rank 0's cores: {bandwidth:.1f} GB/s, {fma:.1f} GFLOP/s{others}",
        f"{'Workload':<20}{'Tokens/s':>10}{'Range':>18}{'Limit':>10}  Reached",
        *(
            "{workload:<20}{tokens_per_second:>10.1f}{slowest:>9.1f} -{fastest:>7.1f}{limit:>10.1f}"
            "  {share_of_limit:.0%} of {bound_by}".format(**row)
            for row in results
        ),
    ]


def _profile(results: list[dict[str, Any]]) -> list[str]:
    lines = []
    for row in results:
        whole = sum(kernel["ms"] for kernel in row["kernels"])
        lines += ["", f"{row['workload']:<24}{'ms':>10}{'Share':>8}{'Limit ms':>10}{'Reached':>9}"]
        for name, spent, limit in (kernel.values() for kernel in row["kernels"]):
            reached = f"{limit:>10.2f}{limit / spent:>9.0%}" if limit else ""
            lines.append(f"{name:<24}{spent:>10.2f}{spent / whole:>8.1%}{reached}")
    return lines
