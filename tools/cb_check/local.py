"""The checks that load a model in this process."""

import argparse
import secrets
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cpuinfer.cb_check import record, reference
from cpuinfer.cb_check.cases import Cases
from cpuinfer.cb_check.fuzz import fuzz
from cpuinfer.cb_check.report import Report
from cpuinfer.cb_check.results import Result
from cpuinfer.cb_check.rig import Rig
from cpuinfer.cb_check.scenarios import SCENARIOS, demonstration
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.simd.target import cpu_name, instruction_set
from cpuinfer.mpi.world import World
from cpuinfer.startup import Loaded, start
from cpuinfer.terminal import progress


def check_model(
    arguments: argparse.Namespace,
    config: EngineConfig,
    prompts: Sequence[str],
    flags: Sequence[str],
    world: World,
    report: Report,
) -> None:
    """Collective; only rank 0 fills `report`. `flags` name the model and the prompts."""
    recorded = None
    with world.together():
        if world.rank == 0:
            recorded = _prepare(arguments)
    if recorded := world.share(recorded)[0]:
        config = _as_recorded(config, recorded, arguments)
    # Scenarios set their own limits, so the runner needs room for them whatever the flags say.
    usual = EngineConfig()
    roomy = replace(
        config,
        max_num_seqs=max(config.max_num_seqs, usual.max_num_seqs),
        max_num_batched_tokens=max(config.step_tokens, usual.step_tokens),
    )
    with start(roomy, world, quiet=report.as_json) as loaded:
        if loaded is None:
            return
        settings, context = _settings(loaded), loaded.engine.max_model_len
        identity = (loaded.fingerprint, loaded.fingerprint_parts)
        if recorded:
            record.check_parts(recorded, *identity)
        rig = Rig(loaded.runner, loaded.draft, config, loaded.engine.eos_ids)
        cases = Cases(loaded.tokenizer, context, arguments.input, prompts)

        report.settings(settings)
        report.input(arguments.input, cases.input.prompt)
        result, answers = demonstration(rig, cases)
        report.results.append(result)
        for answer in answers:
            report.generated(answer, loaded.tokenizer.decode(answer))

        checks: list[Callable[[], Result]] = []
        if recorded:
            checks.append(partial(record.verify, rig, recorded, *identity))
        if arguments.fuzz:
            first = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
            command = ["cb_check", *flags, *(["-tp", str(world.size)] if world.size > 1 else [])]
            seeds = range(first, first + arguments.fuzz)
            checks += [partial(_fuzz, rig, cases, seed, command) for seed in seeds]
        if not (checks or arguments.record or arguments.reference):
            checks = [partial(scenario, rig, cases) for scenario in SCENARIOS]
        with progress("Checking", len(checks), enabled=bool(checks) and not report.as_json) as tick:
            for check in checks:
                report.results.append(check())
                tick(1)

        if arguments.record and not report.failed:
            made = record.make_record(rig, cases, settings, loaded)
            record.write_record(made, arguments.record)
            evidence = f"{len(made.sequences)} sequences written to {arguments.record}"
            report.results.append(Result("record", "measured", evidence))
        if not arguments.reference:
            return
        case = reference.reference_case(cases, context)
        folder, logits = loaded.checkpoint.folder, rig.logits(case)
    # The other ranks have left by now, so none is kept waiting.
    report.results.append(reference.compare_with_transformers(folder, case, logits))


def _prepare(arguments: argparse.Namespace) -> record.Record | None:
    """Find the faults that need no model; return the record to verify, if any."""
    if arguments.record:
        record.check_destination(arguments.record)
    if arguments.reference:
        reference.require_libraries()
    if not arguments.verify:
        return None
    recorded = record.read_record(arguments.verify)
    if recorded.model is None and "model" not in arguments:
        raise CpuinferError(f"{arguments.verify} was made from a folder; name it with --model.")
    return recorded


def _as_recorded(
    config: EngineConfig, recorded: record.Record, arguments: argparse.Namespace
) -> EngineConfig:
    """The record supplies the settings that no flag gave."""
    supplied = {name: getattr(recorded, name) for name in ("model", "dtype", "kv_cache_dtype")}
    if getattr(arguments, "model", recorded.model) == recorded.model:
        supplied["revision"] = recorded.commit
    return replace(config, **{name: supplied[name] for name in supplied if name not in arguments})


def _settings(loaded: Loaded) -> dict[str, Any]:
    return {
        "model": loaded.config.model,
        "tokenizer": loaded.config.tokenizer or loaded.config.model,
        "dtype": loaded.dtype,
        "kv_cache_dtype": loaded.kv_cache_dtype,
        "fingerprint": loaded.fingerprint,
        "target": cpu_name(),
        "instruction_set": instruction_set(),
        "ranks": loaded.world.size,
        "threads": loaded.runner.threads,
    }


def _fuzz(rig: Rig, cases: Cases, seed: int, command: list[str]) -> Result:
    repeat = shlex.join([*command, "--fuzz", "1", "--seed", str(seed)])
    return replace(fuzz(rig, cases, seed), repeat=repeat)
