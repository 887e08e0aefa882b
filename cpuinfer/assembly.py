"""From a checkpoint to a runner: size everything, test the kernels, then load."""

from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.kernels.ops.gather import make_link
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target
from cpuinfer.model import selftest
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import emit_decoder
from cpuinfer.model.loader import Loader
from cpuinfer.model.runner import Runner
from cpuinfer.model.sizing import affordable_pages, wanted_limits
from cpuinfer.mpi.world import Placement, World
from cpuinfer.terminal import progress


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
    limits = wanted_limits(config, checkpoint.context_length, kv_dtype)
    loader = Loader(target.instruction_set())
    link = make_link(world.rank, world.size, world.native) if world.size > 1 else None
    decoder = emit_decoder(
        Builder(checkpoint.spec, checkpoint.tensors, dtype, limits, loader, link)
    )
    pages = min(world.share(affordable_pages(limits, config, decoder.footprint, placement.memory)))
    selftest.check(checkpoint.spec, loader.layouts, limits.kv_element, pool)
    with progress("Loading", loader.bytes, not quiet, "bytes") as advance:
        loader.fill(pool, advance)
    return Runner(decoder, pages, pool, world)
