"""`cpuinfer bench`."""

import argparse
import json
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from cpuinfer.cli.flags import add_positional_model, add_settings, read_settings
from cpuinfer.cli.running import add_rank_flags
from cpuinfer.config import EngineConfig, setting
from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.world import World
from cpuinfer.terminal import notice, progress


@dataclass(frozen=True)
class BenchConfig(EngineConfig):
    rounds: int = setting(3, "How often each workload runs; medians are shown.", minimum=1)
    prefill: int = setting(512, "The length of the prompt; 0 skips it.", minimum=0)
    batches: tuple[int, ...] = setting((1, 4, 16), "The batch sizes to decode at.")
    depth: int = setting(2048, "The length of the long context; 0 skips it.", minimum=0)
    profile: bool = setting(False, "Show each kernel's time beside its limit.")
    json: bool = setting(False, "Print JSON in place of tables.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_positional_model(parser)
    add_settings(parser, BenchConfig, skip={"speculate", "draft_model", "chat_template", "seed"})
    add_rank_flags(parser)


def run(arguments: argparse.Namespace, world: World) -> int:
    from cpuinfer.bench.report import STEPS, measure, standard_cells, summary
    from cpuinfer.startup import start

    config = replace(read_settings(arguments, BenchConfig), speculate="off")
    if not all(
        0 < batch <= min(config.max_num_seqs, config.step_tokens) for batch in config.batches
    ):
        raise CpuinferError(
            "--batches must be from 1 to --max-num-seqs and --max-num-batched-tokens"
        )
    with start(config, world) as loaded:
        if loaded is None:
            return 0
        cells = []
        for cell in standard_cells(config.prefill, config.batches, config.depth):
            if cell.load.depth + cell.load.tokens + 2 * STEPS > loaded.runner.context_length:
                notice(f"Skipping {cell.name}: the context is too short.")
            else:
                cells.append(cell)
        with progress("Measuring", config.rounds * len(cells)) as advance:
            measure(loaded, cells, config.rounds, advance)
        results = [summary(loaded, cell) for cell in cells]
    if config.json:
        print(json.dumps(results, indent=2))
    elif results:
        print("\n".join(_table(results) + (_profile(results) if config.profile else [])))
    return 0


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
