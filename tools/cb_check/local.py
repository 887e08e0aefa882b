"""The checks that load a model in this process."""

import argparse
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from cpuinfer.cb_check import record, reference
from cpuinfer.cb_check.cases import Cases
from cpuinfer.cb_check.encoders import EncoderRig
from cpuinfer.cb_check.fuzz import fuzz
from cpuinfer.cb_check.report import Report
from cpuinfer.cb_check.results import Result, Trace
from cpuinfer.cb_check.rig import Rig
from cpuinfer.cb_check.scenarios import SCENARIOS, demonstration
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.simd.target import cpu_name, instruction_set
from cpuinfer.loading.registry import ChatModel, ModelRegistry
from cpuinfer.loading.start import start_models
from cpuinfer.mpi.world import World
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.terminal import progress


def check_model(
    arguments: argparse.Namespace,
    config: EngineConfig,
    prompts: Sequence[str],
    flags: Sequence[str],
    world: World,
    report: Report,
) -> None:
    """Load the model on every rank, and run the checks that `arguments` ask for.

    Only rank 0 fills `report`. `flags` name the model and the prompts.
    """
    recorded = None
    with world.together():
        if world.rank == 0:
            recorded = _prepare(arguments)
    if recorded := world.share(recorded)[0]:
        config = _as_recorded(config, recorded, arguments)
    # Scenarios set their own limits, so the runner needs room for them whatever the flags say.
    sequences, tokens = map(max, config.batch_limits(), EngineConfig().batch_limits())
    roomy = replace(config, max_num_seqs=sequences, max_num_batched_tokens=tokens)
    with start_models(roomy, world, quiet=report.as_json) as models:
        if models is None:
            return
        model = models.main
        settings = _settings(roomy, models)
        if recorded and isinstance(recorded, record.EncoderRecord) != isinstance(model, Encoder):
            raise CpuinferError(f"{arguments.verify} is of another kind of model; see --runner.")
        report.settings(settings)
        if isinstance(model, Encoder):
            subject = _encoder(model, arguments, prompts, report)
        else:
            subject = _generator(model, models.adapters, config, arguments, prompts, report)

        checks: list[Callable[[], Result | list[Result]]] = []
        if recorded:
            checks.append(partial(record.verify, subject.replay, recorded, model))
        if arguments.fuzz:
            first = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
            command = ["cb_check", *flags, *(["-tp", str(world.size)] if world.size > 1 else [])]
            seeds = range(first, first + arguments.fuzz)
            checks += [partial(_fuzz, subject, seed, command) for seed in seeds]
        if not (checks or arguments.record or arguments.reference):
            others = [encoder for encoder in models.encoders if encoder is not model]
            checks = [*subject.scenarios, *(partial(_beside, other, prompts) for other in others)]
        with progress("Checking", len(checks), enabled=bool(checks) and not report.as_json) as tick:
            for check in checks:
                found = check()
                report.results += found if isinstance(found, list) else [found]
                tick(1)

        if arguments.record and not report.failed:
            made = record.make_record(subject.recorded(), settings, config, model)
            record.write_record(made, arguments.record)
            evidence = f"{len(made.sequences)} sequences written to {arguments.record}"
            report.results.append(Result("record", "measured", evidence))
        if not arguments.reference:
            return
        compare = subject.against_transformers()
    # The other ranks have left by now, so none is kept waiting.
    report.results.append(compare())


class _Subject(NamedTuple):
    """What each mode does with the main model."""

    scenarios: Sequence[Callable[[], Result | list[Result]]]
    fuzz: Callable[[int], Result]
    recorded: Callable[[], list[dict]]
    replay: Callable[[Any], list[Trace]]
    against_transformers: Callable[[], Callable[[], Result]]


def _generator(
    model: ChatModel,
    adapted: Mapping[str, ChatModel],
    config: EngineConfig,
    arguments: argparse.Namespace,
    prompts: Sequence[str],
    report: Report,
) -> _Subject:
    context = model.engine.max_model_len
    served = {name: each.adapter.weights for name, each in adapted.items() if each.adapter}
    eos_ids = model.engine.eos_ids
    rig = Rig(
        model.runner, model.draft, config, eos_ids, model.vision, model.adapter_weights, served
    )
    cases = Cases(model.tokenizer, context, arguments.input, prompts)
    report.input(arguments.input, cases.input.prompt)
    result, answers = demonstration(rig, cases)
    report.results.append(result)
    for answer in answers:
        report.generated(answer, model.tokenizer.decode(answer))

    def against_transformers() -> Callable[[], Result]:
        if model.checkpoint.folder.is_file():
            raise CpuinferError("a GGUF file cannot be compared with transformers")
        if model.adapter:
            raise CpuinferError("--reference cannot compare a model with an adapter; name its base")
        case = reference.reference_case(cases, context)
        folder = model.checkpoint.folder
        return partial(reference.compare_with_transformers, folder, case, rig.logits(case))

    return _Subject(
        [partial(scenario, rig, cases) for scenario in SCENARIOS],
        partial(fuzz, rig, cases),
        partial(record.recorded_sequences, rig, cases),
        lambda recorded: rig.together([sequence.case() for sequence in recorded.sequences]),
        against_transformers,
    )


def _encoder(
    encoder: Encoder, arguments: argparse.Namespace, prompts: Sequence[str], report: Report
) -> _Subject:
    def against_transformers() -> NoReturn:
        raise CpuinferError("--reference compares logits, so it needs a model that generates.")

    rig = EncoderRig(encoder, [arguments.input, *prompts])
    report.input(arguments.input, rig.inputs[0].tokens)
    report.results.append(rig.copies())
    return _Subject([rig.scenarios], rig.fuzz, rig.recorded, rig.replay, against_transformers)


def _beside(encoder: Encoder, prompts: Sequence[str]) -> list[Result]:
    results = EncoderRig(encoder, prompts).scenarios()
    return [replace(result, scenario=f"{encoder.role}, {result.scenario}") for result in results]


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
    """Take from the record the settings that no flag gave, or that one left to `auto`."""
    settings = ("model", "dtype", "kv_cache_dtype", "hf_overrides", "max_model_len")
    supplied = {name: getattr(recorded, name) for name in settings}
    supplied["runner"] = "pooling" if isinstance(recorded, record.EncoderRecord) else "generate"
    if isinstance(recorded.sequences[-1], record.Recorded) and recorded.sequences[-1].adapter:
        supplied["enable_lora"] = True
    if getattr(arguments, "model", recorded.model) == recorded.model:
        supplied["revision"] = recorded.commit
    unset = [name for name in supplied if getattr(arguments, name, "auto") == "auto"]
    return replace(config, **{name: supplied[name] for name in unset})


def _settings(config: EngineConfig, models: ModelRegistry) -> dict[str, Any]:
    model = models.main
    return {
        "model": config.model,
        "tokenizer": config.tokenizer or config.model,
        "dtype": model.fingerprint_parts["dtype"],
        "kv_cache_dtype": model.fingerprint_parts["kv_cache_dtype"],
        "fingerprint": model.fingerprint,
        "target": cpu_name(),
        "instruction_set": instruction_set(),
        "ranks": models.world.size,
        "threads": model.runner.threads,
    }


def _fuzz(subject: _Subject, seed: int, command: list[str]) -> Result:
    repeat = shlex.join([*command, "--fuzz", "1", "--seed", str(seed)])
    return replace(subject.fuzz(seed), repeat=repeat)
