"""The lines that a start prints: a summary, which `quiet` hides, and notes, which it does not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cpuinfer.checkpoint.config.generation_config import sampling_notices
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.simd import target
from cpuinfer.loading.registry import ChatModel, ModelRegistry, Role
from cpuinfer.loading.resolve import ResolvedModel, ResolvedModels
from cpuinfer.model.checks.autotune import faster_dtypes, has_faster_dot
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.run.sizing import size_text
from cpuinfer.model.weights.projection import formats_of
from cpuinfer.mpi.host.topology import format_list
from cpuinfer.mpi.world import Placement, World
from cpuinfer.terminal import notice

# How the type that stands in for each of vLLM's KV cache types differs from it.
_KV_DIFFERENCES = {
    "bf16": "which is as small and has three more bits of precision",
    "fp8": "with a scale per token and head",
}
_LONG_PROMPTS = (2048, 4096, 8192, 16384, 32768)
# Of a prompt's middle token, beside its first. From here on attention shows.
_ATTENDING_COST = 1.15


class RankSummary(NamedTuple):
    """What each rank sends rank 0 to print."""

    line: str
    warnings: Sequence[str]


def describe_rank(
    models: ResolvedModels, runners: dict[Role, Runner], world: World, placement: Placement
) -> RankSummary:
    main = runners[models.main.role]
    threads = "1 thread" if main.threads == 1 else f"{main.threads} threads"
    cores = format_list(placement.cores if placement.pinned else placement.cpus)
    node = "" if placement.node is None else f", node {placement.node}"
    weights = sum(runners[model.role].weight_bytes for model in models.all)
    line = (
        f"Rank {world.rank} on {placement.host}: {target.instruction_set().upper()} "
        f"({target.cpu_name()}), {threads} on cores {cores}{node}; "
        f"weights {size_text(weights)}, KV cache up to {size_text(main.state_bytes)}"
    )
    return RankSummary(line, placement.warnings)


def print_summary(
    models: ResolvedModels, registry: ModelRegistry, ranks: Sequence[RankSummary]
) -> None:
    lines = [_model_line(model, registry) for model in models.all]
    lines += [rank.line for rank in ranks]
    if registry.world.size > 1:
        lines.append(registry.world.transport)
    if registry.generator:
        lines += _generator_lines(registry.generator)
    lines += [f"Adapter {name}: {each.fingerprint}" for name, each in registry.adapters.items()]
    for line in lines:
        notice(line)


def print_notes(
    models: ResolvedModels, registry: ModelRegistry, ranks: Sequence[RankSummary]
) -> None:
    notes = [warning for rank in ranks for warning in rank.warnings]
    notes += [note for model in models.all for note in model.checkpoint.notices]
    notes += models.main.components.notices
    if registry.generator:
        notes += _generator_notes(registry.generator)
    config = models.main.config
    if any(model.flag is None and model.role != "vision" for model in models.others):
        notes.append(f"{config.model} is loaded to generate and to embed; --runner picks one")
    if config.auto_truncate and not registry.encoders:
        notes.append("--auto-truncate is for embedders and rerankers; a prompt is never cut")
    for note in dict.fromkeys(notes):
        notice(f"Note: {note}")


def _model_line(model: ResolvedModel, registry: ModelRegistry) -> str:
    checkpoint = model.checkpoint
    if model.role == "vision":
        source = checkpoint.folder.name if checkpoint.folder.is_file() else model.config.model
        return f"{source}: a vision tower, {model.dtype} weights"
    weights = " and ".join(filter(None, (checkpoint.quantization, model.dtype)))
    if model.role == "generator":
        use = f"{model.kv_cache_dtype} KV cache, {registry.get_generator().fingerprint}"
    else:
        (encoder,) = registry.get_encoders(model.role)
        use = f"{model.role} of up to {encoder.limit} tokens, {encoder.fingerprint}"
    return f"{model.config.model}: {checkpoint.architecture}, {weights} weights, {use}"


def _generator_lines(model: ChatModel) -> Iterator[str]:
    runner = model.runner
    if model.adapter:
        yield f"With the adapter {model.adapter.source}"
    if model.draft:
        yield f"Drafts from {model.config.draft_model}, in int8"
    elif runner.head:
        yield f"Drafts from {model.config.draft_model or 'its own draft head'}"
    pool = runner.pages * PAGE_TOKENS
    slots = "".join(f"; {group.size} recurrent slots" for group in runner.groups if group.recurrent)
    yield f"Context {runner.context_length} tokens; KV pool {pool} tokens{slots}"
    if faster := faster_dtypes(model.dtype, formats_of(runner.costs)):
        yield f"Tip: --dtype {' or '.join(faster)} should read prompts much faster on this CPU"
    if model.kv_cache_dtype != "int8-dot" and has_faster_dot("w8a8"):
        lengths = (length for length in _LONG_PROMPTS if length <= runner.context_length)
        if length := next((n for n in lengths if runner.cost(n // 2, 1) > _ATTENDING_COST), 0):
            yield f"Tip: --kv-cache-dtype int8-dot should read prompts of {length}+ tokens faster"


def _generator_notes(model: ChatModel) -> Iterator[str]:
    yield from sampling_notices(model.sampling_defaults)
    yield from model.template.notices
    asked = model.config.kv_cache_dtype
    if asked != model.kv_cache_dtype:
        yield f"--kv-cache-dtype {asked} selects {model.kv_cache_dtype}, {_KV_DIFFERENCES[asked]}"
    full, served = model.checkpoint.context_length, model.runner.context_length
    if not model.config.max_model_len and served < full:
        yield f"the context is lowered from {full} to {served} tokens, to fit the KV pool"
