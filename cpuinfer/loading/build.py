"""From checkpoints to runners: size everything and test the kernels, and only then load."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.matmul.linear import Linear
from cpuinfer.kernels.matmul.packing import Round
from cpuinfer.kernels.ops.attention.attend import Attend
from cpuinfer.kernels.ops.attention.kv_cache import StoreKV
from cpuinfer.kernels.ops.attention.paging import PartitionAttention
from cpuinfer.kernels.ops.norm import Norm
from cpuinfer.kernels.runtime.cache import cache_folder
from cpuinfer.kernels.runtime.compiler import CompileObserver, observed_by
from cpuinfer.kernels.runtime.plan import sources_of
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.runtime.workers import compiling_aside
from cpuinfer.kernels.sampling.logits import Adjust, Weigh
from cpuinfer.kernels.sampling.sample import Sample
from cpuinfer.kernels.simd import target
from cpuinfer.model.builder import Builder
from cpuinfer.model.checks import selftest
from cpuinfer.model.checks.autotune import choose
from cpuinfer.model.decoder import Network, emit_decoder
from cpuinfer.model.encoder import EncoderSpec, emit_encoder, emit_lanes, encoder_limits
from cpuinfer.model.run.link import connect
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.run.sizing import Limits, affordable_pool, is_roomy, limits_to_try
from cpuinfer.model.weights.loader import Loader
from cpuinfer.mpi.world import Placement, World
from cpuinfer.terminal import notice, progress

# Workers start on these, while this process compiles the pool and the tiles.
_EVERY_MODELS = (Attend, StoreKV, Linear, Round, PartitionAttention, Norm, Adjust, Weigh, Sample)


class RunnerBuilder:
    """One rank's runners, which share its threads and its memory."""

    def __init__(self, placement: Placement, quiet: bool) -> None:
        with ExitStack() as stack:
            stack.enter_context(compiling_aside(sources_of(_EVERY_MODELS), len(placement.cores)))
            self.pool = Pool(placement.cores, placement.pinned)
            self._ahead = stack.pop_all()
        self.runners: list[Runner] = []
        self._loaders: list[Loader] = []
        self._memory, self._quiet = placement.memory, quiet

    def add(
        self, checkpoint: Checkpoint, config: EngineConfig, dtype: str, kv_dtype: str, world: World
    ) -> Runner:
        """Collective. The runner has no weights until `load`."""
        pool = self.pool
        if encoder := isinstance(checkpoint.spec, EncoderSpec):
            limits, pages = encoder_limits(checkpoint.context_length)
            choices = [limits]
            config = replace(config, max_model_len=None, kv_cache_tokens=pages * PAGE_TOKENS)
        else:
            threads = sum(world.share(len(pool.cores)))
            # Rank 0's, since only it has to know of a draft model.
            choices = world.share(
                limits_to_try(config, checkpoint.context_length, kv_dtype, threads)
            )[0]
        with (
            progress(f"Compiling kernels for {target.cpu_name()}", None, not self._quiet) as bar,
            observed_by(report := _Report(bar, len(pool.cores))),
        ):

            def lay_down(limits: Limits) -> Network:
                loader = Loader(
                    target.instruction_set(), lambda own: choose(own, pool, report.notes.append)
                )
                link = connect(world)
                return (emit_encoder if encoder else emit_decoder)(
                    Builder(checkpoint.spec, checkpoint.tensors, dtype, limits, loader, link)
                )

            network = self._first_roomy(choices, lay_down, config, world)
            limits, loader = network.builder.limits, network.builder.loader
            lanes = emit_lanes(network.builder, world) if encoder else []
            # Ranks name operations by their index, and would hang if these differed.
            assert len(set(world.share(len(network.builder.operations)))) == 1
            affordable = affordable_pool(limits, config, network.footprint, self._memory)
            pages, slots = map(min, zip(*world.share(affordable), strict=True))
            runner = Runner(network, pages, pool, world, slots, lanes)
            selftest.check(checkpoint.spec, loader.dots, limits.kv_element, pool)
        for notes in world.share(report.notes):
            for note in notes if world.rank == 0 else []:
                _note_once(note)
        runner.number = len(self.runners)
        self.runners.append(runner)
        self._loaders.append(loader)
        self._memory -= runner.most_bytes
        return runner

    def _first_roomy(
        self,
        choices: list[Limits],
        lay_down: Callable[[Limits], Network],
        config: EngineConfig,
        world: World,
    ) -> Network:
        """Collective. The first choice for which every rank has ample memory, or else the last."""
        for limits in choices[:-1]:
            network = lay_down(limits)
            if all(world.share(is_roomy(limits, config, network.footprint, self._memory))):
                return network
            del network
            gc.collect()  # It holds address space, which may be limited.
        return lay_down(choices[-1])

    def load(self, meanwhile: Callable[[], object]) -> None:
        """Loading hardly needs the GIL, so that is the time for other work in Python."""
        total = sum(loader.bytes for loader in self._loaders)
        with (
            ThreadPoolExecutor(1, "meanwhile") as side,
            progress("Loading", total, not self._quiet, "bytes") as advance,
        ):
            other = side.submit(meanwhile)
            for loader in self._loaders:
                loader.fill(self.pool, advance)
        other.result()

    def close(self) -> None:
        self._ahead.close()
        for runner in self.runners:
            runner.close()
        self.pool.close()


class _Report(CompileObserver):
    def __init__(self, advance: Callable[[float], object], processes: int) -> None:
        self._advance, self.processes = advance, processes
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
