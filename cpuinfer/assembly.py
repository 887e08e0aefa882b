"""From a checkpoint to a runner: size everything, test the kernels, then load."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.runtime.cache import cache_folder
from cpuinfer.kernels.runtime.compiler import Watcher, watched_by
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target
from cpuinfer.model import selftest
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import emit_decoder
from cpuinfer.model.encoder import EncoderSpec, emit_encoder, encoder_limits
from cpuinfer.model.link import connect
from cpuinfer.model.loader import Loader
from cpuinfer.model.runner import Runner
from cpuinfer.model.sizing import affordable_pool, wanted_limits
from cpuinfer.model.trials import choose
from cpuinfer.mpi.world import Placement, World
from cpuinfer.terminal import notice, progress


def assemble(
    checkpoint: Checkpoint,
    config: EngineConfig,
    dtype: str,
    kv_dtype: str,
    pool: Pool,
    world: World,
    placement: Placement,
    quiet: bool,
) -> Runner:
    """Collective."""
    if encoder := isinstance(checkpoint.spec, EncoderSpec):
        limits, pages = encoder_limits(checkpoint.context_length)
        config = replace(config, max_model_len=None, kv_cache_tokens=pages * PAGE_TOKENS)
    else:
        limits = wanted_limits(config, checkpoint.context_length, kv_dtype)
    link = connect(world)
    with progress(f"Compiling kernels for {target.cpu_name()}", None, not quiet) as advance:
        report = _Report(advance)
        with watched_by(report):
            loader = Loader(
                target.instruction_set(), lambda own: choose(own, pool, report.notes.append)
            )
            network = (emit_encoder if encoder else emit_decoder)(
                Builder(checkpoint.spec, checkpoint.tensors, dtype, limits, loader, link)
            )
            # Ranks name operations by their index, and would hang if these differed.
            assert len(set(world.share(len(network.builder.operations)))) == 1
            affordable = affordable_pool(limits, config, network.footprint, placement.memory)
            pages, slots = map(min, zip(*world.share(affordable), strict=True))
            selftest.check(checkpoint.spec, loader.dots, limits.kv_element, pool)
            runner = Runner(network, pages, pool, world, slots)
    for notes in world.share(report.notes):
        for note in notes if world.rank == 0 else []:
            _note_once(note)
    with progress("Loading", loader.bytes, not quiet, "bytes") as advance:
        loader.fill(pool, advance)
    return runner


class _Report(Watcher):
    def __init__(self, advance: Callable[[float], object]) -> None:
        self._advance = advance
        self.notes: list[str] = []

    def compiling(self) -> None:
        self._advance(1)

    def cannot_keep(self, error: OSError) -> None:
        self.notes.append(
            f"{cache_folder()} cannot be written ({error.strerror}), so every start compiles "
            "kernels again; XDG_CACHE_HOME moves it"
        )


@cache
def _note_once(text: str) -> None:
    notice(f"Note: {text}")
