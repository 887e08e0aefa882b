"""From a checkpoint to a runner: size everything, test the kernels, then load."""

from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target
from cpuinfer.model import selftest
from cpuinfer.model.loader import Loader
from cpuinfer.model.runner import Runner
from cpuinfer.model.shard import Shard
from cpuinfer.model.sizing import affordable_pages, wanted_limits, with_pages
from cpuinfer.model.weights import DecoderWeights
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
    spec, shard = checkpoint.spec, Shard(world.rank, world.size)
    loader = Loader(target.instruction_set())
    weights = DecoderWeights(spec, checkpoint.tensors, dtype, shard, loader)
    limits = wanted_limits(config, checkpoint.context_length, kv_dtype)
    pages = affordable_pages(limits, config, spec, shard, weights.bytes, placement.memory)
    limits = with_pages(limits, config, min(world.share(pages)))
    selftest.check(spec, loader.layouts, limits.kv_element, pool)
    with progress("Loading", weights.bytes, not quiet, "bytes") as advance:
        loader.fill(pool, advance)
    return Runner(weights, limits, pool, world)
