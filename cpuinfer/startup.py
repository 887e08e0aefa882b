"""From settings to a running engine, on every rank."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from cpuinfer.assembly import assemble
from cpuinfer.checkpoint.files.digests import file_digests
from cpuinfer.checkpoint.hub import locate
from cpuinfer.checkpoint.open import Checkpoint, open_checkpoint
from cpuinfer.checkpoint.sampling import sampling_defaults, sampling_notices
from cpuinfer.config import EngineConfig, flag_of
from cpuinfer.engine.engine import Engine
from cpuinfer.errors import CpuinferError
from cpuinfer.fingerprint import Fingerprint, Numerics
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target
from cpuinfer.model.runner import Runner
from cpuinfer.model.sizing import size_text
from cpuinfer.mpi.host.topology import format_list
from cpuinfer.mpi.world import Placement, World
from cpuinfer.terminal import notice
from cpuinfer.text.template import ChatTemplate, load_template
from cpuinfer.text.tokenizer import Tokenizer, load_tokenizer

T = TypeVar("T")

# Besides the model and its types, these shape every rank's buffers.
_SHARED_SETTINGS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")
# These change answers, and so the fingerprint.
_TEXT_SETTINGS = ("default_chat_template_kwargs", "reasoning_parser", "tool_call_parser")
# vLLM's types of KV cache, with the nearest here and how it differs.
_KV_STAND_INS = {
    "bf16": ("fp16", "which is as small and has three more bits of precision"),
    "fp8": ("int8", "with a scale per token and head"),
}


@dataclass(frozen=True)
class Loaded:
    config: EngineConfig
    world: World
    checkpoint: Checkpoint
    dtype: str
    kv_cache_dtype: str
    runner: Runner
    draft: Runner | None
    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate
    sampling_defaults: dict[str, Any]
    fingerprint: str
    fingerprint_parts: dict[str, str]


@contextmanager
def start(config: EngineConfig, world: World, *, quiet: bool = False) -> Iterator[Loaded | None]:
    """Collective. Rank 0 gets the engine; the others run its steps until it leaves, then None."""
    quiet = quiet or world.rank > 0
    with ExitStack() as stack:
        with world.together():
            target.instruction_set()
            placement = world.place(config.threads)
            checkpoint, files = _hosts_first(world, lambda: _open(config, world, quiet))
            stored = checkpoint.stored_dtype.replace("fp32", "fp16")
            dtype = stored if config.dtype == "auto" else config.dtype
            kv_dtype = _KV_STAND_INS.get(config.kv_cache_dtype, [config.kv_cache_dtype])[0]
            numerics = Numerics.of(checkpoint, files, dtype, kv_dtype)
            _check_agreement(world, config, numerics)
            if world.rank == 0:
                defaults = sampling_defaults(checkpoint.folder, config)
                tokenizer = _tokenizer(config, quiet, checkpoint.folder, checkpoint.spec.vocab_size)
                template = load_template(
                    tokenizer,
                    config.chat_template,
                    model_type=checkpoint.family,
                    default_kwargs=config.default_chat_template_kwargs,
                    reasoning_parser=config.reasoning_parser,
                    tool_call_parser=config.tool_call_parser,
                )
            pool = Pool(placement.cores, placement.pinned)
            stack.callback(pool.close)
            runner = assemble(checkpoint, config, dtype, kv_dtype, pool, world, placement, quiet)
            stack.callback(runner.close)
            draft = None
            if config.draft_model and world.rank == 0:
                left = replace(placement, memory=placement.memory - runner.most_bytes)
                draft = _draft(config, runner, tokenizer, left, quiet)
            ranks = world.share((_rank_line(runner, world, placement), placement.warnings))
        if world.rank > 0:
            runner.follow()
            yield None
            return

        stack.callback(world.dismiss)
        own_eos = frozenset() if tokenizer.eos_id is None else frozenset([tokenizer.eos_id])
        eos_ids = checkpoint.eos_ids | own_eos
        sources = (template.source, template.tool_source)
        extras = {name: getattr(config, name) for name in _TEXT_SETTINGS}
        extras["sampling_defaults"] = defaults
        fingerprint = Fingerprint(numerics, eos_ids, tokenizer.digest, sources, extras)
        loaded = Loaded(
            config=config,
            world=world,
            checkpoint=checkpoint,
            dtype=dtype,
            kv_cache_dtype=kv_dtype,
            runner=runner,
            draft=draft,
            engine=Engine(runner, config, eos_ids, draft=draft),
            tokenizer=tokenizer,
            template=template,
            sampling_defaults=defaults,
            fingerprint=str(fingerprint),
            fingerprint_parts=fingerprint.parts(),
        )
        warnings = [warning for _, own in ranks for warning in own]
        for line in [] if quiet else _summary(loaded, [line for line, _ in ranks]):
            notice(line)
        for line in dict.fromkeys([*warnings, *_notices(loaded)]):
            notice(f"Note: {line}")
        yield loaded


def _hosts_first(world: World, work: Callable[[], T]) -> T:
    """One rank of each host goes first, so that the others find its downloads and digests."""
    hosts = world.share(socket.gethostname())
    with world.together():
        results = [work()] if hosts.index(hosts[world.rank]) == world.rank else []
    return results[0] if results else work()


def _open(config: EngineConfig, world: World, quiet: bool) -> tuple[Checkpoint, list[str]]:
    folder = locate(
        config.model,
        revision=config.revision,
        download_dir=config.download_dir,
        quiet=quiet,
        overrides=config.hf_overrides,
        vet=None if world.rank else partial(_tokenizer, config, quiet),
    )
    checkpoint = open_checkpoint(
        folder,
        max_model_len=config.max_model_len,
        quantization=config.quantization,
        overrides=config.hf_overrides,
    )
    return checkpoint, file_digests(checkpoint.weight_files, quiet=quiet)


def _tokenizer(config: EngineConfig, quiet: bool, folder: Path, vocab_size: int) -> Tokenizer:
    path, name = folder, config.tokenizer
    if name is not None and os.path.isfile(os.path.expanduser(name)):
        path = Path(name).expanduser()
    elif name is not None:
        path = locate(name, download_dir=config.download_dir, weights=False, quiet=quiet)
    return load_tokenizer(path, vocab_size)


def _draft(
    config: EngineConfig, runner: Runner, tokenizer: Tokenizer, placement: Placement, quiet: bool
) -> Runner:
    """The draft model runs on rank 0 alone. It decides no bit, so it is not in the fingerprint."""
    assert config.draft_model
    folder = locate(
        config.draft_model, download_dir=config.download_dir, quiet=quiet, vet=load_tokenizer
    )
    checkpoint = open_checkpoint(folder)
    own = load_tokenizer(folder, checkpoint.spec.vocab_size)
    shared = min(own.vocab_size, tokenizer.vocab_size)
    # Sister models often name their special tokens differently, which only costs a few guesses.
    ids = [token for token in range(0, shared, 1 + shared // 2000) if token not in own.special_ids]
    if sum(own.token_bytes(token) != tokenizer.token_bytes(token) for token in ids) > len(ids) / 20:
        raise CpuinferError(
            f"--draft-model {config.draft_model} has another vocabulary than {config.model}"
        )
    sizes = replace(config, max_model_len=None, kv_cache_tokens=None)
    return assemble(checkpoint, sizes, "int8", "fp16", runner.pool, World.solo(), placement, quiet)


def _check_agreement(world: World, config: EngineConfig, numerics: Numerics) -> None:
    own = {flag_of(name): getattr(config, name) for name in _SHARED_SETTINGS}
    own |= {"--dtype": numerics.dtype, "--kv-cache-dtype": numerics.kv_cache_dtype}
    own["the checkpoint"] = numerics.digest()[:12]
    first, *others = world.share(own)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other[name] != value:
                raise CpuinferError(
                    f"ranks differ in {name}: rank 0 has {value} and rank {rank} has {other[name]}"
                )


def _rank_line(runner: Runner, world: World, placement: Placement) -> str:
    cores = format_list(placement.cores if placement.pinned else placement.cpus)
    node = "" if placement.node is None else f", node {placement.node}"
    return (
        f"Rank {world.rank} on {placement.host}: {target.instruction_set().upper()} "
        f"({target.cpu_name()}), {runner.threads} thread{'s' * (runner.threads > 1)} on cores "
        f"{cores}{node}; weights {size_text(runner.weight_bytes)}, "
        f"KV cache up to {size_text(runner.state_bytes)}"
    )


def _summary(loaded: Loaded, rank_lines: list[str]) -> list[str]:
    checkpoint, runner = loaded.checkpoint, loaded.runner
    weights = loaded.dtype
    if checkpoint.quantization:
        weights = f"{checkpoint.quantization} and {weights}"
    return [
        f"{loaded.config.model}: {checkpoint.architecture}, {weights} weights, "
        f"{loaded.kv_cache_dtype} KV cache, {loaded.fingerprint}",
        *rank_lines,
        *([f"Drafts from {loaded.config.draft_model}, in int8"] if loaded.draft else []),
        f"Context {runner.context_length} tokens; KV pool {runner.pages * PAGE_TOKENS} tokens",
    ]


def _notices(loaded: Loaded) -> Iterator[str]:
    config, context = loaded.config, loaded.runner.context_length
    yield from loaded.checkpoint.notices
    yield from sampling_notices(loaded.checkpoint.folder, config, loaded.sampling_defaults)
    yield from loaded.template.notices
    if stand_in := _KV_STAND_INS.get(config.kv_cache_dtype):
        yield f"--kv-cache-dtype {config.kv_cache_dtype} selects {', '.join(stand_in)}"
    if not config.max_model_len and context < loaded.checkpoint.context_length:
        yield (
            f"the context is lowered from {loaded.checkpoint.context_length} to {context} tokens, "
            "to fit the KV pool"
        )
