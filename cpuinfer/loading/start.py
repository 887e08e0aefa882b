"""From settings to loaded models, on every rank."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from cpuinfer.checkpoint.config.generation_config import sampling_defaults, sampling_notices
from cpuinfer.checkpoint.encoders.pipeline import PoolingConfig
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.engine.encoding import EncodingQueue
from cpuinfer.engine.engine import Engine
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.simd import target
from cpuinfer.loading.build import RunnerBuilder
from cpuinfer.loading.fingerprint import Numerics, encoder_parts, fingerprint_of, generator_parts
from cpuinfer.loading.registry import ChatModel, ModelRegistry
from cpuinfer.loading.resolve import (
    KV_STAND_INS,
    ResolvedModel,
    identifying,
    open_draft,
    open_models,
    open_tokenizer,
)
from cpuinfer.model.checks.autotune import faster_dtypes
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.run.sizing import size_text
from cpuinfer.model.weights.projection import formats_of
from cpuinfer.mpi.host.topology import format_list
from cpuinfer.mpi.world import Placement, World
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.terminal import notice
from cpuinfer.text.chat.template import load_template
from cpuinfer.text.tokenizer.encoder_tokenizer import EncoderTokenizer


@contextmanager
def start(config: EngineConfig, world: World, *, quiet: bool = False) -> Iterator[ChatModel | None]:
    """As `start_models`, for a caller that only generates."""
    config = replace(config, runner="generate", embedding_model=None, rerank_model=None)
    with start_models(config, world, quiet=quiet) as models:
        yield models.generator if models else None


@contextmanager
def start_models(
    config: EngineConfig,
    world: World,
    *,
    quiet: bool = False,
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[ModelRegistry | None]:
    """Collective. Rank 0 gets the models; the others run its steps until it leaves, then None.

    `meanwhile` runs on another thread while the weights load.
    """
    quiet = quiet or world.rank > 0
    with ExitStack() as stack:
        with world.together():
            placement, opened = _open(config, world, quiet)
            runners, loaded = _build(
                opened, world, placement, quiet, stack, lambda own: own.load(meanwhile)
            )
            ranks = world.share((_rank_line(runners, world, placement), placement.warnings))
        if world.rank > 0:
            runners[0].follow(*runners)
            yield None
            return

        stack.callback(world.dismiss)
        generator = loaded[-1] if isinstance(loaded[-1], ChatModel) else None
        models = ModelRegistry(world, generator, tuple(e for e in loaded if isinstance(e, Encoder)))
        notes = [warning for _, own in ranks for warning in own]
        notes += [note for own in opened for note in own.checkpoint.notices]
        rank_lines = [line for line, _ in ranks] + [world.transport] * (world.size > 1)
        for line in [] if quiet else _summary(opened, loaded, rank_lines):
            notice(line)
        for line in dict.fromkeys([*notes, *(_notices(models) if generator else ())]):
            notice(f"Note: {line}")
        yield models


def pull(config: EngineConfig, world: World) -> None:
    """Collective. Does all of a start that the caches keep, and loads no weights."""
    quiet = world.rank > 0
    with ExitStack() as stack, world.together():
        placement, opened = _open(config, world, quiet)
        # A larger machine may serve it, and the same kernels do for any size.
        small: dict[str, Any] = {"max_model_len": None, "kv_cache_tokens": PAGE_TOKENS}
        opened = [own._replace(config=replace(own.config, **small)) for own in opened]
        _build(opened, world, replace(placement, memory=sys.maxsize), quiet, stack, lambda _: None)


def _open(config: EngineConfig, world: World, quiet: bool) -> tuple[Placement, list[ResolvedModel]]:
    target.instruction_set()
    return world.place(config.threads), open_models(config, world, quiet)


def _build(
    opened: list[ResolvedModel],
    world: World,
    placement: Placement,
    quiet: bool,
    stack: ExitStack,
    load: Callable[[RunnerBuilder], None],
) -> tuple[list[Runner], list[ChatModel | Encoder]]:
    """Every rank gets a runner for each model, and rank 0 the models too."""
    with _no_collections(), identifying(opened, world, len(placement.cores), quiet) as identify:
        # Whatever can be refused is, before kernels compile and weights load.
        texts = [_read_text(own, world, quiet) for own in opened if world.rank == 0]
        assembly = stack.enter_context(closing(RunnerBuilder(placement, quiet)))
        runners = [
            assembly.add(own.checkpoint, own.config, own.dtype, own.kv_cache_dtype, world)
            for own in opened
        ]
        draft = None
        if texts and texts[-1].draft:  # It runs on rank 0 alone, and decides no bit.
            sizes = replace(opened[-1].config, max_model_len=None, kv_cache_tokens=None)
            draft = assembly.add(texts[-1].draft, sizes, "int8", "fp16", World.solo())
        load(assembly)
        parts = zip(texts, runners, identify(), strict=False)
        return runners, [text.finish(runner, numerics, draft) for text, runner, numerics in parts]


@contextmanager
def _no_collections() -> Iterator[None]:
    """They would find little, and take a tenth of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Text(NamedTuple):
    """What rank 0 has read for a model, besides its weights."""

    finish: Callable[
        [Runner, Numerics, Runner | None], ChatModel | Encoder
    ]  # The last is a draft's.
    draft: Checkpoint | None = None


def _read_text(opened: ResolvedModel, world: World, quiet: bool) -> _Text:
    pooling_config = opened.checkpoint.pooling_config
    return _encoder(opened, pooling_config) if pooling_config else _generator(opened, world, quiet)


def _encoder(opened: ResolvedModel, pooling_config: PoolingConfig) -> _Text:
    name, checkpoint = opened.config.model, opened.checkpoint
    tokenizer = EncoderTokenizer(
        checkpoint.folder, pooling_config.lowercase, checkpoint.spec.vocab_size
    )

    def finish(runner: Runner, numerics: Numerics, _draft: Runner | None) -> Encoder:
        parts = numerics.parts() | encoder_parts(
            tokenizer, pooling_config, checkpoint.context_length
        )
        queue, fingerprint = EncodingQueue(runner), fingerprint_of(parts)
        return Encoder(
            name, checkpoint, runner, queue, tokenizer, pooling_config, fingerprint, parts
        )

    return _Text(finish)


def _generator(opened: ResolvedModel, world: World, quiet: bool) -> _Text:
    config, checkpoint = opened.config, opened.checkpoint
    defaults = sampling_defaults(checkpoint.folder, config)
    tokenizer = open_tokenizer(config, quiet, checkpoint.folder, checkpoint.spec.vocab_size)
    eos_ids = checkpoint.eos_ids | ({tokenizer.eos_id} if tokenizer.eos_id is not None else set())
    template = load_template(
        tokenizer,
        config.chat_template,
        eos_ids=eos_ids,
        default_kwargs=config.default_chat_template_kwargs,
        reasoning_parser=config.reasoning_parser,
        tool_call_parser=config.tool_call_parser,
    )

    def finish(runner: Runner, numerics: Numerics, draft: Runner | None) -> ChatModel:
        parts = numerics.parts() | generator_parts(config, tokenizer, template, eos_ids, defaults)
        sized = replace(
            config,
            max_num_seqs=runner.max_sequences,
            max_num_batched_tokens=config.max_num_batched_tokens or runner.max_rows,
        )
        return ChatModel(
            config=sized,
            world=world,
            checkpoint=checkpoint,
            dtype=numerics.dtype,
            kv_cache_dtype=numerics.kv_cache_dtype,
            runner=runner,
            draft=draft,
            engine=Engine(runner, sized, eos_ids, draft=draft),
            tokenizer=tokenizer,
            template=template,
            sampling_defaults=defaults,
            fingerprint=fingerprint_of(parts),
            fingerprint_parts=parts,
        )

    return _Text(finish, open_draft(config, tokenizer, quiet))


def _rank_line(runners: list[Runner], world: World, placement: Placement) -> str:
    cores = format_list(placement.cores if placement.pinned else placement.cpus)
    node = "" if placement.node is None else f", node {placement.node}"
    threads, weights = runners[0].threads, sum(runner.weight_bytes for runner in runners)
    return (
        f"Rank {world.rank} on {placement.host}: {target.instruction_set().upper()} "
        f"({target.cpu_name()}), {threads} thread{'s' * (threads > 1)} on cores {cores}{node}; "
        f"weights {size_text(weights)}, KV cache up to {size_text(runners[-1].state_bytes)}"
    )


def _summary(
    opened: list[ResolvedModel], loaded: list[ChatModel | Encoder], rank_lines: list[str]
) -> Iterator[str]:
    for (config, checkpoint, dtype, kv_dtype), model in zip(opened, loaded, strict=True):
        weights = " and ".join(filter(None, (checkpoint.quantization, dtype)))
        use = f"{kv_dtype} KV cache"
        if isinstance(model, Encoder):
            use = f"{model.kind} of up to {model.limit} tokens"
        about = f"{checkpoint.architecture}, {weights} weights, {use}, {model.fingerprint}"
        yield f"{config.model}: {about}"
    yield from rank_lines
    if isinstance(model, ChatModel):
        if model.draft:
            yield f"Drafts from {config.draft_model}, in int8"
        pool = model.runner.pages * PAGE_TOKENS
        slots = "".join(f"; {g.size} recurrent slots" for g in model.runner.groups if g.recurrent)
        yield f"Context {model.runner.context_length} tokens; KV pool {pool} tokens{slots}"
        if faster := faster_dtypes(model.dtype, formats_of(model.runner.costs)):
            yield f"Tip: --dtype {' or '.join(faster)} should read prompts much faster on this CPU"


def _notices(models: ModelRegistry) -> Iterator[str]:
    loaded = models.get_generator()
    config, context = loaded.config, loaded.runner.context_length
    yield from sampling_notices(loaded.sampling_defaults)
    yield from loaded.template.notices
    if stand_in := KV_STAND_INS.get(config.kv_cache_dtype):
        yield f"--kv-cache-dtype {config.kv_cache_dtype} selects {', '.join(stand_in)}"
    if not config.max_model_len and context < loaded.checkpoint.context_length:
        yield (
            f"the context is lowered from {loaded.checkpoint.context_length} to {context} tokens, "
            "to fit the KV pool"
        )
    if any(encoder.name == config.model for encoder in models.encoders):
        yield f"{config.model} is loaded to generate and to embed; --runner picks one"
