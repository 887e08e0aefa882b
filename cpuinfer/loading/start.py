"""A start, stage by stage: resolve, build, load the weights, register and print the banner."""

import gc
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.entry_files import EntryFiles
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.simd import target
from cpuinfer.loading import banner
from cpuinfer.loading.assemble import assemble_registry
from cpuinfer.loading.build import RunnerBuilder
from cpuinfer.loading.hashing import WeightHasher
from cpuinfer.loading.registry import ChatModel, ModelRegistry
from cpuinfer.loading.resolve import ResolvedModel, ResolvedModels, resolve_frontend, resolve_models
from cpuinfer.mpi.world import World


@contextmanager
def start_models(
    config: EngineConfig, world: World, *, quiet: bool = False, preload: Sequence[str] = ()
) -> Iterator[ModelRegistry | None]:
    """Collective. Rank 0 gets the models; the others run its steps until it leaves, then get None.

    Whatever can be refused is, before kernels compile and weights load. `preload` names modules
    that rank 0 imports while the weights load, which hardly needs the GIL.
    """
    quiet = quiet or world.rank > 0
    with ExitStack() as stack:
        with world.together():
            target.instruction_set()  # Refuses a CPU that has no kernels.
            placement = world.place(config.threads)
            kv_files = _open_kv_cache_dir(config) if world.rank == 0 else None
            models = resolve_models(config, world, quiet)
            with _gc_paused(), closing(WeightHasher(models, world, len(placement.cores))) as hasher:
                frontend = resolve_frontend(models, world, quiet)
                builder = stack.enter_context(closing(RunnerBuilder(placement, quiet)))
                runners = builder.build(models, frontend.draft, world)
                with _importing(preload if world.rank == 0 else ()):
                    cached = config.weight_cache_dir
                    builder.load(cached, hasher.wait(quiet) if cached else {})
                numerics = hasher.wait(quiet)
                if world.rank == 0:
                    registry = assemble_registry(
                        models, frontend, runners, numerics, kv_files, world
                    )
            ranks = world.share(banner.describe_rank(models, runners, world, placement))
        if world.rank > 0:
            runners[models.main.role].follow(*runners.values())
            yield None
            return

        stack.callback(world.dismiss)
        if not quiet:
            banner.print_summary(models, registry, ranks)
        banner.print_notes(models, registry, ranks)
        yield registry
        if registry.generator:
            registry.generator.engine.close()


@contextmanager
def start(config: EngineConfig, world: World, *, quiet: bool = False) -> Iterator[ChatModel | None]:
    """Collective. Start only the generator, as `start_models` does."""
    with start_models(config.generator_only(), world, quiet=quiet) as registry:
        yield registry.generator if registry else None


def pull(config: EngineConfig, world: World) -> None:
    """Collective. Run the stages whose results are cached, with packing if it has a folder."""
    quiet = world.rank > 0
    with ExitStack() as stack, world.together():
        target.instruction_set()
        # A larger machine may serve the model, and the same kernels do for any size.
        placement = replace(world.place(config.threads), memory=sys.maxsize)
        models = resolve_models(config, world, quiet)
        models = ResolvedModels(_with_smallest_pool(models.main), models.others)
        with _gc_paused(), closing(WeightHasher(models, world, len(placement.cores))) as hasher:
            frontend = resolve_frontend(models, world, quiet)
            builder = stack.enter_context(closing(RunnerBuilder(placement, quiet)))
            builder.build(models, frontend.draft, world)
            numerics = hasher.wait(quiet)
            if config.weight_cache_dir:
                builder.fill_cache(config.weight_cache_dir, numerics)


def _open_kv_cache_dir(config: EngineConfig) -> EntryFiles | None:
    if not config.kv_cache_dir:
        return None
    return EntryFiles(Path(config.kv_cache_dir).expanduser(), config.kv_cache_dir_size)


def _with_smallest_pool(model: ResolvedModel) -> ResolvedModel:
    config = replace(model.config, max_model_len=None, kv_cache_tokens=PAGE_TOKENS)
    return replace(model, config=config)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Turn the garbage collector off: it would find little, and take a tenth of a start's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _importing(modules: Sequence[str]) -> Iterator[None]:
    """Import `modules` on another thread while the block runs."""
    with ThreadPoolExecutor(1, "import") as thread:
        imports = [thread.submit(import_module, name) for name in modules]
        yield
    for finished in imports:
        finished.result()
